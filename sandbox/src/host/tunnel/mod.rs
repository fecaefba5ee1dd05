//! Carries connections to a sandbox's agent and NIC, and questions about its VM, into the emulated
//! host.
//!
//! The emulated host's command is the far end, which starts the sandbox and joins its own standard
//! streams to the agent. So terminals, signals, time limits and files work as they do without
//! emulation, with no second terminal or clock in between.
//!
//! Neither end ever waits for a connection. So questions and answers get through while the guest is
//! paused, or while its output is not being read.

mod switchboard;

use std::collections::HashMap;
use std::future::ready;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Error, Result, bail};
use bellglass_protocol::{Decoder, MAX_CHUNK, Ready, Stream, encode};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot};

use self::switchboard::Switchboard;
use crate::execution::{Execution, Progress};
use crate::limits::Limit;
use crate::machine::{Ending, Tail};
use crate::text::last_lines;
use crate::vm::Vm;

#[derive(Serialize, Deserialize)]
enum Frame {
    Open(u32, Socket),
    Data(u32, #[serde(with = "serde_bytes")] Vec<u8>),
    /// That many more bytes may be sent on the connection.
    Room(u32, usize),
    Close(u32),
    Ask(u32, Question),
    Answer(u32, Result<Answer, String>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Socket {
    Agent,
    Nic,
}

/// The far end takes them one at a time, once the sandbox has started.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Question {
    Ready,
    Limits,
    /// Puts a snapshot on the blank recording drive. With `hold`, the guest stays paused.
    Record {
        hold: bool,
    },
    RunOn,
    Hold,
    Wake,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Ready(Ready),
    Limits(Vec<Limit>),
    Done,
}

/// Who at the near end awaits the frames with some id.
enum Caller {
    Connection(DuplexStream),
    Asker(oneshot::Sender<Result<Answer, String>>),
}

/// The near end.
pub struct Tunnel {
    outbox: mpsc::Sender<Frame>,
    callers: mpsc::UnboundedSender<(u32, Caller)>,
    last_id: AtomicU32,
    pub ending: Ending,
}

impl Tunnel {
    pub fn open(far_end: Execution) -> Arc<Self> {
        let ((outbox, frames), (callers, calls)) = (mpsc::channel(1), mpsc::unbounded_channel());
        let (switchboard, (announce, ending)) =
            (Switchboard::new(outbox.clone()), Ending::channel());
        tokio::spawn(async move {
            let reason = carry(far_end, switchboard, frames, calls).await;
            announce.send_replace(Some(reason.unwrap_or_else(|error| format!("{error:#}"))));
        });
        Arc::new(Self { outbox, callers, last_id: AtomicU32::new(0), ending })
    }

    pub async fn connect(&self, socket: Socket) -> Result<DuplexStream> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let (ours, theirs) = tokio::io::duplex(MAX_CHUNK);
        // If the far end has gone, using the stream says so.
        let _ = self.outbox.send(Frame::Open(id, socket)).await;
        let _ = self.callers.send((id, Caller::Connection(theirs)));
        Ok(ours)
    }

    pub async fn ask(&self, question: Question) -> Result<Answer> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let (asker, answer) = oneshot::channel();
        let _ = self.callers.send((id, Caller::Asker(asker)));
        let _ = self.outbox.send(Frame::Ask(id, question)).await;
        match answer.await {
            Ok(answer) => answer.map_err(|words| Error::msg(clean(words.as_bytes()))),
            Err(_) => Err(self.ending.wait().await),
        }
    }
}

fn clean(words: &[u8]) -> String {
    last_lines(words, 50).join("\n")
}

/// Returns the far end's last words.
async fn carry(
    far_end: Execution,
    mut switchboard: Switchboard,
    mut frames: mpsc::Receiver<Frame>,
    mut calls: mpsc::UnboundedReceiver<(u32, Caller)>,
) -> Result<String> {
    let Execution { stdin, mut events, .. } = far_end;
    let inward = async {
        while let Some(frame) = frames.recv().await {
            stdin.write(&encode(&frame)?).await;
        }
        Ok(String::new())
    };
    let outward = async {
        let (errors, mut decoder, mut askers) =
            (Tail::default(), Decoder::default(), HashMap::new());
        let exit = loop {
            let progress = tokio::select! {
                biased;
                Some((id, caller)) = calls.recv() => {
                    match caller {
                        Caller::Connection(stream) => switchboard.plug(id, ready(Ok(stream))),
                        Caller::Asker(asker) => drop(askers.insert(id, asker)),
                    }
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
                if let Some(Frame::Answer(id, answer)) = switchboard.deliver(frame)?
                    && let Some(asker) = askers.remove(&id)
                {
                    let _ = asker.send(answer);
                }
            }
        };
        let words = clean(&errors.bytes());
        Ok(match words.strip_prefix("bellglass: ") {
            Some(error) => error.to_owned(),
            None => format!("bellglass ended on the emulated host, with {} {words}", exit.status()),
        })
    };
    tokio::select! { ended = inward => ended, ended = outward => ended }
}

/// The far end. It only ever returns why the sandbox has ended: when all goes well, the near end
/// ends the emulated host first.
pub async fn serve(vm: &Vm, answer: impl AsyncFn(Question) -> Result<Answer>) -> Result<Error> {
    let mut stdin = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut stdout = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    let ((outbox, mut frames), (ask, mut questions)) =
        (mpsc::channel(1), mpsc::unbounded_channel());
    let mut switchboard = Switchboard::new(outbox.clone());
    let inward = async {
        let (mut decoder, mut buffer) = (Decoder::default(), vec![0; MAX_CHUNK]);
        while let len @ 1.. = stdin.read(&mut buffer).await? {
            decoder.push(&buffer[..len]);
            while let Some(frame) = decoder.pop()? {
                match switchboard.deliver(frame)? {
                    Some(Frame::Open(id, Socket::Agent)) => switchboard.plug(id, vm.dial()),
                    Some(Frame::Open(id, Socket::Nic)) => {
                        switchboard.plug(id, ready(Ok(vm.nic().await?)));
                    }
                    Some(Frame::Ask(id, question)) => ask.send((id, question))?,
                    _ => {}
                }
            }
        }
        bail!("the tunnel was closed")
    };
    let answering = async {
        while let Some((id, question)) = questions.recv().await {
            let answer = answer(question).await.map_err(|error| format!("{error:#}"));
            outbox.send(Frame::Answer(id, answer)).await?;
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
        failed = answering => failed,
        failed = outward => failed,
        reason = vm.guest.ending.wait() => Ok(reason),
    }
}
