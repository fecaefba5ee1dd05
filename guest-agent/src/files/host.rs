//! The connection of one file operation. It blocks, which is all the back-pressure there is.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellglass_protocol::{Decoder, Event, MAX_CHUNK, Piece, encode};

use crate::sys;

pub struct Host {
    /// Small files share packets.
    stream: BufWriter<File>,
    inbox: Decoder,
    buffer: Vec<u8>,
}

impl Host {
    /// Lets go of the agent's other descriptors, which would keep its pipes from closing.
    pub fn take_over(stream: OwnedFd, inbox: Decoder) -> io::Result<Self> {
        sys::close_all_but(stream.as_fd())?;
        rustix::io::ioctl_fionbio(&stream, false)?;
        let stream = BufWriter::with_capacity(MAX_CHUNK, stream.into());
        Ok(Self { stream, inbox, buffer: vec![0; MAX_CHUNK] })
    }

    pub fn send(&mut self, event: &Event) -> io::Result<()> {
        self.stream.write_all(&encode(event).map_err(io::Error::other)?)
    }

    pub fn send_piece(&mut self, piece: Piece) -> io::Result<()> {
        self.send(&Event::Piece(piece))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }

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

    /// Waits for the host to close, since closing with input unread could lose `last`.
    pub fn finish(mut self, last: &Event) {
        if self.send(last).and_then(|()| self.flush()).is_ok() {
            let _ = io::copy(&mut self.stream.get_ref(), &mut io::sink());
        }
    }
}

impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.get_ref().as_fd()
    }
}
