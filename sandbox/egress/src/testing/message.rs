//! HTTP as bytes, for both ends, so that a test says and sees exactly what is on the wire.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::wait::soon;
use crate::relay::Duplex;

/// A request or a reply.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// With the trailers, if there were any.
    pub head: String,
    pub body: Vec<u8>,
}

impl Message {
    pub fn first_line(&self) -> &str {
        self.head.lines().next().unwrap()
    }

    pub fn status(&self) -> u16 {
        self.head[9..12].parse().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_refusal(&self, status: u16, words: &str) {
        assert!(
            self.status() == status && self.text().contains(words),
            "{}{}",
            self.head,
            self.text()
        );
    }
}

/// A whole reply. `headers` each end in a line break.
pub fn ok(headers: &str, body: impl AsRef<[u8]>) -> Vec<u8> {
    let len = body.as_ref().len();
    let head = format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: {len}\r\n\r\n");
    [head.as_bytes(), body.as_ref()].concat()
}

/// One chunk. An empty one is the last.
pub fn chunked(part: impl AsRef<[u8]>) -> Vec<u8> {
    [format!("{:x}\r\n", part.as_ref().len()).as_bytes(), part.as_ref(), b"\r\n"].concat()
}

/// One end of a connection.
pub struct Peer(pub BufReader<Box<dyn Duplex>>);

impl Peer {
    pub fn new(stream: impl Duplex) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        soon(self.0.write_all(bytes.as_ref())).await.unwrap();
        soon(self.0.flush()).await.unwrap();
    }

    pub async fn get(&mut self, host: &str, path: &str, headers: &str) -> Message {
        self.exchange(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n")).await
    }

    pub async fn post(&mut self, host: &str, path: &str, headers: &str, body: &str) -> Message {
        let headers = format!("Host: {host}\r\n{headers}Content-Length: {}\r\n", body.len());
        self.exchange(format!("POST {path} HTTP/1.1\r\n{headers}\r\n{body}")).await
    }

    pub async fn exchange(&mut self, request: impl AsRef<[u8]>) -> Message {
        self.send(request).await;
        soon(self.message()).await.unwrap()
    }

    pub async fn message(&mut self) -> io::Result<Message> {
        let mut message = self.head().await?;
        if message.header("transfer-encoding").is_some() {
            while let chunk = self.chunk().await?
                && !chunk.is_empty()
            {
                message.body.extend(chunk);
            }
            message.head += &self.head().await?.head;
        } else if let Some(len) = message.header("content-length") {
            message.body = self.bytes(len.parse().unwrap()).await?;
        }
        Ok(message)
    }

    pub async fn head(&mut self) -> io::Result<Message> {
        let mut message = Message::default();
        while let line = self.line().await?
            && line != "\r\n"
        {
            message.head += &line;
        }
        Ok(message)
    }

    pub async fn chunk(&mut self) -> io::Result<Vec<u8>> {
        let len = usize::from_str_radix(self.line().await?.trim(), 16).unwrap();
        let chunk = self.bytes(len).await?;
        if len > 0 {
            self.line().await?;
        }
        Ok(chunk)
    }

    pub async fn bytes(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).await.map(|_| bytes)
    }

    /// All that comes until the end, and whether that was an orderly one.
    pub async fn rest(&mut self) -> (Vec<u8>, bool) {
        let mut rest = Vec::new();
        let is_orderly = soon(self.0.read_to_end(&mut rest)).await.is_ok();
        (rest, is_orderly)
    }

    async fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line),
        }
    }
}
