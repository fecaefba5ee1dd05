//! Tests of the metadata endpoint. The guest is a second smoltcp stack, whose frames never leave
//! the process.

use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::mmds::service::tests::service;
use crate::testing::seeded;

const GUEST_MAC: EthernetAddress = EthernetAddress([2, 0, 0, 0, 0, 1]);
const GUEST_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

struct Guest {
    endpoint: Endpoint,
    interface: Interface,
    link: GuestLink,
    sockets: SocketSet<'static>,
    now: Instant,
    next_port: u16,
    /// One frame in this many is lost on its way to the guest.
    loss: usize,
    frames: usize,
}

impl Guest {
    fn new() -> Self {
        let now = Instant::now();
        let mut link = GuestLink { arrived: None, guest: GUEST_MAC, waiting: VecDeque::new() };
        let config = Config::new(HardwareAddress::Ip);
        let mut interface = Interface::new(config, &mut link, smoltcp::time::Instant::ZERO);
        interface.update_ip_addrs(|all| all.push(IpCidr::new(GUEST_IP.into(), 0)).unwrap());
        let endpoint = Endpoint::new(service("V1", false), now).unwrap();
        let sockets = SocketSet::new(Vec::new());
        Self {
            endpoint,
            interface,
            link,
            sockets,
            now,
            next_port: 5000,
            loss: usize::MAX,
            frames: 0,
        }
    }

    fn connect(&mut self, port: u16) -> SocketHandle {
        let buffer = || SocketBuffer::new(vec![0; 1 << 17]);
        let mut socket = Socket::new(buffer(), buffer());
        self.next_port += 1;
        socket
            .connect(self.interface.context(), (self.endpoint.address, port), self.next_port)
            .unwrap();
        let handle = self.sockets.add(socket);
        self.exchange();
        handle
    }

    /// Passes frames both ways, for enough simulated time to include retransmissions.
    fn exchange(&mut self) {
        for _ in 0..400 {
            self.now += Duration::from_millis(250);
            let time = self.endpoint.time(self.now);
            self.interface.poll(time, &mut self.link, &mut self.sockets);
            while let Some(frame) = self.link.waiting.pop_front() {
                assert!(self.endpoint.intercept(&frame, self.now));
            }
            while let Some(frame) = self.endpoint.next_frame(self.now) {
                self.frames += 1;
                self.link.arrived =
                    (!self.frames.is_multiple_of(self.loss)).then(|| frame[14..].into());
                self.interface.poll(time, &mut self.link, &mut self.sockets);
            }
        }
    }

    /// Sends a request. Returns the reply, and whether the connection is still open.
    fn ask(&mut self, socket: SocketHandle, request: &str) -> (String, bool) {
        let _ = self.sockets.get_mut::<Socket>(socket).send_slice(request.as_bytes());
        self.exchange();
        let socket = self.sockets.get_mut::<Socket>(socket);
        let mut reply = vec![0; 1 << 17];
        let len = socket.recv_slice(&mut reply).unwrap_or(0);
        (String::from_utf8_lossy(&reply[..len]).into(), socket.may_recv())
    }
}

const GET_ID: &str = "GET /latest/id HTTP/1.1\r\n\r\n";

fn arp_request(target: Ipv4Addr) -> Vec<u8> {
    let fixed = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    [
        &[0xff; 6][..],
        &GUEST_MAC.0,
        &fixed,
        &GUEST_MAC.0,
        &GUEST_IP.octets(),
        &[0; 6],
        &target.octets(),
    ]
    .concat()
}

#[test]
fn arp_is_answered_for_its_own_address_only() {
    let Guest { mut endpoint, now, .. } = Guest::new();
    assert!(!endpoint.intercept(&arp_request(Ipv4Addr::new(192, 0, 2, 1)), now));
    assert!(endpoint.intercept(&arp_request(endpoint.address), now));
    let reply = endpoint.next_frame(now).unwrap();
    assert_eq!(reply[..6], GUEST_MAC.0);
    assert_eq!(reply[21], 2, "the operation is a reply");
    assert_eq!(reply[22..28], MAC.0);
    assert_eq!(endpoint.next_frame(now), None);
    assert_eq!(endpoint.deadline(now), None);
}

#[test]
fn a_connection_serves_requests_in_order_until_it_is_asked_to_close() {
    let mut guest = Guest::new();
    let socket = guest.connect(PORT);
    assert_eq!(guest.ask(socket, &GET_ID[..9]), (String::new(), true));
    let (replies, open) = guest.ask(socket, &format!("{}GET /none HTTP/1.1\r\n\r\n", &GET_ID[9..]));
    assert!(open);
    assert!(replies.contains("\r\n\r\ni-1HTTP/1.1 404 "), "{replies}");
    let (reply, open) = guest.ask(socket, "GET /latest/id HTTP/1.0\r\n\r\n");
    assert!(!open);
    assert!(reply.ends_with("i-1"), "{reply}");
}

#[test]
fn a_long_reply_survives_lost_frames() {
    let mut guest = Guest::new();
    let socket = guest.connect(PORT);
    guest.loss = 23;
    let (reply, _) = guest.ask(socket, "GET /latest/long HTTP/1.1\r\n\r\n");
    assert_eq!(reply.split_once("\r\n\r\n").unwrap().1.len(), 100_000);
}

#[test]
fn other_ports_are_refused() {
    let mut guest = Guest::new();
    let other = guest.connect(81);
    assert_eq!(guest.sockets.get::<Socket>(other).state(), State::Closed);
}

#[test]
fn an_endless_request_is_refused() {
    let mut guest = Guest::new();
    let socket = guest.connect(PORT);
    let (reply, open) = guest.ask(socket, &format!("GET /{}", "a".repeat(20_000)));
    assert!(!open);
    assert!(reply.starts_with("HTTP/1.1 400 "), "{reply}");
}

#[test]
fn idle_connections_give_way_to_new_ones() {
    let mut guest = Guest::new();
    let sockets: Vec<_> = (0..2 * MAX_CONNECTIONS).map(|_| guest.connect(PORT)).collect();
    assert!(guest.endpoint.connections.len() <= MAX_CONNECTIONS + 1);
    assert!(guest.ask(sockets[MAX_CONNECTIONS], GET_ID).0.ends_with("i-1"));
    assert_eq!(guest.ask(sockets[0], GET_ID), (String::new(), false));
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn damaged_frames_leave_it_working_and_bounded(
        damage in prop::collection::vec((any::<bool>(), 0usize..80, any::<u8>(), 0usize..160), 1..300),
    ) {
        let mut guest = Guest::new();
        let mut socket = Socket::new(SocketBuffer::new(vec![0; 9]), SocketBuffer::new(vec![0; 9]));
        socket.connect(guest.interface.context(), (guest.endpoint.address, PORT), 4000).unwrap();
        let mut sockets = SocketSet::new(Vec::new());
        sockets.add(socket);
        guest.interface.poll(smoltcp::time::Instant::ZERO, &mut guest.link, &mut sockets);
        let syn = guest.link.waiting.pop_front().unwrap();

        for (is_arp, offset, byte, len) in damage {
            let mut frame = if is_arp { arp_request(guest.endpoint.address) } else { syn.clone() };
            if let Some(damaged) = frame.get_mut(offset) {
                *damaged = byte;
            }
            frame.truncate(len);
            guest.endpoint.intercept(&frame, guest.now);
        }
        prop_assert!(guest.endpoint.link.waiting.len() <= MAX_WAITING_FRAMES);
        prop_assert!(guest.endpoint.connections.len() <= MAX_CONNECTIONS + 1);
        let socket = guest.connect(PORT);
        prop_assert!(guest.ask(socket, GET_ID).0.ends_with("i-1"));
    }
}
