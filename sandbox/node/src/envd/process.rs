//! The calls of `process.Process`.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_protocol::{Control, Exec, Failure, FailureKind, Receipt, TerminalSize};
use serde::Deserialize;
use serde_json::{Value, json};

use super::AuthorizedRequest;
use super::connect::{self, Inbox, finished, read_unary, unary};
use super::label::{Config, Label, inherit};
use super::processes::{Arrival, Attachment, Process, Selector, admit, write_through};
use crate::body::{self, Request, Response, header};
use crate::error::{ApiError, ApiResult};
use crate::grants::split_secrets;

/// The limit for a command's arguments and variables together. They go to the guest twice, in one frame.
const LONGEST_COMMAND: usize = 384 << 10;

const LONGEST_TAG: usize = 256;

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Terminal>,
    tag: Option<String>,
    /// The oldest clients always have it.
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

pub async fn answer(visit: AuthorizedRequest, call: &str, request: Request) -> ApiResult {
    inherit(&visit.live).await?;
    let processes = &visit.live.processes;
    match call {
        "Start" | "Connect" => {
            let attachment = if call == "Start" {
                start(&visit, request).await
            } else {
                attach(&visit, request).await
            };
            return Ok(
                attachment.map_or_else(|problem| finished(Err(problem)), |it| follow(visit, it))
            );
        }
        "StreamInput" => {
            return Ok(finished(stream_input(&visit, request).await.map(|()| json!({}))));
        }
        "List" => return Ok(list(visit)),
        "SendInput" | "CloseStdin" | "Update" | "SendSignal" => {}
        _ => return Err(ApiError::unsupported(format!("the call {call}"))),
    }
    let _turn = if call == "SendInput" { visit.live.inputs.acquire().await.ok() } else { None };
    let Call { process, input, pty, signal } = read_unary(request).await?;
    let process = processes.find_running(&process)?;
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

async fn start(visit: &AuthorizedRequest, request: Request) -> ApiResult<Attachment> {
    let time_limit = header(&request, "connect-timeout-ms").map(str::parse::<u32>).transpose();
    let time_limit = time_limit
        .map_err(|_| ApiError::invalid("Connect-Timeout-Ms is not a number up to 2^32"))?;
    let Start { process: config, pty, tag, stdin } = Inbox::of(request)?.first().await?;
    check_variables(&config.envs)?;
    if tag.as_ref().is_some_and(|tag| tag.len() > LONGEST_TAG) {
        return Err(ApiError::invalid(format!("a command's tag may have {LONGEST_TAG} bytes")));
    }
    let time_limit = time_limit.map(|ms| Duration::from_millis(ms.into()));
    let (user, is_on_terminal) = (visit.user.clone(), pty.is_some());
    let label = Label { tag, config: config.clone(), user, is_on_terminal, time_limit };
    let text = label.encode();
    if text.len() > LONGEST_COMMAND {
        return Err(ApiError::invalid(format!(
            "a command and its variables may have {LONGEST_COMMAND} bytes"
        )));
    }
    let (guest, place) = (&visit.live.guest, visit.live.processes.reserve()?);
    let context = visit.live.context();
    let (env, secrets) = split_secrets(
        visit.facts.env.clone().into_iter().chain(config.envs).collect(),
        &context.policy(),
    )?;
    let mut exec = Exec {
        env: env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        dir: Some(visit.resolve(&config.cwd.unwrap_or_default()).await?.into()),
        user: visit.user.clone(),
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
    let arrival = Arrival {
        execution: visit.ask(async { started }).await?,
        label,
        denials,
        place: Some(place),
        receipt: Receipt::default(),
        has_exited: false,
        takes_input: true,
    };
    let attachment = admit(&visit.live, arrival, Attachment::to)?;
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
fn list(visit: AuthorizedRequest) -> Response {
    body::stream("application/json", |outlet| async move {
        let (mut turn, mut text) = (None, String::from(r#"{"processes":["#));
        let mut separator = "";
        for process in visit.live.processes.running() {
            if process.config.is_none() && turn.is_none() {
                turn = visit.live.listings.acquire().await.ok();
            }
            let config = match config_of(&visit, &process).await {
                Ok(config) => config,
                Err(_) if !process.is_running() => continue,
                Err(problem) => {
                    let _ = outlet.send(Err(io::Error::other(problem.message()))).await;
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

async fn config_of(visit: &AuthorizedRequest, process: &Process) -> ApiResult<String> {
    if let Some(config) = &process.config {
        return Ok(config.clone());
    }
    let label = visit.ask(async { Label::decode(&visit.live.guest.label(process.id).await?) });
    Ok(json!(label.await?.config).to_string())
}

async fn attach(visit: &AuthorizedRequest, request: Request) -> ApiResult<Attachment> {
    let Call { process, .. } = Inbox::of(request)?.first().await?;
    Attachment::to(&visit.live.processes.find(&process)?)
}

fn follow(visit: AuthorizedRequest, attachment: Attachment) -> Response {
    connect::stream(json!({ "event": { "keepalive": {} } }), |outlet| async move {
        // The whole visit moves here, so that the request counts for as long as it streams.
        let visit = visit;
        attachment.stream(&visit.live.processes, &outlet).await
    })
}

async fn stream_input(visit: &AuthorizedRequest, request: Request) -> ApiResult<()> {
    let mut inbox = Inbox::of(request)?;
    let InputEvent::Start { process } = inbox.first().await? else {
        return Err(ApiError::invalid("the first message must name the process"));
    };
    let process = visit.live.processes.find_running(&process)?;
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
