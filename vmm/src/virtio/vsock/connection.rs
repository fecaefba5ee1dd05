//! One stream between a guest's socket and a host's: credit, buffering and half-closes.

use std::collections::VecDeque;
use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use super::host;
use super::packet::*;
use crate::memory::to_usize;
use crate::poll::Event;
use crate::report::COUNTERS;
use crate::virtio::Buffers;
use crate::virtio::buffers::Position;

/// The most that a guest may send ahead of the host's reading, and so the most that is buffered.
pub const WINDOW: u32 = 256 << 10;
pub const LARGEST_PAYLOAD: u32 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The host asked, and the guest has not been told.
    OweRequest,
    AwaitResponse,
    /// The guest asked, and has not been answered.
    OweResponse,
    Open,
    OweReset,
    /// The guest is done with it. What it sent may still be on its way to the host.
    Over,
}

pub struct Connection {
    pub ports: Ports,
    stream: UnixStream,
    phase: Phase,
    readable: bool,
    writable: bool,

    /// Shutdown flags: the guest's, the host's, and those of the host's that the guest knows.
    guest_shut: u32,
    host_shut: u32,
    host_shut_told: u32,

    /// Guest to host: bytes that the socket had no room for, and the count of those that it took.
    backlog: VecDeque<u8>,
    forwarded: u32,
    forwarded_told: u32,
    credit_requested: bool,

    /// Host to guest.
    sent: u32,
    guest_window: u32,
    guest_forwarded: u32,
}

impl Connection {
    pub fn from_host(stream: UnixStream, ports: Ports) -> Self {
        Self {
            ports,
            stream,
            phase: Phase::OweRequest,
            readable: true,
            writable: true,
            guest_shut: 0,
            host_shut: 0,
            host_shut_told: 0,
            backlog: VecDeque::new(),
            forwarded: 0,
            forwarded_told: 0,
            credit_requested: false,
            sent: 0,
            guest_window: 0,
            guest_forwarded: 0,
        }
    }

    pub fn from_guest(stream: UnixStream, ports: Ports, request: &Header) -> Self {
        Self {
            phase: Phase::OweResponse,
            guest_window: request.buf_alloc,
            guest_forwarded: request.fwd_cnt,
            ..Self::from_host(stream, ports)
        }
    }

    pub fn is_awaiting_guest(&self) -> bool {
        matches!(self.phase, Phase::OweRequest | Phase::AwaitResponse)
    }

    /// Whether its ports are free for another connection.
    pub fn is_over_for_guest(&self) -> bool {
        self.phase == Phase::Over
    }

    pub fn is_finished(&self) -> bool {
        self.is_over_for_guest() && self.backlog.is_empty()
    }

    /// Ends the connection without another word to the guest.
    pub fn abandon(&mut self) {
        self.phase = Phase::Over;
    }

    pub fn notice(&mut self, event: Event) {
        self.readable |= event.readable();
        self.writable |= event.writable();
        self.flush();
        // A hang-up is also what our own shutdown and the host's half-close add up to.
        if event.peer_closed() && self.guest_shut & WONT_SEND == 0 {
            self.lose_reader();
        }
    }

    /// Takes a packet from the guest. `payload` has the length that the header states.
    pub fn receive(&mut self, header: &Header, payload: Buffers) {
        self.guest_window = header.buf_alloc;
        self.guest_forwarded = header.fwd_cnt;
        match (self.phase, header.op) {
            (_, RESET) => self.abandon(),
            (Phase::AwaitResponse, RESPONSE) => {
                self.phase = Phase::Open;
                // The socket is empty, so this goes out whole or the client has gone.
                if self.stream.write_all(host::acceptance(self.ports.host).as_bytes()).is_err() {
                    self.lose_reader();
                }
            }
            (Phase::Open, DATA) if self.guest_shut & WONT_SEND == 0 => self.forward(payload),
            (Phase::Open, SHUTDOWN) => self.shut_down(header.flags & CLOSED),
            (Phase::Open, CREDIT_REQUEST) => self.credit_requested = true,
            (Phase::Open, CREDIT_UPDATE) | (Phase::OweReset, _) => {}
            _ => self.kill(),
        }
    }

    fn kill(&mut self) {
        COUNTERS.vsock.conns_killed.increment();
        self.phase = Phase::OweReset;
    }

    fn shut_down(&mut self, flags: u32) {
        self.guest_shut |= flags;
        if flags & WONT_RECEIVE != 0 {
            let _ = self.stream.shutdown(Shutdown::Read);
        }
        if self.guest_shut == CLOSED {
            self.phase = Phase::OweReset;
        }
        self.flush();
    }

    fn forward(&mut self, mut payload: Buffers) {
        if self.backlog.len() + payload.len() > to_usize(WINDOW.into()) {
            return self.kill();
        }
        if self.backlog.is_empty() && self.writable && !payload.is_empty() {
            let result = payload.drain_to(self.stream.as_fd(), Position::Stream);
            self.account(result);
        }
        if self.host_shut & WONT_RECEIVE == 0 && !payload.is_empty() {
            let mut rest = vec![0; payload.len()];
            payload.read(&mut rest).expect("sized to fit");
            self.backlog.extend(&rest);
            self.flush();
        }
    }

    fn flush(&mut self) {
        while self.writable && !self.backlog.is_empty() {
            let result = self.stream.write(self.backlog.as_slices().0);
            self.backlog.drain(..*result.as_ref().unwrap_or(&0));
            self.account(result);
        }
        if self.backlog.is_empty() {
            self.backlog.shrink_to_fit();
            if self.guest_shut & WONT_SEND != 0 && self.host_shut & WONT_RECEIVE == 0 {
                let _ = self.stream.shutdown(Shutdown::Write);
                self.host_shut |= WONT_RECEIVE;
            }
        }
    }

    fn account(&mut self, written: std::io::Result<usize>) {
        match written {
            Ok(len) => {
                COUNTERS.vsock.tx_bytes_count.add(len);
                let len = u32::try_from(len).expect("within the window");
                self.forwarded = self.forwarded.wrapping_add(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
            Err(_) => {
                COUNTERS.vsock.tx_write_fails.increment();
                self.lose_reader();
            }
        }
    }

    /// The host will read no more. What it has already written is still delivered.
    fn lose_reader(&mut self) {
        self.host_shut |= WONT_RECEIVE;
        self.backlog = VecDeque::new();
    }

    fn credit(&self) -> u32 {
        self.guest_window.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded))
    }

    fn may_read(&self) -> bool {
        let open = self.host_shut & WONT_SEND == 0 && self.guest_shut & WONT_RECEIVE == 0;
        open && self.readable && self.credit() > 0
    }

    fn owes_credit(&self) -> bool {
        // Linux keeps no more in flight than its own window, if that is the smaller.
        let threshold = (WINDOW.min(self.guest_window) / 2).max(1);
        self.credit_requested || self.forwarded.wrapping_sub(self.forwarded_told) >= threshold
    }

    /// Whether `next_packet` may have something.
    pub fn has_news(&self) -> bool {
        match self.phase {
            Phase::OweRequest | Phase::OweResponse | Phase::OweReset => true,
            Phase::AwaitResponse | Phase::Over => false,
            Phase::Open => {
                self.may_read() || self.host_shut != self.host_shut_told || self.owes_credit()
            }
        }
    }

    /// The next packet for the guest, with its payload already in `room`, which is not empty.
    pub fn next_packet(&mut self, room: &mut Buffers) -> Option<Header> {
        let only = |op| Header { op, ..Header::default() };
        let (phase, header) = match self.phase {
            Phase::OweRequest => (Phase::AwaitResponse, only(REQUEST)),
            Phase::OweResponse => (Phase::Open, only(RESPONSE)),
            Phase::OweReset => (Phase::Over, only(RESET)),
            Phase::AwaitResponse | Phase::Over => return None,
            Phase::Open => match self.read(room) {
                Some(len) => (Phase::Open, Header { len, ..only(DATA) }),
                None if self.host_shut != self.host_shut_told => {
                    self.host_shut_told = self.host_shut;
                    let phase = if self.host_shut == CLOSED { Phase::Over } else { Phase::Open };
                    (phase, Header { flags: self.host_shut, ..only(SHUTDOWN) })
                }
                None if self.owes_credit() => (Phase::Open, only(CREDIT_UPDATE)),
                None => return None,
            },
        };
        self.phase = phase;
        self.forwarded_told = self.forwarded;
        self.credit_requested = false;
        Some(Header {
            src_port: self.ports.host,
            dst_port: self.ports.guest,
            kind: STREAM,
            buf_alloc: WINDOW,
            fwd_cnt: self.forwarded,
            ..header
        })
    }

    fn read(&mut self, room: &mut Buffers) -> Option<u32> {
        if !self.may_read() {
            return None;
        }
        room.truncate(to_usize(self.credit().min(LARGEST_PAYLOAD).into()));
        match room.fill_from(self.stream.as_fd(), Position::Stream) {
            Ok(0) => self.host_shut |= WONT_SEND,
            Ok(len) => {
                COUNTERS.vsock.rx_bytes_count.add(len);
                let len = u32::try_from(len).expect("within the credit");
                self.sent = self.sent.wrapping_add(len);
                return Some(len);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(_) => {
                COUNTERS.vsock.rx_read_fails.increment();
                self.host_shut |= WONT_SEND;
                self.lose_reader();
            }
        }
        None
    }
}
