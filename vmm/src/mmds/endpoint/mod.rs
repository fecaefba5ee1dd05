//! The service's presence on one NIC: it answers ARP itself, and leaves TCP to smoltcp.

use std::collections::VecDeque;
use std::io;
use std::net::Ipv4Addr;
use std::time::Instant;

use rustix::rand::{GetRandomFlags, getrandom};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetAddress, EthernetFrame, EthernetProtocol,
    EthernetRepr, HardwareAddress, IpCidr, Ipv4Packet,
};

use super::Service;
use crate::http::{self, Parsed, Response, Status};
use crate::report::COUNTERS;

/// The one that Firecracker answers with, which guests may have in a static ARP entry.
const MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
const PORT: u16 = 80;
const MTU: usize = 1500;
/// One more takes the place of the connection that has been quiet for longest.
const MOST_CONNECTIONS: usize = 30;
const MOST_WAITING_FRAMES: usize = 64;
const SOCKET_BUFFER: usize = 8 << 10;
const LARGEST_BODY: usize = 1 << 10;

pub struct Endpoint {
    service: Service,
    address: Ipv4Addr,
    epoch: Instant,
    interface: Interface,
    wire: Wire,
    sockets: SocketSet<'static>,
    connections: Vec<Connection>,
}

impl Endpoint {
    pub fn new(service: Service, now: Instant) -> io::Result<Self> {
        let mut seed = [0; 8];
        getrandom(&mut seed, GetRandomFlags::empty())?;
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(seed);
        let mut wire =
            Wire { arrived: None, guest: EthernetAddress::BROADCAST, waiting: VecDeque::new() };
        let mut interface = Interface::new(config, &mut wire, smoltcp::time::Instant::ZERO);
        let address = service.config.address();
        // Whatever address the guest has, it is at the other end of this wire.
        interface
            .update_ip_addrs(|all| all.push(IpCidr::new(address.into(), 0)).expect("the first"));
        let (sockets, connections) = (SocketSet::new(Vec::new()), Vec::new());
        Ok(Self { service, address, epoch: now, interface, wire, sockets, connections })
    }

    /// Takes the frame, and returns true, if it is meant for the service.
    pub fn intercept(&mut self, frame: &[u8], now: Instant) -> bool {
        let Ok(frame) = EthernetFrame::new_checked(frame) else { return false };
        let payload = frame.payload();
        let is_for_us =
            |offset: usize| payload.get(offset..offset + 4) == Some(&self.address.octets());
        match frame.ethertype() {
            EthernetProtocol::Arp if is_for_us(24) => self.answer_arp(payload),
            EthernetProtocol::Ipv4 if is_for_us(16) => {
                self.wire.guest = frame.src_addr();
                self.take_packet(payload, now);
            }
            _ => return false,
        }
        COUNTERS.mmds.rx_accepted.increment();
        true
    }

    fn answer_arp(&mut self, packet: &[u8]) {
        let Ok(ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_hardware_addr,
            source_protocol_addr,
            ..
        }) = ArpPacket::new_checked(packet).and_then(|packet| ArpRepr::parse(&packet))
        else {
            return COUNTERS.mmds.rx_accepted_unusual.increment();
        };
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: MAC,
            source_protocol_addr: self.address,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        self.wire.guest = source_hardware_addr;
        self.wire.send(EthernetProtocol::Arp, reply.buffer_len(), |space| {
            reply.emit(&mut ArpPacket::new_unchecked(space));
        });
    }

    fn take_packet(&mut self, packet: &[u8], now: Instant) {
        if Ipv4Packet::new_checked(packet).is_err() {
            return COUNTERS.mmds.rx_accepted_err.increment();
        }
        COUNTERS.mmds.rx_count.increment();
        self.keep_listening(now);
        self.wire.arrived = Some(packet.into());
        self.advance(now);
    }

    fn keep_listening(&mut self, now: Instant) {
        let state = |connection: &Connection| self.sockets.get::<Socket>(connection.socket).state();
        if self.connections.iter().any(|connection| state(connection) == State::Listen) {
            return;
        }
        if self.connections.len() > MOST_CONNECTIONS {
            self.connections.sort_by_key(|connection| connection.active);
            self.sockets.remove(self.connections.remove(0).socket);
            COUNTERS.mmds.connections_destroyed.increment();
        }
        let buffer = || SocketBuffer::new(vec![0; SOCKET_BUFFER]);
        let mut socket = Socket::new(buffer(), buffer());
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        socket.listen(PORT).expect("a new socket");
        self.connections.push(Connection::new(self.sockets.add(socket), now));
    }

    fn advance(&mut self, now: Instant) {
        let time = self.time(now);
        self.interface.poll(time, &mut self.wire, &mut self.sockets);
        self.connections.retain_mut(|connection| {
            let socket = self.sockets.get_mut::<Socket>(connection.socket);
            connection.serve(socket, &self.service, now);
            let is_over = socket.state() == State::Closed;
            if is_over {
                self.sockets.remove(connection.socket);
                COUNTERS.mmds.connections_destroyed.increment();
            }
            !is_over
        });
        self.interface.poll(time, &mut self.wire, &mut self.sockets);
    }

    pub fn next_frame(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.wire.waiting.is_empty() && self.deadline(now).is_some_and(|due| due <= now) {
            self.advance(now);
        }
        let frame = self.wire.waiting.pop_front()?;
        COUNTERS.mmds.tx_count.increment();
        COUNTERS.mmds.tx_frames.increment();
        COUNTERS.mmds.tx_bytes.add(frame.len());
        Some(frame)
    }

    /// When a TCP timer next fires.
    pub fn deadline(&mut self, now: Instant) -> Option<Instant> {
        Some(now + self.interface.poll_delay(self.time(now), &self.sockets)?.into())
    }

    fn time(&self, now: Instant) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + now.saturating_duration_since(self.epoch).into()
    }
}

struct Connection {
    socket: SocketHandle,
    accepted: bool,
    active: Instant,
    request: Vec<u8>,
    /// No request is read until the response before it has gone.
    response: VecDeque<u8>,
    closing: bool,
}

impl Connection {
    fn new(socket: SocketHandle, now: Instant) -> Self {
        let (request, response) = (Vec::new(), VecDeque::new());
        Self { socket, accepted: false, active: now, request, response, closing: false }
    }

    fn serve(&mut self, socket: &mut Socket, service: &Service, now: Instant) {
        if !socket.may_send() {
            return;
        }
        if !std::mem::replace(&mut self.accepted, true) {
            COUNTERS.mmds.connections_created.increment();
            self.active = now;
        }
        loop {
            let sent = socket.send_slice(self.response.make_contiguous()).unwrap_or(0);
            self.response.drain(..sent);
            if !self.response.is_empty() {
                return;
            }
            let (response, len) = match http::parse(&self.request, LARGEST_BODY) {
                _ if self.closing => return socket.close(),
                Ok(Parsed::Whole { request, len }) => {
                    self.closing = request.is_last;
                    (service.answer(&request, now), len)
                }
                Err(error) => {
                    self.closing = true;
                    (Response::text(Status::BadRequest, error.to_string()), 0)
                }
                Ok(Parsed::Partial { .. }) => {
                    match socket.recv(|bytes| (bytes.len(), bytes.to_vec())) {
                        Ok(bytes) if bytes.is_empty() => return,
                        Ok(bytes) => self.request.extend(bytes),
                        Err(_) => self.closing = true,
                    }
                    continue;
                }
            };
            self.request.drain(..len);
            self.response = response.into_bytes(self.closing).into();
            self.active = now;
        }
    }
}

/// Gives smoltcp IP packets, and wraps its own in Ethernet for the guest that last spoke.
struct Wire {
    arrived: Option<Vec<u8>>,
    guest: EthernetAddress,
    waiting: VecDeque<Vec<u8>>,
}

impl Wire {
    fn send<R>(
        &mut self,
        ethertype: EthernetProtocol,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> R,
    ) -> R {
        let header = EthernetRepr { src_addr: MAC, dst_addr: self.guest, ethertype };
        let mut frame = EthernetFrame::new_unchecked(vec![0; header.buffer_len() + len]);
        header.emit(&mut frame);
        let result = fill(frame.payload_mut());
        if self.waiting.len() < MOST_WAITING_FRAMES {
            self.waiting.push_back(frame.into_inner());
        } else {
            COUNTERS.mmds.tx_errors.increment();
        }
        result
    }
}

struct Arrived(Vec<u8>);

impl phy::RxToken for Arrived {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.send(EthernetProtocol::Ipv4, len, fill)
    }
}

impl phy::Device for Wire {
    type RxToken<'a> = Arrived;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, _: smoltcp::time::Instant) -> Option<(Arrived, &mut Self)> {
        Some((Arrived(self.arrived.take()?), self))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Self> {
        (self.waiting.len() < MOST_WAITING_FRAMES).then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // A guest with checksum offload leaves its own unfinished.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

#[cfg(test)]
mod tests;
