//! Carries a connection to a sandbox's agent out of the emulated host.
//!
//! The emulated host's command is the far end, which boots the sandbox and joins its own standard
//! streams to the agent. So terminals, signals and time limits work as they do without emulation,
//! with no second terminal or clock in between.

use std::io;
use std::os::fd::AsFd;

use anyhow::{Error, Result};
use bellglass_protocol::{Exec, MAX_CHUNK, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::unix::pipe;

use crate::Sandbox;
use crate::execution::{Connection, Execution, Progress};
use crate::machine::{Ending, Tail};
use crate::text::last_lines;

/// Starts `exec` in the sandbox that `far_end` serves.
pub async fn exec(far_end: Execution, exec: Exec) -> Result<Execution> {
    let (ours, theirs) = tokio::io::duplex(MAX_CHUNK);
    let (announce, ending) = Ending::channel();
    tokio::spawn(async move {
        let reason = carry(far_end, theirs).await.unwrap_or_else(|error| format!("{error:#}"));
        announce.send_replace(Some(reason));
    });
    Execution::start(Connection::new(ours), exec, ending).await
}

/// Returns the far end's last words.
async fn carry(far_end: Execution, stream: DuplexStream) -> Result<String> {
    let Execution { stdin, mut events, .. } = far_end;
    let (mut reader, mut writer) = tokio::io::split(stream);
    let inward = async {
        let mut buffer = vec![0; MAX_CHUNK];
        while let len @ 1.. = reader.read(&mut buffer).await? {
            stdin.write(&buffer[..len]).await;
        }
        Ok(String::new())
    };
    let outward = async {
        let errors = Tail::default();
        let exit = loop {
            match events.next().await.map_err(|error| error.context("the emulated host failed"))? {
                Progress::Output(Stream::Stdout, bytes) => writer.write_all(&bytes).await?,
                Progress::Output(Stream::Stderr, bytes) => errors.push(&bytes),
                Progress::Exited(exit) => break exit,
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

/// The far end. It only ever returns why the connection closed: after a command that ends as it
/// should, the near end has stopped listening.
pub async fn serve(sandbox: &Sandbox) -> Result<Error> {
    let mut stdin = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut stdout = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    let (reader, mut writer) = sandbox.connect().await?.into_split();
    let mut reader = tokio::io::BufReader::with_capacity(MAX_CHUNK, reader);
    // The agent may close with input unread, and its last messages must still get through.
    tokio::spawn(async move {
        let mut stdin = tokio::io::BufReader::with_capacity(MAX_CHUNK, &mut stdin);
        tokio::io::copy_buf(&mut stdin, &mut writer).await
    });
    let closed = tokio::io::copy_buf(&mut reader, &mut stdout).await;
    let error = closed.err().unwrap_or_else(|| io::ErrorKind::UnexpectedEof.into());
    Ok(sandbox.ending().explain(error.into()).await)
}
