//! What the daemon's tests share.

use std::io::{BufRead, BufReader};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::support::cli::{Outcome, bellglass};
use crate::support::daemon::{Daemon, KEY, Reply};
use crate::support::eventually;
use crate::support::log::Log;

pub struct Sandbox {
    pub id: String,
    pub token: String,
}

impl Sandbox {
    pub fn create(daemon: &Daemon, key: &str, extra: Value) -> Self {
        Self::of(&request(daemon, key, extra).expect(201, ""))
    }

    pub fn of(reply: &Value) -> Self {
        let [id, token] =
            ["sandboxID", "envdAccessToken"].map(|it| reply[it].as_str().unwrap().to_owned());
        Self { id, token }
    }

    pub fn headers(&self) -> [(&str, &str); 3] {
        [
            ("E2b-Sandbox-Id", &self.id),
            ("X-Access-Token", &self.token),
            ("Content-Type", "application/connect+json"),
        ]
    }

    pub fn read(&self, daemon: &Daemon) -> Reply {
        daemon.ask("GET /files?path=/note", &self.headers(), b"")
    }

    pub fn write(&self, daemon: &Daemon, text: &str) {
        daemon.ask("POST /files?path=/note", &self.headers(), text.as_bytes()).expect(200, "/note");
    }

    pub fn run(&self, daemon: &Daemon, script: &str) -> Reply {
        daemon.ask("POST /process.Process/Start", &self.headers(), &start_message(script))
    }

    /// What the script writes to stdout, given that it succeeds.
    #[track_caller]
    pub fn shell(&self, daemon: &Daemon, script: &str) -> String {
        let reply = self.run(daemon, script);
        reply.expect(200, "exit status 0");
        stdout_of(&reply)
    }

    /// Leaves the script running, and gives its pid.
    pub fn launch(&self, daemon: &Daemon, script: &str) -> Value {
        let stream =
            daemon.send("POST /process.Process/Start", &self.headers(), &start_message(script));
        let mut parts = BufReader::new(stream).split(b'}').map(Result::unwrap);
        let start = String::from_utf8_lossy(&parts.next().unwrap()).into_owned();
        start.split_once("\"pid\":").expect(&start).1.parse().unwrap()
    }

    /// A call of `process.Process` that is no stream.
    pub fn process(&self, daemon: &Daemon, call: &str, message: Value) -> Reply {
        let [id, token, _] = self.headers();
        let headers = [id, token, ("Content-Type", "application/json")];
        daemon.ask(
            &format!("POST /process.Process/{call}"),
            &headers,
            message.to_string().as_bytes(),
        )
    }

    /// Follows a command to its end.
    pub fn attach(&self, daemon: &Daemon, pid: &Value) -> Reply {
        let message = frame(&json!({ "process": { "pid": pid } }));
        daemon.ask("POST /process.Process/Connect", &self.headers(), &message)
    }

    pub fn act(&self, daemon: &Daemon, verb: &str) -> Reply {
        daemon.call(KEY, &format!("POST /sandboxes/{}/{verb}", self.id), json!({}))
    }

    pub fn kill(&self, daemon: &Daemon) {
        daemon.call(KEY, &format!("DELETE /sandboxes/{}", self.id), json!({})).expect(204, "");
    }

    pub fn state(&self, daemon: &Daemon) -> Value {
        let reply = daemon.call(KEY, &format!("GET /sandboxes/{}", self.id), json!({}));
        if reply.status == 404 { "gone".into() } else { reply.expect(200, "")["state"].take() }
    }

    pub fn log(&self) -> Log {
        Log::of(self.id.parse().unwrap())
    }
}

/// Waits for the daemon to log `event` for the sandbox, and gives the first such event's cause.
pub fn cause_of(daemon: &Daemon, event: &str, sandbox: &Sandbox) -> Value {
    let find = || daemon.events(event).into_iter().find(|it| it["sandbox"] == sandbox.id);
    eventually(event, find)["cause"].take()
}

pub fn start_message(script: &str) -> Vec<u8> {
    frame(&json!({ "process": { "cmd": "sh", "args": ["-c", script] } }))
}

pub fn frame(message: &Value) -> Vec<u8> {
    let json = message.to_string();
    [&[0], &u32::try_from(json.len()).unwrap().to_be_bytes()[..], json.as_bytes()].concat()
}

pub fn stdout_of(stream: &Reply) -> String {
    let text = stream.text();
    let parts = text.split("\"stdout\":\"").skip(1).map(|rest| rest.split('"').next().unwrap());
    String::from_utf8(parts.flat_map(|part| STANDARD.decode(part).unwrap()).collect()).unwrap()
}

pub fn request(daemon: &Daemon, key: &str, mut extra: Value) -> Reply {
    let usual = json!({ "templateID": "minimal", "memoryMB": 48 });
    usual.as_object().unwrap().iter().for_each(|(name, value)| {
        _ = extra.as_object_mut().unwrap().entry(name).or_insert(value.clone())
    });
    daemon.call(key, "POST /v2/sandboxes", extra)
}

pub fn operate(words: &str) -> String {
    Outcome::of(bellglass(&[]).args(words.split(' '))).success().trim_end().to_owned()
}

/// Runs a command of ours as a shell would after `eval "$(bellglass env)"`.
pub fn as_client(words: &str) -> String {
    let exports = operate("env");
    let variables = exports.lines().map(|line| line["export ".len()..].split_once('=').unwrap());
    let mut command = bellglass(&[]);
    command
        .args(words.split(' '))
        .envs(variables.map(|(name, value)| (name, value.trim_matches('\''))));
    Outcome::of(&mut command).success()
}
