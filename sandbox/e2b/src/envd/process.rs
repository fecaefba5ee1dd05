//! The calls of `process.Process`.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_protocol::{Control, Exec, Failure, FailureKind, Receipt, TerminalSize};
use serde::Deserialize;
use serde_json::{Value, json};

use bellglass_commands::{Attachment, Config, Label, NewCommand, Process, Selector};
use bellglass_http::body::{self, Request, Response, header};
use bellglass_http::{ApiError, ApiResult};
use bellglass_node::Session;

use super::connect::{self, Inbox, finished, read_unary, unary};
use super::output::{self, write_through};

/// The limit for a command's arguments and variables together. They go to the guest twice, in one frame.
const LONGEST_COMMAND: usize = 384 << 10;

const LONGEST_TAG: usize = 256;

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    /// Whether its input stays open. The oldest clients do not say, and always have it.
    stdin: Option<bool>,
}

#[derive(Deserialize)]
struct Terminal {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

/// Every other call has a process and at most one of the rest.
#[derive(Deserialize)]
struct Call {
    process: Selector,
    input: Option<Input>,
    pty: Option<Terminal>,
    signal: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

/// Answers a call of `process.Process`.
pub async fn answer(session: Session, call: &str, request: Request) -> ApiResult {
    session.live.commands.inherit().await?;
    match call {
        "Start" | "Connect" => {
            let attachment = if call == "Start" {
                start(&session, request).await
            } else {
                attach(&session, request).await
            };
            return Ok(
                attachment.map_or_else(|error| finished(Err(error)), |it| follow(session, it))
            );
        }
        "StreamInput" => {
            return Ok(finished(stream_input(&session, request).await.map(|()| json!({}))));
        }
        "List" => return Ok(list(session)),
        "SendInput" | "CloseStdin" | "Update" | "SendSignal" => {}
        _ => return Err(ApiError::unsupported(format!("the call {call}"))),
    }
    let _turn = if call == "SendInput" { session.live.inputs.acquire().await.ok() } else { None };
    let Call { process, input, pty, signal } = read_unary(request).await?;
    let process = session.live.commands.find_running(&process)?;
    match (call, input, pty, signal) {
        ("SendInput", Some(input), ..) => write(&process, input).await?,
        ("CloseStdin", ..) => close_stdin(&process).await,
        ("Update", _, Some(terminal), _) if process.is_on_terminal => {
            process.controls.send(Control::Resize(terminal.into()))
        }
        ("SendSignal", .., Some(signal)) if signal == "SIGNAL_SIGKILL" || signal == 9 => {
            process.controls.send(Control::Kill)
        }
        ("SendSignal", .., Some(signal)) if signal == "SIGNAL_SIGTERM" => {
            process.controls.send(Control::Signal(15))
        }
        // The SDKs name only those two. `bellglass exec` passes others on by their numbers.
        ("SendSignal", .., Some(signal)) if let Ok(number @ 1..=64) = i32::deserialize(&signal) => {
            process.controls.send(Control::Signal(number))
        }
        _ => {
            return Err(ApiError::invalid(format!(
                "{call} lacks a value that this process can take"
            )));
        }
    }
    Ok(unary(&json!({})))
}

async fn start(session: &Session, request: Request) -> ApiResult<Attachment> {
    let time_limit = header(&request, "connect-timeout-ms").map(str::parse::<u32>).transpose();
    let time_limit = time_limit
        .map_err(|_| ApiError::invalid("Connect-Timeout-Ms is not a number up to 2^32"))?;
    let Start { process: config, pty, tag, stdin } = Inbox::of(request)?.first().await?;
    check_variables(&config.envs)?;
    if tag.as_ref().is_some_and(|tag| tag.len() > LONGEST_TAG) {
        return Err(ApiError::invalid(format!("a command's tag may have {LONGEST_TAG} bytes")));
    }
    let time_limit = time_limit.map(|ms| Duration::from_millis(ms.into()));
    let (user, is_on_terminal) = (session.user.clone(), pty.is_some());
    let label = Label { tag, config: config.clone(), user, is_on_terminal, time_limit };
    let text = label.encode();
    if text.len() > LONGEST_COMMAND {
        return Err(ApiError::invalid(format!(
            "a command and its variables may have {LONGEST_COMMAND} bytes"
        )));
    }
    let (guest, place) = (&session.live.guest, session.live.commands.reserve()?);
    let context = session.live.context();
    let env = session.record.env.clone().into_iter().chain(config.envs).collect();
    let (env, secrets) = session.split_secrets(env, &context.policy()).await?;
    let mut exec = Exec {
        env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        dir: Some(session.resolve(&config.cwd.unwrap_or_default()).await?.into()),
        user: session.user.clone(),
        terminal: pty.map(Into::into),
        ..Exec::new([config.cmd].into_iter().chain(config.args))
    };

    let denials = context.denials();
    let mut started = guest.exec_labelled(exec.clone(), &secrets, Some(text.clone())).await;
    // The SDKs ask for bash whatever the image has.
    let is_missing = |error: &anyhow::Error| {
        error.downcast_ref::<Failure>().is_some_and(|it| it.kind == FailureKind::NotFound)
    };
    if exec.argv[0] == b"/bin/bash" && started.as_ref().is_err_and(is_missing) {
        exec.argv[0] = "/bin/sh".into();
        started = guest.exec_labelled(exec, &secrets, Some(text)).await;
    }
    let command = NewCommand {
        execution: session.ask(async { started }).await?,
        label,
        denials,
        place: Some(place),
        receipt: Receipt::default(),
        has_exited: false,
        takes_input: true,
    };
    let attachment = session.live.commands.admit(command, Attachment::to)?;
    if stdin == Some(false) && !attachment.process.is_on_terminal {
        close_stdin(&attachment.process).await;
    }
    Ok(attachment)
}

/// Refuses a variable that no process could have. The error never quotes a value.
fn check_variables(variables: &BTreeMap<String, String>) -> ApiResult<()> {
    for (name, value) in variables {
        if name.is_empty() || name.contains(['=', '\0']) {
            return Err(ApiError::invalid(format!(
                "envs: {name:?} cannot name a variable: a name is not empty, and has no `=` or NUL"
            )));
        }
        if value.contains('\0') {
            return Err(ApiError::invalid(format!("envs: the value of {name:?} has a NUL")));
        }
    }
    Ok(())
}

/// Streams the running commands one by one, since together their arguments may be large.
fn list(session: Session) -> Response {
    body::stream("application/json", |outlet| async move {
        let (mut turn, mut text) = (None, String::from(r#"{"processes":["#));
        let mut separator = "";
        for process in session.live.commands.running() {
            if process.config.is_none() && turn.is_none() {
                turn = session.live.listings.acquire().await.ok();
            }
            let config = match config_of(&session, &process).await {
                Ok(config) => config,
                Err(_) if !process.is_running() => continue,
                Err(error) => {
                    let _ = outlet.send(Err(io::Error::other(error.message()))).await;
                    return;
                }
            };
            let (pid, tag) = (process.pid, json!(process.tag));
            text += &format!(r#"{separator}{{"pid":{pid},"tag":{tag},"config":{config}}}"#);
            drop(config);
            write_through(&outlet, std::mem::take(&mut text).into(), || {}).await;
            separator = ",";
        }
        write_through(&outlet, (text + "]}").into(), || {}).await;
    })
}

async fn config_of(session: &Session, process: &Process) -> ApiResult<String> {
    if let Some(config) = &process.config {
        return Ok(config.clone());
    }
    let label = session.ask(async { Label::decode(&session.live.guest.label(process.id).await?) });
    Ok(json!(label.await?.config).to_string())
}

async fn attach(session: &Session, request: Request) -> ApiResult<Attachment> {
    let Call { process, .. } = Inbox::of(request)?.first().await?;
    Ok(Attachment::to(&session.live.commands.find(&process)?)?)
}

fn follow(session: Session, attachment: Attachment) -> Response {
    connect::stream(json!({ "event": { "keepalive": {} } }), |outlet| async move {
        // The whole session moves here, so that the request counts for as long as it streams.
        let session = session;
        output::stream(attachment, &session.live.commands, &outlet).await
    })
}

async fn stream_input(session: &Session, request: Request) -> ApiResult<()> {
    let mut inbox = Inbox::of(request)?;
    let InputEvent::Start { process } = inbox.first().await? else {
        return Err(ApiError::invalid("the first message must name the process"));
    };
    let process = session.live.commands.find_running(&process)?;
    while let Some(event) = inbox.next().await? {
        match event {
            InputEvent::Data { input } => write(&process, input).await?,
            InputEvent::Keepalive {} => {}
            InputEvent::Start { .. } => {
                return Err(ApiError::invalid("only the first message may name a process"));
            }
        }
    }
    Ok(())
}

async fn write(process: &Process, (Input::Stdin(text) | Input::Pty(text)): Input) -> ApiResult<()> {
    let bytes = STANDARD.decode(text).map_err(|_| ApiError::invalid("the input is not base64"))?;
    let stdin = process.stdin.lock().await;
    let closed = || ApiError::invalid("the command's input is closed; start it with stdin enabled");
    stdin.as_ref().ok_or_else(closed)?.write(&bytes).await;
    Ok(())
}

async fn close_stdin(process: &Process) {
    let stdin = process.stdin.lock().await.take();
    if let Some(stdin) = stdin {
        stdin.close().await;
    }
}

impl From<Terminal> for TerminalSize {
    fn from(Terminal { size }: Terminal) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}
