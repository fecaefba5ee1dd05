//! Moves the guest's account of its programs and files into the log.
//!
//! The agent sends the next batch only when it hears that the last is logged, and it hears so only
//! at the log's rate. Meanwhile the guest's kernel makes programs wait.

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, ensure};
use bellglass_audit::{Access, Event as Entry, Log, Text, Timestamp, hex};
use bellglass_policy::Audit;
use bellglass_protocol::{
    Activity, Batch, Event, Exit, GuestEventsControl, GuestEventsRequest, ProgramOutcome, Request,
};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard, watch};
use tokio::time::{sleep, timeout};

use crate::client::AgentClient;
use crate::connection::{Connection, unexpected};

/// The most activities in one batch, which is more than the agent's buffer can hold.
const MAX_ACTIVITIES: usize = 8192;

/// How long a guest gets to send what it has, when it is about to be copied or killed.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(2);

/// How often a log that cannot be written is tried again.
pub const LOG_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Writes the guest's event stream to the audit log, and says how far that has come.
#[derive(Default)]
pub struct GuestEventLogger {
    /// Whether a batch that the log refuses is kept until the log works again.
    pub waits_for_log: bool,
    state: watch::Sender<State>,
    /// Tells [`GuestEventLogger::pump`] to ask the agent for all that it has, at once.
    hurry: Notify,
    /// The lock that is held to write a batch. Until the first batch, it holds the last entry that
    /// an earlier host process wrote, which may have died before it could tell the agent so.
    write_lock: Arc<Mutex<Option<Mark>>>,
}

/// The identity of one of the guest's log entries, which redaction does not change: its kind, its
/// time and its program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mark(Discriminant<Entry>, Timestamp, u64);

impl Mark {
    /// Returns the mark that identifies `entry`, if it has one.
    pub fn of(entry: &Entry) -> Option<Self> {
        match *entry {
            Entry::ProgramStarted { at, program, .. }
            | Entry::ProgramEnded { at, program, .. }
            | Entry::FileAccessed { at, program, .. } => {
                Some(Self(discriminant(entry), at, program))
            }
            _ => None,
        }
    }
}

/// The progress of the event stream, which its waiters watch.
#[derive(Clone, Copy, Default)]
struct State {
    /// The position in the guest's event stream before which everything is in the log.
    logged: u64,
    /// How many `Hurry` requests have been sent to the agent.
    asked: u64,
    /// How many of those the agent has answered.
    answered: u64,
    /// The end of the guest's event stream, as the last answer gave it.
    end: u64,
    is_closed: bool,
}

/// The connection on which the batches come.
pub struct Feed {
    connection: Connection,
    request: GuestEventsRequest,
    /// The position in the guest's event stream at which the batches start.
    start: u64,
}

impl Feed {
    /// Asks the guest for its event stream. Without `since`, what the guest has done so far is dropped.
    pub async fn open(guest: &AgentClient, audit: &Audit, since: Option<u64>) -> Result<Self> {
        let request = request_for(audit, since);
        match guest.request(&Request::GuestEvents(request)).await? {
            (Event::GuestEventsAt(start), connection) => Ok(Self { connection, request, start }),
            // The error is not a `Failure`, whose kind would pass for a command's.
            (event, _) => Err(Error::msg(unexpected(event).to_string())),
        }
    }

    /// Says whether [`Feed::open`] with these arguments would ask for the same.
    pub fn is_for(&self, audit: &Audit, since: Option<u64>) -> bool {
        self.request == request_for(audit, since)
    }
}

fn request_for(audit: &Audit, since: Option<u64>) -> GuestEventsRequest {
    GuestEventsRequest { report_above: audit.file_threshold, hash_up_to: audit.hash_limit, since }
}

/// A guard that keeps the guest's entries out of the log until it is dropped.
pub type Hold = OwnedMutexGuard<Option<Mark>>;

impl GuestEventLogger {
    /// Returns a logger that carries on after the entry `last_logged`.
    pub fn after(last_logged: Option<Mark>, waits_for_log: bool) -> Self {
        Self { write_lock: Arc::new(last_logged.into()), waits_for_log, ..Self::default() }
    }

    /// Notes where `feed` starts. This comes before anything waits for the logger.
    pub fn attach(&self, feed: &Feed) {
        self.state.send_modify(|state| state.logged = feed.start);
    }

    /// Copies batches from the guest into `log`. Returns only if the guest or the log fails.
    pub async fn pump(&self, Feed { connection: mut agent, .. }: Feed, log: &Log) -> Error {
        let _closed = CloseOnDrop(&self.state);
        loop {
            if let Err(error) = self.step(&mut agent, log).await {
                return error;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Sends one `Hurry` request or handles one event, whichever is due first.
    async fn step(&self, agent: &mut Connection, log: &Log) -> Result<()> {
        let event = tokio::select! {
            () = self.hurry.notified() => {
                self.state.send_modify(|state| state.asked += 1);
                return agent.send(&GuestEventsControl::Hurry).await;
            }
            event = agent.receive() => event?,
        };
        match event {
            Event::GuestEvents(batch) => {
                self.write(batch, log).await?;
                log.pace().await;
                agent.send(&GuestEventsControl::Logged).await
            }
            Event::GuestEventsAt(end) => {
                self.state.send_modify(|state| {
                    state.answered += 1;
                    state.end = end;
                });
                Ok(())
            }
            event => Err(unexpected(event)),
        }
    }

    /// Waits until the log has everything before `position`, or until the event stream has closed.
    pub async fn wait_for(&self, position: u64) {
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|state| state.is_closed || state.logged >= position).await;
    }

    /// Waits briefly for all that has happened so far to be logged, and returns whether it is.
    pub async fn catch_up(&self) -> bool {
        let asked = self.state.borrow().asked;
        self.hurry.notify_one();
        let is_caught_up = |state: &State| state.answered > asked && state.logged >= state.end;
        let mut state = self.state.subscribe();
        let waited =
            timeout(CATCH_UP_LIMIT, state.wait_for(|state| state.is_closed || is_caught_up(state)));
        matches!(waited.await, Ok(Ok(state)) if is_caught_up(&state))
    }

    /// Returns the position that the log has reached, and a guard that keeps it there.
    pub async fn hold(&self) -> (u64, Hold) {
        let hold = self.write_lock.clone().lock_owned().await;
        (self.state.borrow().logged, hold)
    }

    /// Logs a batch, without the entries that an earlier host process has logged already.
    async fn write(&self, Batch { through, activities }: Batch, log: &Log) -> Result<()> {
        ensure!(
            activities.len() <= MAX_ACTIVITIES,
            "the guest's agent sent over {MAX_ACTIVITIES} events at once"
        );
        let entries = Vec::from_iter(activities.into_iter().map(entry));
        loop {
            let mut last_logged = self.write_lock.lock().await;
            let last_index = last_logged
                .and_then(|mark| entries.iter().position(|entry| Mark::of(entry) == Some(mark)));
            let first_new = last_index.map_or(0, |index| index + 1);
            match log.write_all(entries[first_new..].iter().cloned()) {
                Ok(_) => {
                    *last_logged = None;
                    self.state.send_modify(|state| state.logged = through);
                    return Ok(());
                }
                Err(refusal) if !self.waits_for_log => return Err(refusal.into()),
                Err(_) => drop(last_logged),
            }
            sleep(LOG_RETRY_DELAY).await;
        }
    }
}

/// Marks the event stream as closed when the pump ends or is cancelled, which releases its waiters.
struct CloseOnDrop<'a>(&'a watch::Sender<State>);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.is_closed = true);
    }
}

/// Does `work` while the guest's event stream runs as it would in a sandbox, but discards the entries. A
/// snapshot that is taken afterwards then has in memory what the event stream needs.
pub async fn unrecorded<T>(
    guest: &AgentClient,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let guest_events = GuestEventLogger::default();
    let log = Log::discarding();
    let feed = Feed::open(guest, &Audit::default(), None).await?;
    guest_events.attach(&feed);
    let work = async {
        let done = work.await;
        guest_events.catch_up().await;
        done
    };
    tokio::select! {
        done = work => done,
        error = guest_events.pump(feed, &log) => Err(guest.exit_watch.explain(error).await),
    }
}

/// Converts an activity that the guest reported into an entry of the audit log.
fn entry(activity: Activity) -> Entry {
    match activity {
        Activity::Started {
            at,
            program,
            parent,
            pid,
            ppid,
            uid,
            euid,
            path,
            dir,
            argv,
            argv_cut,
        } => {
            let words = argv.split_inclusive(|byte| *byte == 0);
            let argv =
                words.map(|word| Text::from(word.strip_suffix(&[0]).unwrap_or(word))).collect();
            let at = Timestamp(at);
            let path = path.into();
            let dir = dir.into();
            Entry::ProgramStarted {
                at,
                program,
                parent,
                pid,
                ppid,
                uid,
                euid,
                path,
                dir,
                argv,
                argv_cut,
            }
        }
        Activity::Ended { at, program, outcome, duration } => {
            let (status, signal, replaced_by) = match outcome {
                ProgramOutcome::Exited(Exit::Signal(signal)) => (None, Some(signal), None),
                ProgramOutcome::Exited(exit) => (Some(exit.status()), None, None),
                ProgramOutcome::ReplacedBy(next) => (None, None, Some(next)),
            };
            let duration_us = duration.map(|time| time.as_micros().try_into().unwrap_or(u64::MAX));
            Entry::ProgramEnded {
                at: Timestamp(at),
                program,
                status,
                signal,
                replaced_by,
                duration_us,
            }
        }
        Activity::Closed { at, program, pid, readable, writable, deleted, path, size, sha256 } => {
            let access = match (readable, writable) {
                (true, true) => Access::ReadWrite,
                (false, true) => Access::Write,
                (_, false) => Access::Read,
            };
            let at = Timestamp(at);
            let path = path.into();
            let sha256 = sha256.map(|digest| hex(&digest));
            Entry::FileAccessed { at, program, pid, access, path, size, sha256, deleted }
        }
        Activity::Lost(count) => Entry::EventsLost { count },
    }
}
