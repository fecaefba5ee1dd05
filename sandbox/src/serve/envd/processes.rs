//! A sandbox's commands. Each outlasts its client, and keeps its latest output for the next one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_protocol::{Control, Exit, Stream};
use hyper::StatusCode;
use hyper::body::Bytes;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::Instant;

use super::connect::frame;
use super::label::Label;
use crate::clock::until;
use crate::denials::Denials;
use crate::serve::live::Live;
use crate::serve::lock;
use crate::serve::problem::{Outcome, Problem};
use crate::text::printable_up_to;
use crate::{Controls, Events, Execution, Progress, Stdin};

pub const MAX_RUNNING: usize = 128;

/// How many are kept that ended with no client to hear it.
const MAX_UNHEARD: usize = 16;

/// How much of its output each keeps, as it is sent.
const BACKLOG: usize = 256 << 10;

const MAX_CLIENTS: usize = 16;

pub struct Processes {
    all: Mutex<Vec<Arc<Process>>>,
    places: Arc<Semaphore>,
    /// Is set once it has the commands that were running before its guest came to us.
    pub inherited: OnceCell<()>,
}

pub struct Process {
    pub pid: u32,
    pub tag: Option<String>,
    /// As its client gave it, in JSON.
    pub config: String,
    pub is_on_terminal: bool,
    pub stdin: tokio::sync::Mutex<Option<Stdin>>,
    pub controls: Controls,
    output: Mutex<Output>,
}

#[derive(Default)]
struct Output {
    backlog: VecDeque<Bytes>,
    len: usize,
    has_lost_some: bool,
    clients: Vec<mpsc::Sender<Bytes>>,
    end: Option<Outcome<Bytes>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// One client's view of a command: what it has missed, and then the rest.
pub struct Attachment {
    process: Arc<Process>,
    missed: VecDeque<Bytes>,
    news: mpsc::Receiver<Bytes>,
}

impl Default for Processes {
    fn default() -> Self {
        Self {
            all: Mutex::default(),
            places: Arc::new(Semaphore::new(MAX_RUNNING)),
            inherited: OnceCell::new(),
        }
    }
}

impl Processes {
    pub fn reserve(&self) -> Outcome<OwnedSemaphorePermit> {
        let full =
            || Problem::overloaded(format!("the sandbox runs its limit of {MAX_RUNNING} commands"));
        self.places.clone().try_acquire_owned().map_err(|_| full())
    }

    pub fn running(&self) -> Vec<Arc<Process>> {
        lock(&self.all).iter().filter(|process| process.is_running()).cloned().collect()
    }

    /// The newest, whether or not it has ended.
    pub fn find(&self, selector: &Selector) -> Outcome<Arc<Process>> {
        let is_meant = |process: &&Arc<Process>| match selector {
            Selector::Pid(pid) => process.pid == *pid,
            Selector::Tag(tag) => process.tag.as_ref() == Some(tag),
        };
        lock(&self.all).iter().rfind(is_meant).cloned().ok_or_else(no_such_process)
    }

    pub fn find_running(&self, selector: &Selector) -> Outcome<Arc<Process>> {
        Some(self.find(selector)?)
            .filter(|process| process.is_running())
            .ok_or_else(no_such_process)
    }

    pub fn forget(&self, process: &Arc<Process>) {
        lock(&self.all).retain(|other| !Arc::ptr_eq(other, process));
    }

    fn forget_oldest_unheard(&self) {
        let mut all = lock(&self.all);
        let mut excess =
            all.iter().filter(|process| !process.is_running()).count().saturating_sub(MAX_UNHEARD);
        all.retain(|process| {
            let goes = excess > 0 && !process.is_running();
            excess -= usize::from(goes);
            !goes
        });
    }
}

/// Takes a command into its sandbox's table, with its first client attached.
pub fn adopt(
    live: &Arc<Live>,
    execution: Execution,
    label: Label,
    denials: Denials,
    place: OwnedSemaphorePermit,
) -> Outcome<Attachment> {
    let (
        Execution { stdin, controls, events },
        Label { tag, config, is_on_terminal, time_limit, .. },
    ) = (execution, label);
    let config = json!(config).to_string();
    let (pid, stdin, output) = (events.pid(), Some(stdin).into(), Mutex::default());
    let process = Arc::new(Process { pid, tag, config, is_on_terminal, stdin, controls, output });
    lock(&live.processes.all).push(process.clone());
    let (attachment, live) = (process.attach(), live.clone());
    tokio::spawn(async move {
        // The guest's own limit would also end what the command leaves running, such as a server.
        let mut is_late = false;
        let limit = async {
            until(time_limit.map(|limit| Instant::now() + limit)).await;
            is_late = true;
            process.controls.send(Control::Kill);
            live.ended().await;
        };
        let mut end = tokio::select! {
            end = process.pump(&live, events, denials) => end,
            () = limit => Err(Problem::gone()),
            () = live.ended() => Err(Problem::gone()),
        };
        if is_late {
            end = end.and(Err(too_late()));
        }
        drop(place);
        let mut output = lock(&process.output);
        (output.end, output.clients) = (Some(end), Vec::new());
        drop(output);
        live.processes.forget_oldest_unheard();
    });
    attachment
}

impl Process {
    pub fn attach(self: &Arc<Self>) -> Outcome<Attachment> {
        let (mut output, (client, news)) = (lock(&self.output), mpsc::channel(1));
        output.clients.retain(|client| !client.is_closed());
        if output.clients.len() == MAX_CLIENTS {
            return Err(Problem::overloaded(format!(
                "the command has its limit of {MAX_CLIENTS} clients"
            )));
        }
        if output.end.is_none() {
            output.clients.push(client);
        }
        let mut missed = output.backlog.clone();
        if output.has_lost_some {
            missed.push_front(self.notice("earlier output is no longer kept"));
        }
        missed.push_front(frame(&json!({ "event": { "start": { "pid": self.pid } } })));
        Ok(Attachment { process: self.clone(), missed, news })
    }

    fn is_running(&self) -> bool {
        lock(&self.output).end.is_none()
    }

    /// Passes its output on, and gives its last message.
    async fn pump(&self, live: &Live, mut events: Events, mut denials: Denials) -> Outcome<Bytes> {
        loop {
            let progress = tokio::select! {
                biased;
                Some(line) = denials.next() => {
                    self.publish(self.notice(&line)).await;
                    continue;
                }
                progress = events.next() => progress.map_err(|error| live.problem(error))?,
            };
            match progress {
                Progress::Output(stream, bytes) => self.publish(self.data(stream, &bytes)).await,
                Progress::Exited(exit) => return ending(exit, &events),
            }
        }
    }

    /// A client that reads slowly holds the command back, and so loses nothing.
    async fn publish(&self, frame: Bytes) {
        let clients = {
            let output = &mut *lock(&self.output);
            output.len += frame.len();
            output.backlog.push_back(frame.clone());
            while output.len > BACKLOG {
                output.len -= output.backlog.pop_front().map_or(output.len, |oldest| oldest.len());
                output.has_lost_some = true;
            }
            output.clients.clone()
        };
        for client in clients {
            let _ = client.send(frame.clone()).await;
        }
    }

    fn data(&self, stream: Stream, bytes: &[u8]) -> Bytes {
        let name = match stream {
            _ if self.is_on_terminal => "pty",
            Stream::Stdout => "stdout",
            Stream::Stderr => "stderr",
        };
        frame(&json!({ "event": { "data": { name: STANDARD.encode(bytes) } } }))
    }

    fn notice(&self, words: &str) -> Bytes {
        let end = if self.is_on_terminal { "\r\n" } else { "\n" };
        self.data(
            Stream::Stderr,
            format!("bellglass: {}{end}", printable_up_to(words, 1000)).as_bytes(),
        )
    }
}

impl Attachment {
    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    /// `None` once only [`Attachment::end`] is left.
    pub async fn next(&mut self) -> Option<Bytes> {
        match self.missed.pop_front() {
            None => self.news.recv().await,
            missed => missed,
        }
    }

    pub fn end(&self) -> Outcome<Bytes> {
        lock(&self.process.output).end.clone().unwrap_or(Err(Problem::gone()))
    }
}

fn ending(exit: Exit, events: &Events) -> Outcome<Bytes> {
    let (code, mut status) = match exit {
        Exit::Code(code) => (code.into(), format!("exit status {code}")),
        Exit::Signal(signal) => (-1, format!("signal: {signal}")),
        Exit::TimedOut => return Err(too_late()),
    };
    status.extend(
        events.limits_reached().iter().map(|limit| format!(", after it reached its {limit} limit")),
    );
    let end = json!({ "exitCode": code, "exited": code >= 0, "status": status, "error": (code != 0).then_some(&status) });
    Ok(frame(&json!({ "event": { "end": end } })))
}

fn too_late() -> Problem {
    Problem::new(StatusCode::REQUEST_TIMEOUT, "the command reached its time limit")
}

fn no_such_process() -> Problem {
    Problem::not_found("there is no such process")
}
