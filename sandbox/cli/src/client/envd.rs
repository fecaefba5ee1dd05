//! Calls the daemon's routes for the commands and files inside one sandbox, which E2B calls envd.
//! `bellglass exec` and `bellglass cp` use this blocking client.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_agent_client::Progress;
use bellglass_protocol::{Exit, Failure, FailureKind, Stream};
use serde_json::Value;
use ureq::http::{Request, Response, request};
use ureq::{Agent, AsSendBody, Body, BodyReader};

use super::api::{Client, agent, check_response, printable_value, read_json};

const LONGEST_MESSAGE: u32 = 4 << 20;

/// A client of one sandbox's commands and files.
#[derive(Clone)]
pub struct Envd {
    agent: Agent,
    url: String,
    id: String,
    token: String,
    user: Option<String>,
}

/// A running command's stream of events, from its start to its end.
pub struct Process {
    pub pid: Value,
    /// The daemon's remark on the command's end, such as "after it reached its memory limit".
    pub remark: Option<String>,
    body: BodyReader<'static>,
}

impl Envd {
    /// Makes a client of the running sandbox whose id begins with `start_of_id`. The sandbox is
    /// looked up without a connect, which would resume it and lengthen its timeout.
    pub fn open(client: &Client, start_of_id: &str, user: Option<String>) -> Result<Self> {
        let has_group = user.as_ref().is_some_and(|user| user.contains(':'));
        ensure!(!has_group, "--user takes a name or a number here, and no group");
        let sandbox: Value =
            read_json(client.call("GET", &client.path_of(start_of_id)?, &Value::Null)?)?;
        let id = printable_value(&sandbox["sandboxID"]);
        ensure!(sandbox["state"] != "paused", "the sandbox is paused; run: bellglass resume {id}");
        let token =
            sandbox["envdAccessToken"].as_str().context("the daemon gave no access token")?;
        // There is no time limit, since a command may be silent for long, and a file may be large.
        Ok(Self { agent: agent(None), url: client.url.clone(), id, token: token.to_owned(), user })
    }

    /// Returns a copy of this client whose requests have a time limit.
    pub fn with_time_limit(&self, time_limit: Duration) -> Self {
        Self { agent: agent(Some(time_limit)), ..self.clone() }
    }

    /// Calls the unary RPC `name`, and returns its reply.
    pub fn call(&self, name: &str, message: &Value) -> Result<Value> {
        read_json(self.send(self.rpc(name, "application/json"), message.to_string())?)
    }

    /// Opens the guest's file at `path` for reading.
    pub fn download(&self, path: &str) -> Result<impl Read + use<>> {
        Ok(self.send(self.file("GET", path), ())?.into_body().into_reader())
    }

    /// Writes `contents` to the guest's file at `path`.
    pub fn upload(&self, path: &str, contents: impl AsSendBody) -> Result<()> {
        let request = self.file("POST", path).header("content-type", "application/octet-stream");
        read_json::<Value>(self.send(request, contents)?).map(drop)
    }

    /// Starts the command that `message` describes, and waits for its process id.
    pub fn start(&self, message: &Value) -> Result<Process> {
        let json = message.to_string();
        let frame = [&[0], &u32::try_from(json.len())?.to_be_bytes()[..], json.as_bytes()].concat();
        let request = self.rpc("process.Process/Start", "application/connect+json");
        let mut body = self.send(request, frame)?.into_body().into_reader();
        let pid = next_event(&mut body)?["start"]["pid"].take();
        Ok(Process { pid, remark: None, body })
    }

    /// Begins a request for the RPC `name`, with the content type `kind`. The user's name travels
    /// as Basic authorization.
    fn rpc(&self, name: &str, kind: &str) -> request::Builder {
        let user = STANDARD.encode(format!("{}:", self.user.as_deref().unwrap_or_default()));
        Request::post(format!("{}/{name}", self.url))
            .header("content-type", kind)
            .header("authorization", format!("Basic {user}"))
    }

    fn file(&self, method: &str, path: &str) -> request::Builder {
        let pairs = [("path", path), ("username", self.user.as_deref().unwrap_or_default())];
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        Request::builder().method(method).uri(format!("{}/files?{query}", self.url))
    }

    fn send(&self, request: request::Builder, body: impl AsSendBody) -> Result<Response<Body>> {
        let request =
            request.header("e2b-sandbox-id", &self.id).header("x-access-token", &self.token);
        check_response(self.agent.run(request.body(body)?), &self.url)
    }
}

impl Process {
    /// Waits for the command's next output, or for its exit.
    pub fn next(&mut self) -> Result<Progress> {
        loop {
            let event = next_event(&mut self.body)?;
            for (name, stream) in
                [("stdout", Stream::Stdout), ("pty", Stream::Stdout), ("stderr", Stream::Stderr)]
            {
                if let Some(data) = event["data"][name].as_str() {
                    return Ok(Progress::Output(stream, STANDARD.decode(data)?));
                }
            }
            if let Some(end) = event.get("end") {
                let status = printable_value(&end["status"]);
                let (how, remark) = match status.split_once(", ") {
                    Some((how, remark)) => (how, Some(remark)),
                    None => (status.as_str(), None),
                };
                self.remark = remark.map(str::to_owned);
                let signal = how.strip_prefix("signal: ").and_then(|number| number.parse().ok());
                let code = end["exitCode"].as_u64().and_then(|code| code.try_into().ok());
                return match (signal, code) {
                    (Some(signal), _) => Ok(Progress::Exited(Exit::Signal(signal))),
                    (None, Some(code)) => Ok(Progress::Exited(Exit::Code(code))),
                    (None, None) => bail!(status),
                };
            }
        }
    }
}

/// Reads a stream's next event. Each message follows a byte of flags and its length. The last
/// message has no event, but may have an error.
fn next_event(body: &mut impl Read) -> Result<Value> {
    const LOST: &str = "the daemon broke off; the command may still be running";
    let mut head = [0; 5];
    body.read_exact(&mut head).context(LOST)?;
    let [_, len @ ..] = head;
    let len = u32::from_be_bytes(len);
    ensure!(len <= LONGEST_MESSAGE, "the daemon sent a message of {len} bytes");
    let mut json = vec![0; len as usize];
    body.read_exact(&mut json).context(LOST)?;
    let mut message: Value = serde_json::from_slice(&json)?;
    if let Some(error) = message.get("error") {
        bail!(failure(printable_value(&error["message"])));
    }
    message.get_mut("event").map(Value::take).context(LOST)
}

/// Classifies an error by its words, because the protocol has no codes for the two failures that a
/// shell has statuses for.
fn failure(message: String) -> Failure {
    let kind = match &message {
        words if words.ends_with(": command not found") => FailureKind::NotFound,
        words if words.starts_with("cannot run ") => FailureKind::NotExecutable,
        _ => FailureKind::BadRequest,
    };
    Failure { kind, message }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn frame(event: &str) -> Vec<u8> {
        let json = json!({ "event": event }).to_string();
        let len = u32::try_from(json.len()).unwrap().to_be_bytes();
        [&[0], &len[..], json.as_bytes()].concat()
    }

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn a_whole_frame_gives_its_event(text: String) {
            prop_assert_eq!(next_event(&mut &frame(&text)[..]).unwrap(), json!(text));
        }

        #[test]
        fn a_truncated_frame_is_a_lost_connection(text: String, cut: prop::sample::Index) {
            let frame = frame(&text);
            let error = next_event(&mut &frame[..cut.index(frame.len())]).unwrap_err();
            prop_assert!(error.to_string().starts_with("the daemon broke off"));
        }

        #[test]
        fn noise_is_never_an_event(noise: Vec<u8>) {
            // The kind of error depends on the noise.
            prop_assert!(next_event(&mut &noise[..]).is_err());
        }
    }
}
