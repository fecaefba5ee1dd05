//! Carries a command's events from the guest to the caller: redacted, cut at the limit, and
//! recorded, in that order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bellglass_core::clock::until;
use bellglass_core::limits::Limit;
use bellglass_policy::Size;
use bellglass_protocol::{Control, Event, Exit, INPUT_WINDOW, Request, Shortage, Stream};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::{Controls, Progress};
use crate::auditor::{CommandAuditor, RedactedOutput};
use crate::connection::{Reader, unexpected};
use crate::exit_watch::ExitWatch;

/// How long past a time limit the guest may take to report it, before we stop listening.
const TIME_LIMIT_GRACE: Duration = Duration::from_secs(2);

/// How long a guest may take to confirm that it has forgotten a command.
const FORGET_LIMIT: Duration = Duration::from_secs(30);

const KILLED: Exit = Exit::Signal(9);

/// The command's connection.
pub(super) struct CommandConnection {
    pub reader: Reader,
    pub sender: JoinHandle<io::Result<()>>,
    pub window: Arc<Semaphore>,
    pub controls: Controls,
    pub exit_watch: ExitWatch,
}

impl Drop for CommandConnection {
    fn drop(&mut self) {
        self.window.close();
        self.sender.abort();
    }
}

/// A [`Progress`] with its place in the guest's stream.
pub enum Piece {
    /// `end` is 0 unless the command is kept. If it is, `bytes` may be empty.
    Output {
        stream: Stream,
        bytes: Vec<u8>,
        end: u64,
    },
    Exited(Exit),
}

/// The stream of a command's events. Not reading them holds the command back.
pub struct Events {
    id: u64,
    pid: u32,
    connection: CommandConnection,
    deadline: Option<Instant>,
    /// How much more output is allowed.
    room: Option<u64>,
    reached: Vec<Limit>,
    audit: Option<Box<dyn CommandAuditor>>,
    /// Output that is on record, and then how the command ended.
    ready: VecDeque<Piece>,
    outcome: Option<Result<Exit>>,
}

impl Events {
    pub(super) fn new(
        (id, pid): (u64, u32),
        connection: CommandConnection,
        time_limit: Option<Duration>,
        audit: Option<Box<dyn CommandAuditor>>,
    ) -> Self {
        let deadline = time_limit
            .and_then(|limit| Instant::now().checked_add(limit.saturating_add(TIME_LIMIT_GRACE)));
        Self {
            id,
            pid,
            connection,
            deadline,
            room: None,
            reached: Vec::new(),
            audit,
            ready: VecDeque::new(),
            outcome: None,
        }
    }

    /// Returns the guest's id for the command, which is never used again.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns whether the guest keeps the command's output until it is acknowledged.
    pub fn is_kept(&self) -> bool {
        self.audit.as_ref().is_some_and(|audit| audit.is_kept())
    }

    /// Lets the guest drop all that it has of a kept command that has exited.
    pub async fn forget(&mut self) {
        self.connection.controls.send(Control::Forget);
        // Closing the connection any sooner could lose that message.
        let confirmed = async {
            while !matches!(self.connection.reader.next().await, Ok(Event::Done) | Err(_)) {}
        };
        let _ = timeout(FORGET_LIMIT, confirmed).await;
    }

    /// Returns the id of the command's first process, as the guest numbers it.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Returns when the command counts as timed out, whatever the guest says or fails to say.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Returns the limits that the command has reached. The guest says so of memory and of its
    /// disk.
    pub fn limits_reached(&self) -> &[Limit] {
        &self.reached
    }

    /// Puts on record, and gives, a request that works even after the command's exit.
    pub(crate) fn kill_request(&self) -> Result<Request> {
        if let Some(audit) = &self.audit {
            audit.input_audit().record(&Control::Kill)?;
        }
        Ok(Request::Kill { id: self.id })
    }

    pub(crate) fn limit_output(&mut self, limit: Option<Size>) {
        self.room = limit.map(|limit| limit.0);
    }

    /// Loses nothing if cancelled. [`Progress::Exited`] is the last. What it returns is in the
    /// audit log by then, and so is every program that ran before an exit.
    pub async fn next(&mut self) -> Result<Progress> {
        loop {
            match self.next_piece().await? {
                Piece::Output { bytes, .. } if bytes.is_empty() => {}
                Piece::Output { stream, bytes, .. } => return Ok(Progress::Output(stream, bytes)),
                Piece::Exited(exit) => return Ok(Progress::Exited(exit)),
            }
        }
    }

    /// Does what [`Events::next`] does, for a caller who acknowledges output.
    pub async fn next_piece(&mut self) -> Result<Piece> {
        while self.ready.is_empty() && self.outcome.is_none() {
            self.outcome = self.advance().await.transpose();
            if self.outcome.is_some()
                && let Err(refusal) = self.close_streams()
            {
                self.outcome = Some(Err(refusal));
            }
        }
        self.flush().await?;
        if let Some(piece) = self.ready.pop_front() {
            return Ok(piece);
        }
        if let Some(audit) = &self.audit {
            tokio::select! {
                biased;
                () = audit.wait_for_programs() => {}
                // In time for a caller who would take the deadline for a time-out.
                () = until(self.deadline.map(|deadline| deadline - TIME_LIMIT_GRACE / 2)) => {}
            }
        }
        // Even if it finished first, output that was cut must not pass for a success.
        let outcome = self.outcome.take().expect("the loop ended for it");
        let outcome = outcome.map(|exit| if self.is_over_output_limit() { KILLED } else { exit });
        self.outcome = Some(match &mut self.audit {
            Some(audit) => audit.record_end(outcome),
            None => outcome,
        });
        self.flush().await?;
        self.outcome.take().expect("it has just been set").map(Piece::Exited)
    }

    async fn flush(&mut self) -> Result<()> {
        match &mut self.audit {
            Some(audit) => audit.flush().await,
            None => Ok(()),
        }
    }

    /// Takes in one event. Returns how the command ended, if it has.
    async fn advance(&mut self) -> Result<Option<Exit>> {
        let deadline = self.deadline;
        let release_at = self.audit.as_ref().and_then(|audit| audit.release_at());
        // A guest that keeps talking must not outlast its deadline.
        let is_late = deadline.is_some_and(|deadline| deadline <= Instant::now());
        let event = tokio::select! {
            biased;
            event = self.receive(), if !is_late => event?,
            () = until(deadline) => Event::Exited(Exit::TimedOut),
            () = until(release_at) => {
                let released = self.audit.as_mut().map(|audit| audit.release()).unwrap_or_default();
                return self.pass_on(Stream::Stdout, released).map(|()| None);
            }
        };
        match event {
            Event::Stdout(bytes) => self.take(Stream::Stdout, bytes)?,
            Event::Stderr(bytes) => self.take(Stream::Stderr, bytes)?,
            Event::Exited(exit) => {
                if exit == Exit::TimedOut && !self.is_over_output_limit() {
                    self.note(Limit::Time)?;
                }
                return Ok(Some(exit));
            }
            Event::RanOut(Shortage::Memory) => self.note(Limit::Memory)?,
            Event::RanOut(Shortage::Disk) => self.note(Limit::DiskSize)?,
            Event::JournalAt(position) => {
                if let Some(audit) = &mut self.audit {
                    audit.expect_programs(position);
                }
            }
            Event::InputTaken(len) => {
                let window = &self.connection.window;
                let outstanding = INPUT_WINDOW.saturating_sub(window.available_permits());
                window.add_permits(outstanding.min(len as usize));
            }
            event => return Err(unexpected(event)),
        }
        Ok(None)
    }

    async fn receive(&mut self) -> Result<Event> {
        if let Some(audit) = &self.audit {
            audit.pace().await;
        }
        match self.connection.reader.next().await {
            Err(error) => Err(self.connection.exit_watch.explain(error).await),
            event => event,
        }
    }

    fn take(&mut self, stream: Stream, bytes: Vec<u8>) -> Result<()> {
        let output = match &mut self.audit {
            Some(audit) => audit.redact(stream, &bytes),
            None => RedactedOutput { shown: bytes, recorded: Vec::new() },
        };
        self.pass_on(stream, output)
    }

    /// Ends the command's input and secrets, and passes on what redaction had held back.
    fn close_streams(&mut self) -> Result<()> {
        self.connection.window.close();
        // The next host gets those bytes again, with what follows them.
        if self.is_kept() && matches!(self.outcome, Some(Err(_))) {
            return Ok(());
        }
        let rests = self.audit.as_mut().map(|audit| audit.close_streams());
        rests.into_iter().flatten().try_for_each(|(stream, rest)| self.pass_on(stream, rest))
    }

    /// Cuts `output` at the output limit, and kills a command that goes past it.
    fn pass_on(&mut self, stream: Stream, output: RedactedOutput) -> Result<()> {
        let RedactedOutput { shown: mut bytes, mut recorded } = output;
        if self.is_over_output_limit() {
            return Ok(());
        }
        let room = self.room;
        self.room = room.and_then(|room| room.checked_sub(bytes.len() as u64));
        let last_room = room.filter(|_| self.room.is_none());
        if let Some(len) = last_room.and_then(|room| room.try_into().ok()) {
            // The log's marks are longer than a client's.
            recorded.truncate(recorded.len().saturating_sub(bytes.len() - len));
            bytes.truncate(len);
        }
        let advance = match &mut self.audit {
            Some(audit) => audit.record_output(stream, &recorded)?,
            None => None,
        };
        if !bytes.is_empty() || advance.is_some() {
            self.ready.push_back(Piece::Output { stream, bytes, end: advance.unwrap_or(0) });
        }
        if last_room.is_some() {
            self.note(Limit::Output)?;
            self.connection.controls.send(Control::Kill);
            let soon = Instant::now() + TIME_LIMIT_GRACE;
            self.deadline = Some(self.deadline.map_or(soon, |deadline| deadline.min(soon)));
        }
        Ok(())
    }

    fn is_over_output_limit(&self) -> bool {
        self.reached.contains(&Limit::Output)
    }

    fn note(&mut self, limit: Limit) -> Result<()> {
        if self.reached.contains(&limit) {
            return Ok(());
        }
        self.reached.push(limit);
        match &mut self.audit {
            Some(audit) => audit.record_limit(limit),
            None => Ok(()),
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        // The caller has given up, and we may know more than it did.
        let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        let is_open = self.audit.as_ref().is_some_and(|audit| audit.is_open());
        if is_open && is_late && self.outcome.is_none() && !self.is_over_output_limit() {
            self.outcome = Some(self.note(Limit::Time).map(|()| Exit::TimedOut));
        }
        if let Some((audit, outcome)) = self.audit.as_mut().zip(self.outcome.take()) {
            let _ = audit.record_end(outcome);
        }
    }
}
