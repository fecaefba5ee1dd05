//! One command's entries in the log, its secrets, and the redaction of its output.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::{self as audit, CommandKind, Event, Log, OutputSource, Refused, Text};
use bellglass_egress::secrets::{Redacted, RedactingOutput};
use bellglass_egress::{Granted, Step};
use bellglass_protocol::{Control, Exec, Exit, Receipt, SECRETS_FOLDER, SecretValue, Stream};
use rustix::process::Signal;
use tokio::time::{Instant, sleep, timeout};

use super::positions::LoggedOutput;
use super::{Oversight, limit_event};
use crate::limits::Limit;
use crate::text::CUT;

/// Output is kept in at most this many records, however little each holds.
const MAX_PIECES: u32 = 20_000;

/// How long a terminal's last letter or two are held back in case they begin a secret.
const ECHO_DELAY: Duration = Duration::from_millis(100);

/// How long an exit waits for its programs' records, if the guest is slow with them.
const PROGRAMS_LIMIT: Duration = Duration::from_secs(120);

/// How often a record is tried again while the log cannot be written, as on a full disk.
const RETRY_DELAY: Duration = Duration::from_secs(1);

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// Is closed when dropped, so that a command which nobody waits for has an end too.
pub struct Account {
    oversight: Arc<Oversight>,
    tally: Arc<Tally>,
    step: Step,
    /// The real values for the command. It is `None` if the command has no secret of any kind.
    values: Option<Vec<SecretValue>>,
    streams: [RedactingOutput; 2],
    kept: Option<Kept>,
    is_on_terminal: bool,
    last_output: Instant,
    written: [u64; 2],
    /// How many more bytes and pieces of output are kept. `None` once the log has said "no more".
    room: Option<(u64, u32)>,
    /// The position in the guest's journal at the command's exit.
    programs_through: u64,
    is_open: bool,
}

/// The positions in the streams of a command whose output the guest keeps.
struct Kept {
    /// The guest's id for the command.
    id: u64,
    received: [u64; 2],
    /// How far each stream has been passed on towards a client.
    passed: [u64; 2],
    /// The records that wait for [`Account::flush`].
    unwritten: Vec<Event>,
}

/// The part that sees what goes to the command.
pub struct Tally {
    log: Log,
    /// The number of its `command.requested` record.
    command: u64,
    stdin_bytes: AtomicU64,
}

impl Tally {
    /// Comes before `control` is sent.
    pub fn enter(&self, control: &Control) -> Result<(), Refused> {
        if let Control::Input(bytes) = control {
            self.stdin_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        }
        let Some(signal) = signal_of(control) else { return Ok(()) };
        self.log.write(Event::Signalled { command: self.command, signal }).map(drop)
    }

    /// Does the same, but waits while the log cannot be written, and then for the disk.
    pub async fn enter_when_possible(&self, control: &Control) -> Result<(), Refused> {
        while let Err(refusal) = self.enter(control) {
            if self.log.is_closed() {
                return Err(refusal);
            }
            sleep(RETRY_DELAY).await;
        }
        if signal_of(control).is_some() { self.log.wait_for_disk().await } else { Ok(()) }
    }
}

fn signal_of(control: &Control) -> Option<i32> {
    match control {
        Control::Signal(signal) => Some(*signal),
        Control::Kill => Some(Signal::KILL.as_raw()),
        _ => None,
    }
}

impl Account {
    /// Puts `exec` on record, and adds to it the variables of the secrets that it names.
    pub async fn open(
        oversight: &Arc<Oversight>,
        kind: CommandKind,
        exec: &mut Exec,
        secrets: &[String],
    ) -> Result<Self> {
        let Oversight { log, egress, granting, .. } = &**oversight;
        let _no_snapshot = if secrets.is_empty() { None } else { Some(granting.read().await) };
        let mut command = 0;
        let record = || {
            command = log.write(request(kind, exec))?;
            Ok(command)
        };
        let step = egress.vault().grant(secrets, record).await;
        let mut step = step.map_err(|error| oversight.explain(error))?;

        let mut values = Vec::new();
        for (name, granted) in mem::take(&mut step.granted) {
            let (variable, text) = match granted {
                Granted::Placeholder(placeholder) => (name, placeholder),
                Granted::Value { value, in_environment } => {
                    let path = (format!("{name}_FILE"), format!("{SECRETS_FOLDER}/{name}"));
                    values.push(SecretValue {
                        name,
                        value: value.expose().to_vec(),
                        in_environment,
                    });
                    path
                }
            };
            exec.env.push((variable.into(), text.into()));
        }
        let account = Self {
            oversight: oversight.clone(),
            tally: Arc::new(Tally { log: log.clone(), command, stdin_bytes: 0.into() }),
            step,
            values: (!secrets.is_empty()).then_some(values),
            streams: STREAMS.map(|_| egress.vault().redactor().output()),
            kept: None,
            is_on_terminal: exec.terminal.is_some(),
            last_output: Instant::now(),
            written: [0; 2],
            room: Some((oversight.policy().audit.output_cap, MAX_PIECES)),
            programs_through: 0,
            is_open: true,
        };
        log.wait_for_disk().await?;
        Ok(account)
    }

    /// Returns the real values that the command is to get, or `None` if it has no secrets at all.
    pub fn take_values(&mut self) -> Option<Vec<SecretValue>> {
        self.values.take()
    }

    /// Follows the positions of a command whose output the guest keeps. The guest's streams go on
    /// from `start`, and what `receipt` covers is not shown or logged again.
    pub fn keep(&mut self, id: u64, start: [u64; 2], receipt: Receipt) {
        let logged = logged_output(&self.oversight).of(id);
        for (index, stream) in self.streams.iter_mut().enumerate() {
            let len_to =
                |end: u64| end.saturating_sub(start[index]).try_into().unwrap_or(usize::MAX);
            let delivered = receipt.delivered[index];
            stream.skip(
                len_to(delivered),
                len_to(delivered.max(receipt.logged[index]).max(logged[index])),
            );
        }
        self.kept =
            Some(Kept { id, received: start, passed: receipt.delivered, unwritten: Vec::new() });
    }

    pub fn is_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// Writes a kept command's records, and waits while the log cannot take them. Nothing that they
    /// record may be shown before. Loses nothing if cancelled.
    pub async fn flush(&mut self) -> Result<()> {
        let (oversight, Some(kept)) = (&self.oversight, &mut self.kept) else { return Ok(()) };
        while !kept.unwritten.is_empty() {
            // A snapshot notes how much output is logged, which must hold until the guest is copied.
            let no_snapshot = oversight.granting.read().await;
            match oversight.log.write_all(kept.unwritten.clone()) {
                Ok(_) => {
                    kept.unwritten = Vec::new();
                    let mut logged = logged_output(oversight);
                    (0..2).for_each(|index| logged.advance(kept.id, index, kept.passed[index]));
                }
                Err(refusal) if oversight.log.is_closed() => {
                    return Err(oversight.explain(refusal.into()));
                }
                Err(_) => {
                    drop(no_snapshot);
                    sleep(RETRY_DELAY).await;
                }
            }
        }
        Ok(())
    }

    pub fn tally(&self) -> Arc<Tally> {
        self.tally.clone()
    }

    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// `started` has the command's id and its first process's.
    pub fn enter_start(&mut self, started: Result<(u64, u32)>) -> Result<(u64, u32)> {
        let command = self.tally.command;
        match started {
            Ok((id, pid)) => self.write(Event::CommandStarted { command, pid }).map(|()| (id, pid)),
            Err(error) => Err(self.enter_end(Err(error)).expect_err("a failure stays one")),
        }
    }

    /// Gives as much of the stream as is now known to be fit to show.
    pub fn redact(&mut self, stream: Stream, bytes: &[u8]) -> Redacted {
        if let Some(Kept { received, .. }) = &mut self.kept {
            received[index(stream)] = received[index(stream)].saturating_add(bytes.len() as u64);
        }
        self.last_output = Instant::now();
        self.streams[index(stream)].push(bytes)
    }

    /// When to [`Account::release`], if no more output comes.
    pub fn release_at(&self) -> Option<Instant> {
        (self.is_on_terminal && self.streams[0].can_release())
            .then(|| self.last_output + ECHO_DELAY)
    }

    pub fn release(&mut self) -> Redacted {
        self.streams[0].release()
    }

    /// Holds a command whose output goes into the log to the log's rate.
    pub async fn pace(&self) {
        if self.room.is_some() && self.written != [0; 2] {
            self.tally.log.pace().await;
        }
    }

    /// The command has exited: revokes its secrets, and gives what was held back of each stream.
    pub fn close_streams(&mut self) -> [(Stream, Redacted); 2] {
        self.step = Step::default();
        STREAMS.map(|stream| (stream, self.streams[index(stream)].finish()))
    }

    /// Logs what redaction has just let through. If that has advanced a kept command's stream, it
    /// returns the new position.
    pub fn enter_output(&mut self, stream: Stream, recorded: &[u8]) -> Result<Option<u64>> {
        let index = index(stream);
        let source = self.kept.as_ref().map(|kept| OutputSource {
            id: kept.id,
            end: kept.received[index].saturating_sub(self.streams[index].held_len() as u64),
        });
        if !recorded.is_empty() {
            self.write_output(stream, recorded, source)?;
        }
        let (Some(OutputSource { end, .. }), Some(kept)) = (source, &mut self.kept) else {
            return Ok(None);
        };
        if end <= kept.passed[index] {
            return Ok(None);
        }
        kept.passed[index] = end;
        Ok(Some(end))
    }

    fn write_output(
        &mut self,
        stream: Stream,
        bytes: &[u8],
        source: Option<OutputSource>,
    ) -> Result<()> {
        self.written[index(stream)] += bytes.len() as u64;
        let Some((room, pieces)) = self.room else { return Ok(()) };
        let (command, len) =
            (self.tally.command, bytes.len().min(room.try_into().unwrap_or(usize::MAX)));
        self.room = room.checked_sub(bytes.len() as u64).zip(pieces.checked_sub(1));
        let stream = [audit::Stream::Stdout, audit::Stream::Stderr][index(stream)];
        let output = (len > 0 && pieces > 0).then(|| Event::Output {
            command,
            stream,
            data: bytes[..len].into(),
            source,
        });
        let capped = self.room.is_none().then_some(Event::OutputCapped { command });
        output.into_iter().chain(capped).try_for_each(|event| self.write(event))
    }

    pub fn enter_limit(&mut self, limit: Limit) -> Result<()> {
        self.write(limit_event(limit, Some(self.tally.command)))
    }

    pub fn expect_programs(&mut self, through: u64) {
        self.programs_through = through;
    }

    /// Returns once the log has every program that ran before the command's exit.
    pub async fn wait_for_programs(&self) {
        let _ =
            timeout(PROGRAMS_LIMIT, self.oversight.journal.wait_for(self.programs_through)).await;
    }

    /// Gives `outcome` back fit to show, unless it cannot be put on record.
    pub fn enter_end(&mut self, outcome: Result<Exit>) -> Result<Exit> {
        let error = outcome.as_ref().err().map(|error| self.describe(error));
        let outcome = outcome.map_err(|error| self.oversight.explain(error));
        if !mem::replace(&mut self.is_open, false) {
            return outcome;
        }
        self.step = Step::default();
        let exit = outcome.as_ref().ok().copied();
        let written = self.write(Event::CommandEnded {
            command: self.tally.command,
            status: if let Some(Exit::Code(code)) = exit { Some(code) } else { None },
            signal: if let Some(Exit::Signal(signal)) = exit { Some(signal) } else { None },
            timed_out: exit == Some(Exit::TimedOut),
            error,
            stdin_bytes: self.tally.stdin_bytes.load(Ordering::Relaxed),
            stdout_bytes: self.written[0],
            stderr_bytes: self.written[1],
        });
        outcome.and_then(|exit| written.map(|()| exit))
    }

    /// Returns an error's words for the log, with the log's own marks in place of secrets.
    fn describe(&self, error: &anyhow::Error) -> Text {
        if let Some(why) = self.oversight.halted.get() {
            return format!("the sandbox was stopped: {why}").into();
        }
        let mut words = format!("{error:#}").into_bytes();
        let redactor = self.oversight.egress.vault().redactor();
        redactor.redact_record(&mut words);
        // Where a guest's words were cut short, they may end in part of a secret.
        let words = String::from_utf8_lossy(&words);
        let mut parts = Vec::from_iter(words.split(CUT).map(Vec::from));
        parts.iter_mut().for_each(|part| redactor.redact_record(part));
        parts.join(CUT.as_bytes()).into()
    }

    fn write(&mut self, event: Event) -> Result<()> {
        if let Some(kept) = &mut self.kept {
            kept.unwritten.push(event);
            return Ok(());
        }
        self.tally
            .log
            .write(event)
            .map(drop)
            .map_err(|refusal| self.oversight.explain(refusal.into()))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        if self.is_open {
            let _ = self.enter_end(Err(anyhow::anyhow!("its caller stopped waiting for it")));
        }
        if let Some(kept) = self.kept.take().filter(|kept| !kept.unwritten.is_empty()) {
            let _ = self.tally.log.write_all(kept.unwritten);
        }
    }
}

fn logged_output(oversight: &Oversight) -> MutexGuard<'_, LoggedOutput> {
    oversight.logged.lock().unwrap_or_else(PoisonError::into_inner)
}

fn index(stream: Stream) -> usize {
    usize::from(stream == Stream::Stderr)
}

fn request(kind: CommandKind, Exec { argv, env, dir, user, terminal, time_limit }: &Exec) -> Event {
    Event::CommandRequested {
        argv: argv.iter().cloned().map(Text).collect(),
        dir: Text(dir.clone().unwrap_or_default()),
        user: user.clone().map(Into::into),
        env: env.iter().map(|(name, _)| Text(name.clone())).collect(),
        kind,
        terminal: terminal.is_some(),
        time_limit_ms: time_limit.map(|limit| limit.as_millis().try_into().unwrap_or(u64::MAX)),
    }
}
