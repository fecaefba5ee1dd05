//! Carries connections to a sandbox's agent and NIC out of the emulated host.
//!
//! The emulated host's command is the far end, which starts the sandbox and joins its own standard
//! streams to the agent. So terminals, signals, time limits and files work as they do without
//! emulation, with no second terminal or clock in between.
//!
//! The connections share those streams, so one that is not being read holds up the others.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Error, Result, bail};
use bellglass_protocol::{Decoder, MAX_CHUNK, Stream, encode};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinHandle;

use crate::execution::{Execution, Progress};
use crate::limits::Limit;
use crate::machine::{Ending, Tail};
use crate::text::last_lines;
use crate::vm::Vm;

#[derive(Serialize, Deserialize)]
enum Frame {
    Open(u32, Socket),
    Data(u32, #[serde(with = "serde_bytes")] Vec<u8>),
    Close(u32),
    AskLimits,
    /// The far end's first frame, once the sandbox has started, and its answer to `AskLimits`.
    Limits(Vec<Limit>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Socket {
    Agent,
    Nic,
}

/// The connections at one end.
struct Switchboard {
    lines: HashMap<u32, Line>,
    outbox: mpsc::Sender<Frame>,
}

struct Line {
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    reader: JoinHandle<()>,
}

impl Drop for Line {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

impl Switchboard {
    fn new() -> (Self, mpsc::Receiver<Frame>) {
        let (outbox, frames) = mpsc::channel(1);
        (Self { lines: HashMap::new(), outbox }, frames)
    }

    fn plug(&mut self, id: u32, stream: impl AsyncRead + AsyncWrite + Send + 'static) {
        let ((mut reader, writer), outbox) = (tokio::io::split(stream), self.outbox.clone());
        let reader = tokio::spawn(async move {
            let mut buffer = vec![0; MAX_CHUNK];
            while let Ok(len @ 1..) = reader.read(&mut buffer).await {
                let _ = outbox.send(Frame::Data(id, buffer[..len].to_vec())).await;
            }
            let _ = outbox.send(Frame::Close(id)).await;
        });
        self.lines.retain(|_, line| !line.reader.is_finished());
        self.lines.insert(id, Line { writer: Box::new(writer), reader });
    }

    /// Returns the frame if it is not for a connection.
    async fn deliver(&mut self, frame: Frame) -> Option<Frame> {
        match frame {
            // The other side may have closed with input unread, and its last words must get through.
            Frame::Data(id, bytes) => drop(self.lines.get_mut(&id)?.writer.write_all(&bytes).await),
            Frame::Close(id) => drop(self.lines.remove(&id)),
            other => return Some(other),
        }
        None
    }
}

/// The near end.
pub struct Tunnel {
    outbox: mpsc::Sender<Frame>,
    new_lines: mpsc::UnboundedSender<(u32, DuplexStream)>,
    answers: Mutex<mpsc::Receiver<Vec<Limit>>>,
    last_id: AtomicU32,
    pub ending: Ending,
}

impl Tunnel {
    /// Returns once `far_end` has started its sandbox.
    pub async fn open(far_end: Execution) -> Result<Arc<Self>> {
        let (switchboard, frames) = Switchboard::new();
        let ((new_lines, lines), (answer, answers)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let (announce, ending) = Ending::channel();
        let (outbox, answers) = (switchboard.outbox.clone(), Mutex::new(answers));
        tokio::spawn(async move {
            let reason = carry(far_end, switchboard, frames, lines, answer).await;
            announce.send_replace(Some(reason.unwrap_or_else(|error| format!("{error:#}"))));
        });
        let tunnel = Self { outbox, new_lines, answers, last_id: AtomicU32::new(0), ending };
        tunnel.answer().await?;
        Ok(Arc::new(tunnel))
    }

    pub async fn connect(&self, socket: Socket) -> Result<DuplexStream> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let (ours, theirs) = tokio::io::duplex(MAX_CHUNK);
        // If the far end has gone, using the stream says so.
        let _ = self.outbox.send(Frame::Open(id, socket)).await;
        let _ = self.new_lines.send((id, theirs));
        Ok(ours)
    }

    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        let _ = self.outbox.send(Frame::AskLimits).await;
        self.answer().await
    }

    async fn answer(&self) -> Result<Vec<Limit>> {
        match self.answers.lock().await.recv().await {
            Some(limits) => Ok(limits),
            None => Err(self.ending.wait().await),
        }
    }
}

/// Returns the far end's last words.
async fn carry(
    far_end: Execution,
    mut switchboard: Switchboard,
    mut frames: mpsc::Receiver<Frame>,
    mut new_lines: mpsc::UnboundedReceiver<(u32, DuplexStream)>,
    answer: mpsc::Sender<Vec<Limit>>,
) -> Result<String> {
    let Execution { stdin, mut events, .. } = far_end;
    let inward = async {
        while let Some(frame) = frames.recv().await {
            stdin.write(&encode(&frame)?).await;
        }
        Ok(String::new())
    };
    let outward = async {
        let (errors, mut decoder) = (Tail::default(), Decoder::default());
        let exit = loop {
            let progress = tokio::select! {
                biased;
                Some((id, stream)) = new_lines.recv() => {
                    switchboard.plug(id, stream);
                    continue;
                }
                progress = events.next() => progress.context("the emulated host failed")?,
            };
            match progress {
                Progress::Output(Stream::Stdout, bytes) => decoder.push(&bytes),
                Progress::Output(Stream::Stderr, bytes) => errors.push(&bytes),
                Progress::Exited(exit) => break exit,
            }
            while let Some(frame) = decoder.pop()? {
                if let Some(Frame::Limits(limits)) = switchboard.deliver(frame).await {
                    let _ = answer.try_send(limits);
                }
            }
        };
        let words = last_lines(&errors.bytes(), 50).join("\n");
        Ok(match words.strip_prefix("bellglass: ") {
            Some(error) => error.to_owned(),
            None => format!("bellglass ended on the emulated host, with {} {words}", exit.status()),
        })
    };
    tokio::select! { ended = inward => ended, ended = outward => ended }
}

/// The far end. It only ever returns why the sandbox has ended: when all goes well, the near end
/// ends the emulated host first.
pub async fn serve(vm: &Vm) -> Result<Error> {
    let mut stdin = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut stdout = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    let (mut switchboard, mut frames) = Switchboard::new();
    let inward = async {
        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; MAX_CHUNK]);
        switchboard.outbox.send(Frame::Limits(Vec::new())).await?;
        while let len @ 1.. = stdin.read(&mut buffer).await? {
            decoder.push(&buffer[..len]);
            while let Some(frame) = decoder.pop()? {
                match switchboard.deliver(frame).await {
                    Some(Frame::Open(id, Socket::Agent)) => {
                        switchboard.plug(id, vm.connect().await?)
                    }
                    Some(Frame::Open(id, Socket::Nic)) => switchboard.plug(id, vm.nic().await?),
                    Some(Frame::AskLimits) => {
                        let limits = vm.limits_reached().await?;
                        switchboard.outbox.send(Frame::Limits(limits)).await?;
                    }
                    _ => {}
                }
            }
        }
        bail!("the tunnel was closed")
    };
    let outward = async {
        while let Some(frame) = frames.recv().await {
            stdout.write_all(&encode(&frame)?).await?;
        }
        bail!("the tunnel was closed")
    };
    tokio::select! {
        failed = inward => failed,
        failed = outward => failed,
        reason = vm.guest.ending.wait() => Ok(reason),
    }
}
