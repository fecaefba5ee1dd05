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
    Activity, Batch, Event, Exit, JournalControl, JournalRequest, ProgramOutcome, Request,
};
use tokio::sync::{Mutex, Notify, OwnedMutexGuard, watch};
use tokio::time::{sleep, timeout};

use crate::client::AgentClient;
use crate::connection::{Connection, unexpected};

/// More than the agent's buffer can give.
const MAX_ACTIVITIES: usize = 8192;

/// How long a guest gets to send what it has, when it is about to be copied or killed.
const CATCH_UP_LIMIT: Duration = Duration::from_secs(2);

/// How often a log that cannot be written is tried again.
pub const LOG_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The host's handle on the guest's journal of the programs that it runs.
#[derive(Default)]
pub struct Journal {
    /// Whether a batch that the log refuses is kept until the log works again.
    pub waits_for_log: bool,
    state: watch::Sender<State>,
    hurry: Notify,
    /// Is taken to write a batch. Until the first, it holds the last entry that an earlier host wrote,
    /// which may have died before it could tell the agent so.
    turn: Arc<Mutex<Option<Mark>>>,
}

/// Tells one of the guest's entries from its others, however it was redacted.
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

#[derive(Clone, Copy, Default)]
struct State {
    /// All before this position is in the log.
    logged: u64,
    /// How often the agent has been hurried, how often it has answered, and its last answer.
    asked: u64,
    answered: u64,
    end: u64,
    is_closed: bool,
}

/// The connection on which the batches come.
pub struct Feed(Connection);

/// While it lasts, nothing of the guest's is logged.
pub type Hold = OwnedMutexGuard<Option<Mark>>;

impl Journal {
    /// Returns a journal that carries on after the entry `last_logged`.
    pub fn after(last_logged: Option<Mark>, waits_for_log: bool) -> Self {
        Self { turn: Arc::new(last_logged.into()), waits_for_log, ..Self::default() }
    }

    /// Starts reading the guest's journal. Without `since`, what the guest has done so far is
    /// dropped.
    pub async fn attach(
        &self,
        guest: &AgentClient,
        audit: &Audit,
        since: Option<u64>,
    ) -> Result<Feed> {
        let request = JournalRequest {
            report_above: audit.file_threshold,
            hash_up_to: audit.hash_limit,
            since,
        };
        match guest.request(&Request::Journal(request)).await? {
            (Event::JournalAt(logged), connection) => {
                self.state.send_modify(|state| state.logged = logged);
                Ok(Feed(connection))
            }
            // The error is not a `Failure`, whose kind would pass for a command's.
            (event, _) => Err(Error::msg(unexpected(event).to_string())),
        }
    }

    /// Returns only if the guest or the log fails.
    pub async fn pump(&self, Feed(mut agent): Feed, log: &Log) -> Error {
        let _closed = CloseOnDrop(&self.state);
        loop {
            let step = async {
                tokio::select! {
                                    () = self.hurry.notified() => {
                                        self.state.send_modify(|state| state.asked += 1);
                                        agent.send(&JournalControl::Hurry).await
                                    }
                                    event = agent.receive() => match event? {
                                        Event::Journal(batch) => {
                                            self.write(batch, log).await?;
                                            log.pace().await;
                                            agent.send(&JournalControl::Logged).await
                                        }
                                        Event::JournalAt(end) => {
                                            self.state.send_modify(|state| {
                state.answered += 1;
                state.end = end;
                });
                                            Ok(())
                                        }
                                        event => Err(unexpected(event)),
                                    },
                                }
            };
            if let Err(error) = step.await {
                return error;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Returns once the log has all before `position`, or never will.
    pub async fn wait_for(&self, position: u64) {
        let _ = self
            .state
            .subscribe()
            .wait_for(|state| state.is_closed || state.logged >= position)
            .await;
    }

    /// Waits a little for all that has happened so far to be logged. Says whether it is.
    pub async fn catch_up(&self) -> bool {
        let asked = self.state.borrow().asked;
        self.hurry.notify_one();
        let is_level = |state: &State| state.answered > asked && state.logged >= state.end;
        let mut state = self.state.subscribe();
        let waited =
            timeout(CATCH_UP_LIMIT, state.wait_for(|state| state.is_closed || is_level(state)));
        matches!(waited.await, Ok(Ok(state)) if is_level(&state))
    }

    /// Gives the position that the log has reached, and will stay at.
    pub async fn hold(&self) -> (u64, Hold) {
        let hold = self.turn.clone().lock_owned().await;
        (self.state.borrow().logged, hold)
    }

    async fn write(&self, Batch { through, activities }: Batch, log: &Log) -> Result<()> {
        ensure!(activities.len() <= MAX_ACTIVITIES, "it sent over {MAX_ACTIVITIES} events at once");
        let entries = Vec::from_iter(activities.into_iter().map(entry));
        loop {
            let mut turn = self.turn.lock().await;
            let last = turn
                .and_then(|last| entries.iter().position(|entry| Mark::of(entry) == Some(last)));
            match log.write_all(entries[last.map_or(0, |last| last + 1)..].iter().cloned()) {
                Ok(_) => {
                    *turn = None;
                    self.state.send_modify(|state| state.logged = through);
                    return Ok(());
                }
                Err(refusal) if !self.waits_for_log => return Err(refusal.into()),
                Err(_) => drop(turn),
            }
            sleep(LOG_RETRY_DELAY).await;
        }
    }
}

struct CloseOnDrop<'a>(&'a watch::Sender<State>);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.is_closed = true);
    }
}

/// Does `work` while the guest reports as a sandbox's would, but to nobody. So a snapshot that is
/// taken afterwards has in memory what reporting takes.
pub async fn unrecorded<T>(
    guest: &AgentClient,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let journal = Journal::default();
    let log = Log::discarding();
    let feed = journal.attach(guest, &Audit::default(), None).await?;
    let work = async {
        let done = work.await;
        journal.catch_up().await;
        done
    };
    tokio::select! {
        done = work => done,
        error = journal.pump(feed, &log) => Err(guest.exit_watch.explain(error).await),
    }
}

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
