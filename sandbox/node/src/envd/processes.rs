//! A sandbox's commands. Each outlasts its client, and keeps its latest output for the next one.

mod backlog;
mod budget;
mod client;
mod handover;
mod supervisor;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use bellglass_agent_client::{Controls, Execution, Stdin};
use bellglass_core::text::printable_up_to;
use bellglass_protocol::{Receipt, Stream};
use bellglass_sandbox::Denials;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{OnceCell, OwnedSemaphorePermit, Semaphore};

use self::backlog::{Backlog, Chunk};
use self::budget::Share;
pub use self::client::{Attachment, write_through};
pub use self::handover::Handover;
use self::supervisor::Supervisor;
use super::label::Label;
use crate::error::{ApiError, ApiResult};
use crate::lock;
use crate::running::RunningSandbox;

pub const MAX_RUNNING: usize = 128;

/// How many commands are kept that ended with no client to hear it.
const MAX_UNHEARD: usize = 16;

/// A command's arguments and variables stay in the daemon's memory only up to this size. Longer ones
/// are read from the guest when they are listed.
const LONGEST_KEPT_CONFIG: usize = 1024;

pub struct Processes {
    all: Mutex<Vec<Arc<Process>>>,
    places: Arc<Semaphore>,
    share: Arc<Share>,
    /// This is set once the table has the commands that were running before its guest came to us.
    pub inherited: OnceCell<()>,
    /// The id of the last of those commands that it has so far.
    pub last_inherited: AtomicU64,
}

pub struct Process {
    /// The guest's id for the command.
    pub id: u64,
    pub pid: u32,
    pub tag: Option<String>,
    /// The command as its client gave it, in JSON, unless only the guest has that.
    pub config: Option<String>,
    pub is_on_terminal: bool,
    pub stdin: tokio::sync::Mutex<Option<Stdin>>,
    pub controls: Controls,
    backlog: Arc<Backlog>,
    handover: Handover,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// A running command that is about to enter its sandbox's table.
pub struct Arrival {
    pub execution: Execution,
    pub label: Label,
    pub denials: Denials,
    pub place: Option<OwnedSemaphorePermit>,
    /// How far earlier hosts have come with its output.
    pub receipt: Receipt,
    pub has_exited: bool,
    pub takes_input: bool,
}

impl Default for Processes {
    fn default() -> Self {
        Self {
            all: Mutex::default(),
            places: Arc::new(Semaphore::new(MAX_RUNNING)),
            share: budget::DAEMON.share(),
            inherited: OnceCell::new(),
            last_inherited: AtomicU64::new(0),
        }
    }
}

impl Processes {
    pub fn reserve(&self) -> ApiResult<OwnedSemaphorePermit> {
        let full = || {
            ApiError::overloaded(format!("the sandbox runs its limit of {MAX_RUNNING} commands"))
        };
        self.places.clone().try_acquire_owned().map_err(|_| full())
    }

    pub fn running(&self) -> Vec<Arc<Process>> {
        lock(&self.all).iter().filter(|process| process.is_running()).cloned().collect()
    }

    /// Returns the newest that matches, whether or not it has ended.
    pub fn find(&self, selector: &Selector) -> ApiResult<Arc<Process>> {
        let is_meant = |process: &&Arc<Process>| match selector {
            Selector::Pid(pid) => process.pid == *pid,
            Selector::Tag(tag) => process.tag.as_ref() == Some(tag),
        };
        lock(&self.all).iter().rfind(is_meant).cloned().ok_or_else(no_such_process)
    }

    pub fn find_running(&self, selector: &Selector) -> ApiResult<Arc<Process>> {
        Some(self.find(selector)?)
            .filter(|process| process.is_running())
            .ok_or_else(no_such_process)
    }

    fn remove(&self, process: &Arc<Process>) {
        lock(&self.all).retain(|other| !Arc::ptr_eq(other, process));
    }

    fn forget_oldest_unheard(&self) {
        let is_unheard = |it: &Process| !it.is_running() && !it.backlog.awaits_client();
        let mut all = lock(&self.all);
        let excess = all.iter().filter(|it| is_unheard(it)).count().saturating_sub(MAX_UNHEARD);
        for process in all.extract_if(.., |it| is_unheard(it)).take(excess) {
            process.backlog.forget();
        }
    }
}

/// Takes a command into its sandbox's table. `prepare` runs before any of its output is read.
pub fn admit<T>(
    live: &Arc<RunningSandbox>,
    arrival: Arrival,
    prepare: impl FnOnce(&Arc<Process>) -> T,
) -> T {
    let Arrival { execution, label, denials, place, receipt, has_exited, takes_input } = arrival;
    let Execution { stdin, controls, events } = execution;
    let config = json!(label.config).to_string();
    let process = Arc::new(Process {
        id: events.id(),
        pid: events.pid(),
        tag: label.tag,
        // An agent that does not keep output cannot give a label back either.
        config: Some(config).filter(|it| it.len() <= LONGEST_KEPT_CONFIG || !events.is_kept()),
        is_on_terminal: label.is_on_terminal,
        stdin: takes_input.then_some(stdin).into(),
        controls,
        backlog: Backlog::new(&live.processes.share, receipt),
        handover: Handover::new(receipt.delivered),
    });
    lock(&live.processes.all).push(process.clone());
    let prepared = prepare(&process);
    let (live, time_limit) = (live.clone(), label.time_limit);
    tokio::spawn(
        Supervisor { live, process, events, denials, time_limit, has_exited, place }.run(),
    );
    prepared
}

impl Process {
    /// Adds a line of ours to the command's stderr.
    pub fn announce(&self, words: &str) {
        self.backlog.push(self.notice(words));
    }

    pub fn is_running(&self) -> bool {
        !self.backlog.is_finished()
    }

    fn notice(&self, words: &str) -> Chunk {
        let line_end = if self.is_on_terminal { "\r\n" } else { "\n" };
        let line = format!("bellglass: {}{line_end}", printable_up_to(words, 1000));
        Chunk { stream: Stream::Stderr, bytes: line.into(), end: 0 }
    }
}

fn no_such_process() -> ApiError {
    ApiError::not_found("there is no such process")
}
