//! The host's end of a command that an agent runs, over any byte stream.

mod events;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bellglass_protocol::{
    Control, Event, Exec, Exit, INPUT_WINDOW, MAX_CHUNK, Request, Stream, encode,
};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

pub use self::events::Events;
use self::events::Line;
use crate::connection::{Connection, unexpected};
use crate::machine::Ending;
use crate::oversight::{Account, Tally};

/// How long a guest may take to start a command.
const START_LIMIT: Duration = Duration::from_secs(120);

/// The most that [`Execution::output`] collects.
const OUTPUT_LIMIT: usize = 64 << 20;

/// A running command. Its three parts can be driven at once.
pub struct Execution {
    pub stdin: Stdin,
    pub controls: Controls,
    pub events: Events,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Output(Stream, Vec<u8>),
    Exited(Exit),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Output {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub exit: Exit,
}

impl Execution {
    /// Returns once the program is running. If the guest refuses, the error is a
    /// [`Failure`](bellglass_protocol::Failure).
    pub(crate) async fn start(connection: Connection, exec: Exec, ending: Ending) -> Result<Self> {
        Self::start_on_record(connection, exec, None, ending, None).await
    }

    /// The same, with the secrets in `account`, where all that the command does is entered.
    pub(crate) async fn start_on_record(
        mut connection: Connection,
        exec: Exec,
        label: Option<String>,
        ending: Ending,
        mut account: Option<Account>,
    ) -> Result<Self> {
        let time_limit = exec.time_limit;
        let secrets = account.as_mut().map(Account::take_values).unwrap_or_default();
        let request = match label {
            Some(label) => Request::ExecLabelled { exec, secrets, label },
            None if secrets.is_empty() => Request::Exec(exec),
            None => Request::ExecWithSecrets(exec, secrets),
        };
        let started = request_start(&mut connection, request, &ending).await;
        let ids = match &mut account {
            Some(account) => account.enter_start(started)?,
            None => started?,
        };
        Ok(Self::over(connection, ids, time_limit, ending, account))
    }

    /// For a command that is running. `ids` are its own and its first process's.
    pub(crate) fn over(
        Connection { reader, writer }: Connection,
        ids: (u64, u32),
        time_limit: Option<Duration>,
        ending: Ending,
        account: Option<Account>,
    ) -> Self {
        let window = Arc::new(Semaphore::new(INPUT_WINDOW));
        let (input, queued_input) = mpsc::channel(1);
        let (controls, queued_controls) = mpsc::unbounded_channel();
        let tally = account.as_ref().map(Account::tally);
        let sender = tokio::spawn(send(writer, queued_controls, queued_input, tally));
        let controls = Controls(controls);
        let line =
            Line { reader, sender, window: window.clone(), controls: controls.clone(), ending };
        let events = Events::new(ids, line, time_limit, account);
        Self { stdin: Stdin { input, window }, controls, events }
    }

    /// Gives the command `input`, and collects what it writes until it exits.
    pub async fn output(self, input: &[u8]) -> Result<Output> {
        let Self { stdin, mut events, .. } = self;
        let feed = async {
            stdin.write(input).await;
            stdin.close().await;
            std::future::pending().await
        };
        let collect = async {
            let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
            loop {
                match events.next().await? {
                    Progress::Output(Stream::Stdout, bytes) => stdout.extend(bytes),
                    Progress::Output(Stream::Stderr, bytes) => stderr.extend(bytes),
                    Progress::Exited(exit) => return Ok(Output { stdout, stderr, exit }),
                }
                ensure!(
                    stdout.len() + stderr.len() <= OUTPUT_LIMIT,
                    "the command wrote more than {OUTPUT_LIMIT} bytes; stream its events instead"
                );
            }
        };
        tokio::select! { output = collect => output, never = feed => never }
    }
}

/// A command's standard input. It flows only while [`Events`] are being read.
pub struct Stdin {
    input: mpsc::Sender<Control>,
    window: Arc<Semaphore>,
}

impl Stdin {
    /// Waits while the command is not reading. Once it has ended, input is dropped.
    pub async fn write(&self, bytes: &[u8]) {
        for chunk in bytes.chunks(MAX_CHUNK) {
            let len = u32::try_from(chunk.len()).expect("a chunk is small");
            let Ok(room) = self.window.acquire_many(len).await else { return };
            if self.input.send(Control::Input(chunk.to_vec())).await.is_ok() {
                room.forget();
            }
        }
    }

    pub async fn close(self) {
        let _ = self.input.send(Control::InputEnd).await;
    }
}

/// Sends signals, sizes and the like, ahead of any input that is waiting.
#[derive(Clone)]
pub struct Controls(mpsc::UnboundedSender<Control>);

impl Controls {
    /// Does nothing once the command has ended.
    pub fn send(&self, control: Control) {
        let _ = self.0.send(control);
    }
}

/// Returns the command's id and its first process's.
async fn request_start(
    connection: &mut Connection,
    request: Request,
    ending: &Ending,
) -> Result<(u64, u32)> {
    let answer = timeout(START_LIMIT, async {
        connection.send(&request).await?;
        connection.receive().await
    });
    match answer.await {
        Ok(Ok(Event::Started { id, pid })) => Ok((id, pid)),
        Ok(Ok(event)) => Err(unexpected(event)),
        Ok(Err(error)) => Err(ending.explain(error).await),
        Err(_) => bail!("the guest did not start the command in {} s", START_LIMIT.as_secs()),
    }
}

/// One task owns the writing half, so that no cancelled caller can leave half a frame.
async fn send(
    mut writer: Box<dyn AsyncWrite + Send + Unpin>,
    mut controls: mpsc::UnboundedReceiver<Control>,
    mut input: mpsc::Receiver<Control>,
    tally: Option<Arc<Tally>>,
) -> io::Result<()> {
    loop {
        let control = tokio::select! {
            biased;
            Some(control) = controls.recv() => control,
            Some(control) = input.recv() => control,
            else => return Ok(()),
        };
        tally.iter().try_for_each(|tally| tally.enter(&control)).map_err(io::Error::other)?;
        writer.write_all(&encode(&control).map_err(io::Error::other)?).await?;
    }
}

#[cfg(test)]
mod tests;
