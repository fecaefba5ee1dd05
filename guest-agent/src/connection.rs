//! Sends and receives frames without ever blocking, over a vsock connection, a serial port or a
//! socket.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellglass_protocol::{Decoder, Event, encode};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::Shutdown;

/// A connection to the host, with the frames that are on their way in and out.
pub struct Connection {
    stream: OwnedFd,
    pub inbox: Decoder,
    outbox: VecDeque<Vec<u8>>,
    /// How much of the first frame in the outbox has been written.
    written: usize,
    /// Whether a final event has been queued.
    finished: bool,
    /// Whether [`Event::Exited`] is not final, since the host has still to acknowledge it.
    pub outlasts_exit: bool,
}

/// The error when the host has closed the connection, or it broke.
pub struct Disconnected;

impl Connection {
    /// Wraps a stream, and makes it non-blocking.
    pub fn new(stream: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&stream, true)?;
        Ok(Self {
            stream,
            inbox: Decoder::default(),
            outbox: VecDeque::new(),
            written: 0,
            finished: false,
            outlasts_exit: false,
        })
    }

    /// Reads what has arrived into the inbox. After a final event, it is read and dropped.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<(), Disconnected> {
        match rustix::io::read(&self.stream, &mut *buffer) {
            Ok(1..) if self.finished => {}
            Ok(len @ 1..) => self.inbox.push(&buffer[..len]),
            Err(Errno::AGAIN) => {}
            Ok(0) | Err(_) => return Err(Disconnected),
        }
        Ok(())
    }

    /// Queues an event. Any event after a final one is dropped.
    ///
    /// The connection stays open until the host closes it, because closing it with input unread
    /// would reset it, and could lose the last events.
    pub fn send(&mut self, event: &Event) {
        if !self.finished {
            self.outbox.push_back(encode(event).expect("no event is larger than a frame"));
            self.finished = match event {
                Event::Exited(_) => !self.outlasts_exit,
                _ => matches!(event, Event::Done | Event::Failed(_)),
            };
        }
    }

    /// Writes as much of the outbox as the stream takes now.
    pub fn flush(&mut self) {
        while let Some(frame) = self.outbox.front() {
            match rustix::io::write(&self.stream, &frame[self.written..]) {
                Ok(len) if self.written + len < frame.len() => self.written += len,
                Err(Errno::AGAIN) => return,
                // Only a read ends the connection: a host that has gone may have sent a kill first.
                Ok(_) | Err(_) => {
                    self.written = 0;
                    self.outbox.pop_front();
                    if self.finished && self.outbox.is_empty() {
                        // This is a courtesy to readers that wait for the end. A serial port has no
                        // such call.
                        let _ = rustix::net::shutdown(&self.stream, Shutdown::Write);
                    }
                }
            }
        }
    }

    /// Returns the stream, and what has been read from it but not yet decoded.
    pub fn into_parts(self) -> (OwnedFd, Decoder) {
        (self.stream, self.inbox)
    }

    /// Returns what to poll the stream for.
    pub fn interest(&self) -> PollFlags {
        if self.is_backed_up() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN }
    }

    /// Returns whether some frames are still waiting to be written.
    pub fn is_backed_up(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Returns whether a final event has been queued.
    pub fn is_finished(&self) -> bool {
        self.finished
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
