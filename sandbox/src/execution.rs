//! The host's end of a command that an agent runs, over any byte stream.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bellglass_protocol::{
    Control, Decoder, Event, Exec, Exit, Failure, Greeting, INPUT_WINDOW, MAX_CHUNK, Ready,
    Request, Shortage, Stream, encode,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};

use crate::Size;
use crate::limits::Limit;
use crate::machine::Ending;
use crate::text::printable;

/// How long a guest may take to start a command.
const START_LIMIT: Duration = Duration::from_secs(120);

/// How long past a time limit the guest may take to report it, before we stop listening.
const TIME_LIMIT_GRACE: Duration = Duration::from_secs(2);

const KILLED: Exit = Exit::Signal(9);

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
    /// Returns once the program is running. If the guest refuses, the error is a [`Failure`].
    pub(crate) async fn start(connection: Connection, exec: Exec, ending: Ending) -> Result<Self> {
        let Connection { mut reader, mut writer } = connection;
        let time_limit = exec.time_limit;
        let request = encode(&Request::Exec(exec))?;
        let answer = timeout(START_LIMIT, async {
            writer.write_all(&request).await?;
            reader.next().await
        });
        let id = match answer.await {
            Ok(Ok(Event::Started { id, .. })) => id,
            Ok(Ok(event)) => return Err(unexpected(event)),
            Ok(Err(error)) => return Err(ending.explain(error).await),
            Err(_) => bail!("the guest did not start the command in {} s", START_LIMIT.as_secs()),
        };

        let window = Arc::new(Semaphore::new(INPUT_WINDOW));
        let (input, queued_input) = mpsc::channel(1);
        let (controls, queued_controls) = mpsc::unbounded_channel();
        let sender = tokio::spawn(send(writer, queued_controls, queued_input));
        let deadline = time_limit
            .and_then(|limit| Instant::now().checked_add(limit.saturating_add(TIME_LIMIT_GRACE)));
        Ok(Self {
            stdin: Stdin { input, window: window.clone() },
            controls: Controls(controls.clone()),
            events: Events {
                id,
                reader,
                window,
                deadline,
                ending,
                sender,
                controls: Controls(controls),
                room: None,
                reached: Vec::new(),
            },
        })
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

/// What a command does. Not reading them holds the command back.
pub struct Events {
    id: u64,
    reader: Reader,
    window: Arc<Semaphore>,
    deadline: Option<Instant>,
    ending: Ending,
    sender: JoinHandle<io::Result<()>>,
    controls: Controls,
    /// How much more output is allowed.
    room: Option<u64>,
    reached: Vec<Limit>,
}

impl Events {
    /// When the command counts as timed out, whatever the guest says or fails to say.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The limits that the command has reached. The guest says so of memory and of its disk.
    pub fn limits_reached(&self) -> &[Limit] {
        &self.reached
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn limit_output(&mut self, limit: Option<Size>) {
        self.room = limit.map(|limit| limit.0);
    }

    /// Loses nothing if cancelled. [`Progress::Exited`] is the last.
    pub async fn next(&mut self) -> Result<Progress> {
        loop {
            let event = match self.deadline {
                Some(deadline) if deadline <= Instant::now() => None,
                Some(deadline) => timeout_at(deadline, self.reader.next()).await.ok(),
                None => Some(self.reader.next().await),
            };
            let has_flooded = self.reached.contains(&Limit::Output);
            match event.unwrap_or(Ok(Event::Exited(Exit::TimedOut))) {
                Ok(Event::Stdout(_) | Event::Stderr(_)) if has_flooded => {}
                Ok(Event::Stdout(bytes)) => return Ok(self.output(Stream::Stdout, bytes)),
                Ok(Event::Stderr(bytes)) => return Ok(self.output(Stream::Stderr, bytes)),
                // Even if it finished first, output that was cut must not pass for a success.
                Ok(Event::Exited(_)) if has_flooded => return Ok(Progress::Exited(KILLED)),
                Ok(Event::Exited(exit)) => {
                    if exit == Exit::TimedOut {
                        self.note(Limit::Time);
                    }
                    return Ok(Progress::Exited(exit));
                }
                Ok(Event::RanOut(Shortage::Memory)) => self.note(Limit::Memory),
                Ok(Event::RanOut(Shortage::Disk)) => self.note(Limit::DiskSize),
                Ok(Event::InputTaken(len)) => {
                    let outstanding = INPUT_WINDOW.saturating_sub(self.window.available_permits());
                    self.window.add_permits(outstanding.min(len as usize));
                }
                Ok(event) => return Err(unexpected(event)),
                Err(error) => return Err(self.ending.explain(error).await),
            }
        }
    }

    /// Cuts `bytes` at the output limit, and kills a command that goes past it.
    fn output(&mut self, stream: Stream, mut bytes: Vec<u8>) -> Progress {
        if let Some(room) = self.room {
            self.room = room.checked_sub(bytes.len() as u64);
            if self.room.is_none() {
                bytes.truncate(room.try_into().unwrap_or(usize::MAX));
                self.note(Limit::Output);
                self.controls.send(Control::Kill);
                let soon = Instant::now() + TIME_LIMIT_GRACE;
                self.deadline = Some(self.deadline.map_or(soon, |deadline| deadline.min(soon)));
            }
        }
        Progress::Output(stream, bytes)
    }

    fn note(&mut self, limit: Limit) {
        if !self.reached.contains(&limit) {
            self.reached.push(limit);
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.window.close();
        self.sender.abort();
    }
}

/// One task owns the writing half, so that no cancelled caller can leave half a frame.
async fn send(
    mut writer: Box<dyn AsyncWrite + Send + Unpin>,
    mut controls: mpsc::UnboundedReceiver<Control>,
    mut input: mpsc::Receiver<Control>,
) -> io::Result<()> {
    loop {
        let control = tokio::select! {
            biased;
            Some(control) = controls.recv() => control,
            Some(control) = input.recv() => control,
            else => return Ok(()),
        };
        writer.write_all(&encode(&control).map_err(io::Error::other)?).await?;
    }
}

pub(crate) fn unexpected(event: Event) -> anyhow::Error {
    match event {
        Event::Failed(Failure { kind, message }) => Failure::new(kind, printable(&message)).into(),
        _ => anyhow::anyhow!("the guest's agent sent a message out of turn"),
    }
}

/// A byte stream with an agent at its far end.
pub(crate) struct Connection {
    reader: Reader,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
}

impl Connection {
    pub fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (stream, writer) = tokio::io::split(stream);
        let (decoder, buffer) = Default::default();
        Self {
            reader: Reader { stream: Box::new(stream), decoder, buffer },
            writer: Box::new(writer),
        }
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_frames(&encode(message)?).await
    }

    pub async fn send_frames(&mut self, frames: &[u8]) -> Result<()> {
        Ok(self.writer.write_all(frames).await?)
    }

    /// Sends frames to which no answer is due yet. If one comes, it is the error.
    pub async fn feed(&mut self, frames: &[u8]) -> Result<()> {
        tokio::select! {
            biased;
            event = self.reader.next() => Err(unexpected(event?)),
            sent = self.writer.write_all(frames) => Ok(sent?),
        }
    }

    pub async fn receive(&mut self) -> Result<Event> {
        self.reader.next().await
    }

    /// Makes a request whose only answer is that it has been carried out.
    pub async fn ask(&mut self, request: &Request) -> Result<()> {
        self.send(request).await?;
        match self.reader.next().await? {
            Event::Done => Ok(()),
            // Not a `Failure`, whose kind would pass for a command's.
            event => bail!("{}", unexpected(event)),
        }
    }

    /// Waits for the agent to say that its guest is ready.
    pub async fn greeting(&mut self) -> Result<Ready> {
        match self.reader.next().await? {
            Greeting::Ready(ready) => Ok(ready),
            Greeting::Failed(why) => bail!("the guest could not start: {}", printable(&why)),
        }
    }
}

struct Reader {
    stream: Box<dyn AsyncRead + Send + Unpin>,
    decoder: Decoder,
    buffer: Vec<u8>,
}

impl Reader {
    async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(message) = self.decoder.pop()? {
                return Ok(message);
            }
            self.buffer.clear();
            self.buffer.reserve(MAX_CHUNK);
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
            }
            self.decoder.push(&self.buffer);
        }
    }
}

#[cfg(test)]
mod tests;
