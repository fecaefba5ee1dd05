//! Frames to and from a guest's agent, over any byte stream.

use std::io;

use anyhow::{Result, bail};
use bellglass_protocol::{Decoder, Event, Failure, Greeting, MAX_CHUNK, Ready, Request, encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::text::printable;

pub fn unexpected(event: Event) -> anyhow::Error {
    match event {
        Event::Failed(Failure { kind, message }) => Failure::new(kind, printable(&message)).into(),
        _ => anyhow::anyhow!("the guest's agent sent a message out of turn"),
    }
}

/// A byte stream with an agent at its far end.
pub struct Connection {
    pub reader: Reader,
    pub writer: Box<dyn AsyncWrite + Send + Unpin>,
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

    /// For bytes that are no frames. Any that came before their turn are dropped.
    pub fn into_stream(self) -> impl AsyncRead + AsyncWrite {
        tokio::io::join(self.reader.stream, self.writer)
    }

    /// Waits for the agent to say that its guest is ready.
    pub async fn greeting(&mut self) -> Result<Ready> {
        match self.reader.next().await? {
            Greeting::Ready(ready) => Ok(ready),
            Greeting::Failed(why) => bail!("the guest could not start: {}", printable(&why)),
        }
    }
}

pub struct Reader {
    stream: Box<dyn AsyncRead + Send + Unpin>,
    decoder: Decoder,
    buffer: Vec<u8>,
}

impl Reader {
    /// Loses nothing if cancelled.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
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
