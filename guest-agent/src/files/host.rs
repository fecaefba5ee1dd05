//! Carries the frames of one file operation. The connection blocks, which is all the back-pressure
//! there is.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellglass_protocol::{Decoder, Event, MAX_CHUNK, Piece, encode};

use crate::sys;

/// The connection to the host, in the process that serves one file operation.
pub struct HostConnection {
    /// The stream is buffered so that small files share packets.
    stream: BufWriter<File>,
    inbox: Decoder,
    buffer: Vec<u8>,
}

impl HostConnection {
    /// Takes a connection over in a forked child. It closes the agent's other descriptors, which
    /// would keep its pipes from closing.
    pub fn take_over(stream: OwnedFd, inbox: Decoder) -> io::Result<Self> {
        sys::close_all_but(stream.as_fd())?;
        rustix::io::ioctl_fionbio(&stream, false)?;
        let stream = BufWriter::with_capacity(MAX_CHUNK, stream.into());
        Ok(Self { stream, inbox, buffer: vec![0; MAX_CHUNK] })
    }

    /// Adds an event to the buffer, which is written when it is full or flushed.
    pub fn send(&mut self, event: &Event) -> io::Result<()> {
        self.stream.write_all(&encode(event).map_err(io::Error::other)?)
    }

    /// Sends a piece of a file or a tree.
    pub fn send_piece(&mut self, piece: Piece) -> io::Result<()> {
        self.send(&Event::Piece(piece))
    }

    /// Writes all buffered events.
    pub fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }

    /// Waits for the host's next piece.
    pub fn receive(&mut self) -> io::Result<Piece> {
        loop {
            if let Some(piece) = self.inbox.pop().map_err(io::Error::other)? {
                return Ok(piece);
            }
            match self.stream.get_ref().read(&mut self.buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                len => self.inbox.push(&self.buffer[..len]),
            }
        }
    }

    /// Sends the final event, and waits for the host to close, since closing with input unread
    /// could lose `last`.
    pub fn finish(mut self, last: &Event) {
        if self.send(last).and_then(|()| self.flush()).is_ok() {
            let _ = io::copy(&mut self.stream.get_ref(), &mut io::sink());
        }
    }
}

impl AsFd for HostConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}
