//! Reads and writes this process's standard streams, on threads that may block for ever.
//!
//! The streams are shared with other processes, so they cannot be made non-blocking. Nothing waits
//! for these threads, which is how a signal or a time limit gets past a stuck reader.

use std::fmt::Arguments;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;
use std::time::Duration;

use bellglass_core::text::{TerminalFilter, escape_unsafe};
use bellglass_protocol::{MAX_CHUNK, Stream};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, read, write};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

/// Bytes to write, with the room that they take up until they are written.
pub struct Chunk {
    pub stream: Stream,
    pub bytes: Vec<u8>,
    pub _room: OwnedSemaphorePermit,
}

/// Starts a thread that reads standard input to its end, and returns the channel of its chunks and
/// errors. The thread also ends once the channel is dropped.
pub fn reader() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, chunks) = mpsc::channel(1);
    thread::spawn(move || {
        let stdin = io::stdin();
        let mut buffer = vec![0; MAX_CHUNK];
        loop {
            wait_for_foreground();
            let chunk =
                match retry_until_ready(stdin.as_fd(), PollFlags::IN, |fd| read(fd, &mut buffer)) {
                    // A terminal that has hung up gives EIO, and nohup's write-only input gives EBADF.
                    // Both count as the end of the input.
                    Ok(0) | Err(Errno::IO | Errno::BADF) => return,
                    Ok(len) => Ok(buffer[..len].to_vec()),
                    Err(error) => Err(error.into()),
                };
            if sender.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    chunks
}

/// Starts a thread that writes the chunks from the first channel, in order. The second channel has
/// each stream's first error, after which that stream's chunks are discarded. That channel closes
/// when the last chunk has been written.
///
/// A stream that is a terminal gets only text and colours, unless the user has given the command
/// that terminal with `--tty`. A pipe or a file gets the bytes unchanged.
pub fn writer(
    tty: bool,
) -> (mpsc::UnboundedSender<Chunk>, mpsc::UnboundedReceiver<(Stream, io::Error)>) {
    let (sender, mut chunks) = mpsc::unbounded_channel::<Chunk>();
    let (failed, failures) = mpsc::unbounded_channel();
    thread::spawn(move || {
        let mut broken = Vec::new();
        let streams = [
            (Stream::Stdout, io::stdout().is_terminal()),
            (Stream::Stderr, io::stderr().is_terminal()),
        ];
        let filtered = streams.into_iter().filter(|(_, is_terminal)| *is_terminal && !tty);
        let mut filters =
            Vec::from_iter(filtered.map(|(stream, _)| (stream, TerminalFilter::default())));
        while let Some(mut chunk) = chunks.blocking_recv() {
            if let Some((_, filter)) =
                filters.iter_mut().find(|(stream, _)| *stream == chunk.stream)
            {
                chunk.bytes = filter.push(&chunk.bytes).into_bytes();
            }
            if !broken.contains(&chunk.stream)
                && let Err(error) = write_all(chunk.stream, &chunk.bytes)
            {
                broken.push(chunk.stream);
                let _ = failed.send((chunk.stream, error));
            }
        }
        for (stream, filter) in filters {
            // If the terminal has gone, so have its colours.
            let _ = write_all(stream, filter.finish().as_bytes());
        }
    });
    (sender, failures)
}

/// Writes a message of bellglass's own to standard error, and waits at most two seconds for that.
/// The message may quote an image or a guest, so it is escaped here, whichever error it came from.
pub fn report(message: Arguments) {
    let line = format!("bellglass: {}\n", escape_unsafe(&message.to_string()));
    let (done, written) = std::sync::mpsc::channel();
    thread::spawn(move || done.send(write_all(Stream::Stderr, line.as_bytes())));
    let _ = written.recv_timeout(Duration::from_secs(2));
}

/// Waits until this process is in the foreground. Reading a terminal from the background would stop
/// this process, time limit and all, for the sake of a command that may want no input.
fn wait_for_foreground() {
    while tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
        thread::sleep(Duration::from_millis(100));
    }
}

fn write_all(stream: Stream, mut bytes: &[u8]) -> io::Result<()> {
    let stdout = io::stdout();
    let stderr = io::stderr();
    let fd = if stream == Stream::Stdout { stdout.as_fd() } else { stderr.as_fd() };
    while !bytes.is_empty() {
        let written = retry_until_ready(fd, PollFlags::OUT, |fd| write(fd, bytes))?;
        bytes = &bytes[written..];
    }
    Ok(())
}

/// Calls `transfer` until it neither would block nor is interrupted. The descriptor may have been
/// inherited in non-blocking mode.
fn retry_until_ready(
    fd: BorrowedFd,
    readiness: PollFlags,
    mut transfer: impl FnMut(BorrowedFd) -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match transfer(fd) {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, readiness)], None)),
            Err(Errno::INTR) => {}
            outcome => return outcome,
        }
    }
}

/// Prints a line. A reader that has gone is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
