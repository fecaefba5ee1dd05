//! Frames over a Unix stream socket, for a network stack in user space.
//!
//! Each frame follows its length as four big-endian bytes, as with QEMU's `stream` back end. There
//! are no offloads; a large MTU gives the same gain. The VMM listens, and the newest client is the
//! peer. While there is none, frames are lost as on an unplugged cable.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::link::Link;
use super::{ETHERNET_HEADER_LEN, HEADER_LEN, LARGEST_FRAME};
use crate::listener::Listener;
use crate::poll::{Event, Poller};

const LISTENER: u32 = 0;
const PEER: u32 = 1;
const PREFIX_LEN: usize = 4;

pub struct SocketLink {
    listener: Arc<Listener>,
    poller: Poller,
    peer: Option<Peer>,
}

/// Half-moved frames belong to one peer, and go with it.
struct Peer {
    stream: UnixStream,
    readable: bool,
    /// How much of the frame being sent has gone, its prefix included.
    sent: usize,
    /// `input[taken..filled]` has been read and not yet handed on.
    input: Box<[u8]>,
    taken: usize,
    filled: usize,
}

impl SocketLink {
    pub fn new(listener: Arc<Listener>, poller: &Poller) -> io::Result<Self> {
        poller.watch_input(&*listener, LISTENER)?;
        Ok(Self { listener, poller: poller.clone(), peer: None })
    }
}

impl Link for SocketLink {
    fn offloads(&self) -> u64 {
        0
    }

    fn negotiate(&mut self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn notice(&mut self, event: Event) {
        if event.token == LISTENER {
            while let Some(stream) = self.listener.accept() {
                self.peer =
                    self.poller.watch_stream(&stream, PEER).ok().map(|()| Peer::new(stream));
            }
        } else if let Some(peer) = &mut self.peer {
            peer.readable |= event.readable();
        }
    }

    fn packet_device(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn may_have_input(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.readable)
    }

    fn receive(&mut self, space: &mut [u8]) -> io::Result<usize> {
        let peer = self.peer.as_mut().ok_or(ErrorKind::WouldBlock)?;
        match peer.next_frame() {
            Ok(frame) => {
                space[..HEADER_LEN].fill(0);
                space[HEADER_LEN..][..frame.len()].copy_from_slice(frame);
                Ok(HEADER_LEN + frame.len())
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                peer.readable = false;
                Err(error)
            }
            Err(error) => {
                self.peer = None;
                Err(error)
            }
        }
    }

    /// A peer that has gone is dropped by `receive`, once its last frames are delivered.
    fn send(&mut self, packet: &[u8]) -> io::Result<()> {
        self.peer.as_mut().ok_or(ErrorKind::NotConnected)?.send(&packet[HEADER_LEN..])
    }
}

impl Peer {
    fn new(stream: UnixStream) -> Self {
        let input = vec![0; 2 * (PREFIX_LEN + LARGEST_FRAME)].into();
        Self { stream, readable: true, sent: 0, input, taken: 0, filled: 0 }
    }

    fn next_frame(&mut self) -> io::Result<&[u8]> {
        loop {
            if let Some((prefix, rest)) = self.input[self.taken..self.filled].split_first_chunk() {
                let len = u32::from_be_bytes(*prefix) as usize;
                if !(ETHERNET_HEADER_LEN..=LARGEST_FRAME).contains(&len) {
                    return Err(io::Error::other(format!("the peer sent a frame of {len} bytes")));
                }
                if rest.len() >= len {
                    self.taken += PREFIX_LEN + len;
                    return Ok(&self.input[self.taken - len..self.taken]);
                }
            }
            self.input.copy_within(self.taken..self.filled, 0);
            (self.taken, self.filled) = (0, self.filled - self.taken);
            match self.stream.read(&mut self.input[self.filled..])? {
                0 => return Err(io::Error::other("the peer has gone")),
                len => self.filled += len,
            }
        }
    }

    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        let prefix = u32::try_from(frame.len()).expect("at most LARGEST_FRAME").to_be_bytes();
        while self.sent < PREFIX_LEN + frame.len() {
            let rest = [
                &prefix[self.sent.min(PREFIX_LEN)..],
                &frame[self.sent.saturating_sub(PREFIX_LEN)..],
            ];
            match self.stream.write_vectored(&rest.map(IoSlice::new)) {
                Ok(len) => self.sent += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                Err(error) => {
                    self.sent = 0;
                    return Err(error);
                }
            }
        }
        self.sent = 0;
        Ok(())
    }
}
