//! The table of connections: opens them from either side, and shares the guest's attention.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::connection::{Connection, Ports};
use super::host;
use super::packet::*;
use crate::listener::Listener;
use crate::poll::{Event, Poller};
use crate::report::COUNTERS;
use crate::report::logger::throttled;
use crate::virtio::Buffers;

pub const MAX_CONNECTIONS: usize = 1023;
/// How long a guest has to accept or refuse. A working one does either at once.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this, a guest that sends nonsense and reads nothing goes unanswered.
const MAX_REFUSALS: usize = 1024;
const HOST_PORTS: std::ops::Range<u32> = 1 << 30..1 << 31;
const LISTENER: Token = 0;

/// Names a host socket, in the poller and here.
type Token = u32;

pub struct Switchboard {
    listener: Arc<Listener>,
    listener_ready: bool,
    poller: Poller,
    last_token: Token,
    next_host_port: u32,

    /// Host clients that have not yet said which port they want.
    callers: BTreeMap<Token, UnixStream>,
    /// Callers that have written something, and whether that was their last word.
    spoken: BTreeMap<Token, bool>,
    connections: BTreeMap<Token, Connection>,
    /// The connections that the guest knows of.
    by_ports: BTreeMap<Ports, Token>,
    /// Connections that the guest has yet to accept, oldest first.
    deadlines: VecDeque<(Instant, Token)>,

    /// Connections with something for the guest. Each sends one packet and goes to the back.
    turns: VecDeque<Token>,
    refusals: VecDeque<Header>,
}

impl Switchboard {
    pub fn new(listener: Arc<Listener>, poller: &Poller) -> io::Result<Self> {
        poller.watch_input(&*listener, LISTENER)?;
        Ok(Self {
            listener,
            listener_ready: false,
            poller: poller.clone(),
            last_token: LISTENER,
            next_host_port: HOST_PORTS.start,
            callers: BTreeMap::new(),
            spoken: BTreeMap::new(),
            connections: BTreeMap::new(),
            by_ports: BTreeMap::new(),
            deadlines: VecDeque::new(),
            turns: VecDeque::new(),
            refusals: VecDeque::new(),
        })
    }

    pub fn notice(&mut self, event: Event) {
        if event.token == LISTENER {
            self.listener_ready = true;
        } else if self.callers.contains_key(&event.token) {
            *self.spoken.entry(event.token).or_default() |= event.peer_finished();
        } else {
            self.update(event.token, |connection| connection.notice(event));
        }
    }

    /// Takes new host clients, and drops those that the guest ignores. Returns the next deadline.
    pub fn answer_host(&mut self, now: Instant) -> Option<Instant> {
        if std::mem::take(&mut self.listener_ready) {
            while let Some(stream) = self.listener.accept() {
                if let Some(token) = self.admit(&stream) {
                    self.callers.insert(token, stream);
                    self.spoken.insert(token, false);
                }
            }
        }
        while let Some((token, finished)) = self.spoken.pop_first() {
            self.hear(token, finished, now);
        }
        while let Some(&(deadline, token)) = self.deadlines.front() {
            if self.connections.get(&token).is_some_and(Connection::is_awaiting_guest) {
                if deadline > now {
                    return Some(deadline);
                }
                COUNTERS.vsock.conns_killed.increment();
                self.update(token, Connection::abandon);
            }
            self.deadlines.pop_front();
        }
        None
    }

    fn hear(&mut self, token: Token, finished: bool, now: Instant) {
        let Some(stream) = self.callers.remove(&token) else { return };
        match host::read_greeting(&stream) {
            Ok(guest) => {
                let ports = self.free_ports(guest);
                self.insert(token, Connection::from_host(stream, ports));
                self.deadlines.push_back((now + CONNECT_TIMEOUT, token));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !finished => {
                self.callers.insert(token, stream);
            }
            Err(_) => throttled!("a vsock client did not start with \"CONNECT <port>\\n\""),
        }
    }

    fn free_ports(&mut self, guest: u32) -> Ports {
        loop {
            let ports = Ports { host: self.next_host_port, guest };
            self.next_host_port = HOST_PORTS.start.max((ports.host + 1) % HOST_PORTS.end);
            if !self.by_ports.contains_key(&ports) {
                return ports;
            }
        }
    }

    /// Starts watching a socket, if there is room for it.
    fn admit(&mut self, stream: &UnixStream) -> Option<Token> {
        if self.callers.len() + self.connections.len() >= MAX_CONNECTIONS {
            throttled!("refused a vsock connection: {MAX_CONNECTIONS} are open");
            return None;
        }
        let token = loop {
            // The upper half of the tokens is the transport's.
            self.last_token = self.last_token % (Token::MAX / 2) + 1;
            let token = self.last_token;
            if !self.callers.contains_key(&token) && !self.connections.contains_key(&token) {
                break token;
            }
        };
        let watched = self.poller.watch_stream(stream, token);
        watched.inspect_err(|_| COUNTERS.vsock.muxer_event_fails.increment()).ok().map(|()| token)
    }

    fn insert(&mut self, token: Token, connection: Connection) {
        COUNTERS.vsock.conns_added.increment();
        self.by_ports.insert(connection.ports, token);
        self.connections.insert(token, connection);
        self.turns.push_back(token);
    }

    /// Changes a connection, and then puts it in or out of the tables as its new state requires.
    fn update<T>(&mut self, token: Token, change: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        let connection = self.connections.get_mut(&token)?;
        let (had_news, was_over) = (connection.has_news(), connection.is_over_for_guest());
        let result = change(connection);
        match (had_news, connection.has_news()) {
            (false, true) => self.turns.push_back(token),
            (true, false) => self.turns.retain(|waiting| *waiting != token),
            _ => {}
        }
        if connection.is_over_for_guest() && !was_over {
            self.by_ports.remove(&connection.ports);
        }
        if connection.is_finished() {
            COUNTERS.vsock.conns_removed.increment();
            self.connections.remove(&token);
        }
        Some(result)
    }

    /// Delivers a packet from the guest.
    pub fn route(&mut self, header: &Header, payload: Buffers) {
        let ports = Ports { host: header.dst_port, guest: header.src_port };
        let for_us = header.dst_cid == HOST_CID && header.kind == STREAM;
        let delivered = match self.by_ports.get(&ports) {
            _ if !for_us => None,
            Some(&token) => self.update(token, |connection| connection.receive(header, payload)),
            None if header.op == REQUEST => self.call_host(ports, header),
            None => None,
        };
        if delivered.is_none() && header.op != RESET && self.refusals.len() < MAX_REFUSALS {
            self.refusals.push_back(header.refusal());
        }
    }

    fn call_host(&mut self, ports: Ports, request: &Header) -> Option<()> {
        let stream = host::dial(self.listener.path(), ports.host).ok()?;
        let token = self.admit(&stream)?;
        self.insert(token, Connection::from_guest(stream, ports, request));
        Some(())
    }

    pub fn has_news(&self) -> bool {
        !self.refusals.is_empty() || !self.turns.is_empty()
    }

    /// The next packet for the guest. `None` means that one connection had nothing after all.
    pub fn next_packet(&mut self, room: &mut Buffers) -> Option<Header> {
        self.refusals.pop_front().or_else(|| {
            let token = *self.turns.front()?;
            self.turns.rotate_left(1);
            let header = self.update(token, |connection| connection.next_packet(room))??;
            Some(Header { src_cid: HOST_CID, ..header })
        })
    }

    /// The next host port, and every connection that the guest may believe in.
    pub fn save(&self) -> (u32, Vec<Ports>) {
        let refused =
            self.refusals.iter().map(|reset| Ports { host: reset.src_port, guest: reset.dst_port });
        (self.next_host_port, self.by_ports.keys().copied().chain(refused).collect())
    }

    /// Ports carry on from where they were, so that no old packet can reach a new connection.
    pub fn restore(&mut self, next_host_port: u32, lost: &[Ports]) {
        self.next_host_port = next_host_port.clamp(HOST_PORTS.start, HOST_PORTS.end - 1);
        let reset = Header { src_cid: HOST_CID, kind: STREAM, op: RESET, ..Header::default() };
        self.refusals.extend(lost.iter().map(|ports| Header {
            src_port: ports.host,
            dst_port: ports.guest,
            ..reset
        }));
    }

    /// Ends every connection that the guest knows of.
    pub fn hang_up(&mut self) {
        while let Some((_, token)) = self.by_ports.pop_first() {
            self.update(token, Connection::abandon);
        }
        self.refusals.clear();
    }
}
