//! One command's entries in the log, its secrets, and the redaction of its output.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::{self as audit, CommandKind, Event, Log, Refused, Text};
use bellglass_egress::{Granted, Redacting, Step};
use bellglass_protocol::{Control, Exec, Exit, SECRETS_FOLDER, SecretValue, Stream};
use rustix::process::Signal;
use tokio::time::{Instant, timeout};

use super::{Oversight, limit_event};
use crate::limits::Limit;

/// Output is kept in at most this many records, however little each holds.
const MAX_PIECES: u32 = 20_000;

/// How long a terminal's last letter or two are held back in case they begin a secret.
const ECHO_DELAY: Duration = Duration::from_millis(100);

/// How long an exit waits for its programs' records, if the guest is slow with them.
const PROGRAMS_LIMIT: Duration = Duration::from_secs(120);

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// Is closed when dropped, so that a command which nobody waits for has an end too.
pub struct Account {
    oversight: Arc<Oversight>,
    tally: Arc<Tally>,
    step: Step,
    values: Vec<SecretValue>,
    streams: [Redacting; 2],
    is_on_terminal: bool,
    last_output: Instant,
    written: [u64; 2],
    /// How many more bytes and pieces of output are kept. `None` once the log has said "no more".
    room: Option<(u64, u32)>,
    /// The position in the guest's journal at the command's exit.
    programs_through: u64,
    is_open: bool,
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
        let signal = match control {
            Control::Signal(signal) => *signal,
            Control::Kill => Signal::KILL.as_raw(),
            Control::Input(bytes) => {
                self.stdin_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                return Ok(());
            }
            Control::InputEnd | Control::Resize(_) | Control::CloseOutput(_) => return Ok(()),
        };
        self.log.write(Event::Signalled { command: self.command, signal }).map(drop)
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
        Ok(Self {
            oversight: oversight.clone(),
            tally: Arc::new(Tally { log: log.clone(), command, stdin_bytes: 0.into() }),
            step,
            values,
            streams: STREAMS.map(|_| egress.vault().redactor().stream()),
            is_on_terminal: exec.terminal.is_some(),
            last_output: Instant::now(),
            written: [0; 2],
            room: Some((oversight.policy().audit.output_cap, MAX_PIECES)),
            programs_through: 0,
            is_open: true,
        })
    }

    /// The real values that the command is to get.
    pub fn take_values(&mut self) -> Vec<SecretValue> {
        mem::take(&mut self.values)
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
    pub fn redact(&mut self, stream: Stream, bytes: Vec<u8>) -> Vec<u8> {
        if self.oversight.egress.vault().redactor().is_idle() {
            return bytes;
        }
        self.last_output = Instant::now();
        self.streams[index(stream)].push(&bytes)
    }

    /// When to [`Account::release`], if no more output comes.
    pub fn release_at(&self) -> Option<Instant> {
        (self.is_on_terminal && self.streams[0].can_release())
            .then(|| self.last_output + ECHO_DELAY)
    }

    pub fn release(&mut self) -> Vec<u8> {
        self.streams[0].release()
    }

    /// Holds a command whose output goes into the log to the log's rate.
    pub async fn pace(&self) {
        if self.room.is_some() && self.written != [0; 2] {
            self.tally.log.pace().await;
        }
    }

    /// The command has exited: revokes its secrets, and gives what was held back of each stream.
    pub fn close_streams(&mut self) -> [(Stream, Vec<u8>); 2] {
        self.step = Step::default();
        STREAMS.map(|stream| (stream, self.streams[index(stream)].finish()))
    }

    pub fn enter_output(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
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
            source: None,
        });
        let capped = self.room.is_none().then_some(Event::OutputCapped { command });
        output.into_iter().chain(capped).try_for_each(|event| self.write(event))
    }

    pub fn enter_limit(&self, limit: Limit) -> Result<()> {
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
            error: outcome.as_ref().err().map(|error| format!("{error:#}").into()),
            stdin_bytes: self.tally.stdin_bytes.load(Ordering::Relaxed),
            stdout_bytes: self.written[0],
            stderr_bytes: self.written[1],
        });
        outcome.and_then(|exit| written.map(|()| exit))
    }

    fn write(&self, event: Event) -> Result<()> {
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
    }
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
