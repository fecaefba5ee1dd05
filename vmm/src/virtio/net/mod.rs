//! virtio-net (virtio 1.2, section 5.1), on a TAP device or a Unix socket.
//!
//! A frame is copied out of the guest once, so that what is inspected is what is sent.

mod link;
mod socket;
mod tap;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU};

use self::link::Link;
pub use self::link::Port;
use super::queue::MAX_SIZE;
use super::{Chain, Device, Fault, MISSING_QUEUE, Queue, Tally, bit};
use crate::config::{self, Invalid, Mac};
use crate::limiter::{self, Limiter};
use crate::mmds;
use crate::poll::{self, Event};
use crate::report::NetCounters;
use crate::report::logger::throttled;

/// Offload instructions, and then the number of buffers that a received frame takes.
const HEADER_LEN: usize = 12;
const ETHERNET_HEADER_LEN: usize = 14;
/// The largest IP packet in a frame with a VLAN tag.
const LARGEST_FRAME: usize = 65_535 + ETHERNET_HEADER_LEN + 4;

pub struct Net {
    link: Box<dyn Link>,
    mmds: Option<mmds::Endpoint>,
    mac: Option<Mac>,
    mtu: Option<u16>,
    merges_buffers: bool,
    /// On its way to the guest, or to the host. Each direction holds one at most.
    incoming: Packet,
    outgoing: Packet,
    receive_limiter: Limiter,
    transmit_limiter: Limiter,
    counters: Arc<NetCounters>,
}

/// A virtio header and a frame, or nothing.
struct Packet {
    space: Box<[u8]>,
    len: usize,
}

impl Packet {
    fn new() -> Self {
        Self { space: vec![0; HEADER_LEN + LARGEST_FRAME].into(), len: 0 }
    }

    fn bytes(&self) -> &[u8] {
        &self.space[..self.len]
    }
}

impl Net {
    pub fn new(
        config: &config::Nic,
        link: Box<dyn Link>,
        mmds: Option<mmds::Service>,
    ) -> io::Result<Self> {
        let now = Instant::now();
        Ok(Self {
            link,
            mmds: mmds.map(|service| mmds::Endpoint::new(service, now)).transpose()?,
            mac: config.guest_mac,
            mtu: config.mtu,
            merges_buffers: false,
            incoming: Packet::new(),
            outgoing: Packet::new(),
            receive_limiter: Limiter::new(config.rx_rate_limiter.as_ref(), now),
            transmit_limiter: Limiter::new(config.tx_rate_limiter.as_ref(), now),
            counters: Arc::new(NetCounters::new()),
        })
    }

    pub fn update_limits(&mut self, patch: &config::NicPatch) {
        let now = Instant::now();
        self.receive_limiter.update(patch.rx_rate_limiter.as_ref(), now);
        self.transmit_limiter.update(patch.tx_rate_limiter.as_ref(), now);
    }

    pub fn counters(&self) -> Arc<NetCounters> {
        self.counters.clone()
    }

    fn transmit(&mut self, queue: &mut Queue, now: Instant) -> Result<Option<Instant>, Fault> {
        while self.send_outgoing() && !queue.is_empty()? {
            if let Some(until) = self.transmit_limiter.blocked_until(now) {
                self.counters.tx_rate_limiter_throttled.increment();
                return Ok(Some(until));
            }
            let Some(mut chain) = queue.pop()? else { break };
            queue_frame(&mut chain, &mut self.outgoing, &self.counters)?;
            queue.complete(chain.head, 0)?;

            let Some(frame) = self.outgoing.bytes().get(HEADER_LEN..) else { continue };
            if self.mmds.as_mut().is_some_and(|mmds| mmds.intercept(frame, now)) {
                self.outgoing.len = 0;
                continue;
            }
            self.transmit_limiter.charge(frame.len());
            if self.mac.is_some_and(|mac| frame[6..12] != mac.0) {
                self.counters.tx_spoofed_mac_count.increment();
            }
        }
        Ok(None)
    }

    /// Returns false if the link is full and the packet still waits.
    fn send_outgoing(&mut self) -> bool {
        let Self { link, outgoing, counters, .. } = self;
        if outgoing.len == 0 {
            return true;
        }
        match counters.tap_write_agg.time(|| link.send(outgoing.bytes())) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            // Lost, as on a cable that is unplugged.
            Err(_) => counters.tap_write_fails.increment(),
            Ok(()) => {
                counters.tx_count.increment();
                counters.tx_packets_count.increment();
                counters.tx_bytes_count.add(outgoing.len);
            }
        }
        outgoing.len = 0;
        true
    }

    fn receive(&mut self, queue: &mut Queue, now: Instant) -> Result<Option<Instant>, Fault> {
        // Bounded here too, since a frame that is dropped uses none of the queue's budget.
        for _ in 0..MAX_SIZE {
            if self.incoming.len == 0 {
                let throttled = self.fetch_incoming(now);
                if self.incoming.len == 0 {
                    return Ok(throttled);
                }
            }
            if !self.deliver_incoming(queue)? {
                self.counters.no_rx_avail_buffer.increment();
                return Ok(None);
            }
            self.incoming.len = 0;
        }
        Ok(Some(now))
    }

    /// Fills `incoming` if it can. Returns the time to try again if the limiter is in the way.
    fn fetch_incoming(&mut self, now: Instant) -> Option<Instant> {
        let Packet { space, len } = &mut self.incoming;
        if let Some(frame) = self.mmds.as_mut().and_then(|mmds| mmds.next_frame(now)) {
            *len = HEADER_LEN + frame.len();
            space[..HEADER_LEN].fill(0);
            space[HEADER_LEN..*len].copy_from_slice(&frame);
        } else if self.link.may_have_input() {
            if let Some(until) = self.receive_limiter.blocked_until(now) {
                self.counters.rx_rate_limiter_throttled.increment();
                return Some(until);
            }
            match self.link.receive(space) {
                Ok(received) => {
                    *len = received;
                    self.receive_limiter.charge(received.saturating_sub(HEADER_LEN));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => {
                    throttled!("cannot read from a NIC's link: {error}");
                    self.counters.tap_read_fails.increment();
                }
            }
        }
        None
    }

    /// Returns false if the guest has too few buffers yet.
    fn deliver_incoming(&mut self, queue: &mut Queue) -> Result<bool, Fault> {
        let len = self.incoming.len;
        let most_chains = if self.merges_buffers { queue.size() } else { 1 };
        let (mut chains, mut room) = (Vec::new(), 0);
        while room < len {
            if chains.len() == most_chains {
                // It can never fit.
                queue.unpop(chains.len());
                self.counters.rx_fails.increment();
                return Ok(true);
            }
            let Some(chain) = queue.pop()? else {
                queue.unpop(chains.len());
                return Ok(false);
            };
            if chain.writable.len() < HEADER_LEN {
                return Err(Fault("a receive buffer is smaller than a header"));
            }
            room += chain.writable.len();
            chains.push(chain);
        }

        let count = u16::try_from(chains.len()).expect("at most the queue's size");
        self.incoming.space[HEADER_LEN - 2..HEADER_LEN].copy_from_slice(&count.to_le_bytes());
        let mut rest = self.incoming.bytes();
        queue.complete_together(chains.into_iter().map(|mut chain| {
            let part = rest.split_off(..rest.len().min(chain.writable.len())).expect("in range");
            chain.writable.write(part).expect("sized to fit");
            (chain.head, part.len())
        }))?;
        self.counters.rx_count.increment();
        self.counters.rx_packets_count.increment();
        self.counters.rx_bytes_count.add(len);
        Ok(true)
    }
}

/// Copies the guest's packet into `outgoing`, unless no frame could have its size.
fn queue_frame(
    chain: &mut Chain,
    outgoing: &mut Packet,
    counters: &NetCounters,
) -> Result<(), Fault> {
    let len = chain.readable.len();
    if (HEADER_LEN + ETHERNET_HEADER_LEN..=outgoing.space.len()).contains(&len) {
        chain.readable.read(&mut outgoing.space[..len])?;
        outgoing.len = len;
    } else {
        counters.tx_malformed_frames.increment();
    }
    Ok(())
}

impl Device for Net {
    const ID: u32 = VIRTIO_ID_NET;
    const NAME: &str = "net";
    /// Frames on their way are lost, as those in the TAP device are.
    type State = [limiter::State; 2];

    fn queue_count(&self) -> usize {
        2
    }

    fn features(&self) -> u64 {
        bit(VIRTIO_NET_F_MRG_RXBUF)
            | self.mac.map_or(0, |_| bit(VIRTIO_NET_F_MAC))
            | self.mtu.map_or(0, |_| bit(VIRTIO_NET_F_MTU))
            | self.link.offloads()
    }

    fn config(&self) -> Vec<u8> {
        let mac = self.mac.map_or([0; 6], |mac| mac.0);
        [&mac[..], &[0; 4], &self.mtu.unwrap_or(0).to_le_bytes()].concat()
    }

    fn activate(&mut self, features: u64) -> Result<(), Fault> {
        self.merges_buffers = features & bit(VIRTIO_NET_F_MRG_RXBUF) != 0;
        self.link.negotiate(features).map_err(|_| Fault("the host refuses the chosen offloads"))
    }

    fn notice(&mut self, event: Event) {
        self.counters.rx_tap_event_count.increment();
        self.link.notice(event);
    }

    fn serve(&mut self, queues: &mut [Queue], now: Instant) -> Result<Option<Instant>, Fault> {
        let [receive, transmit] = queues else { return Err(MISSING_QUEUE) };
        let deadlines = [self.transmit(transmit, now)?, self.receive(receive, now)?];
        // While the guest has no room, retransmitting to it would only spin.
        let mmds = self
            .mmds
            .as_mut()
            .filter(|_| self.incoming.len == 0)
            .and_then(|mmds| mmds.deadline(now));
        Ok(poll::earliest(deadlines.into_iter().chain([mmds])))
    }

    fn reset(&mut self) {
        // It may rely on offloads that the next driver does not accept.
        self.incoming.len = 0;
    }

    fn save(&self) -> Self::State {
        [self.receive_limiter.save(), self.transmit_limiter.save()]
    }

    fn restore(&mut self, [receive, transmit]: Self::State) -> Result<(), Invalid> {
        self.receive_limiter.restore(&receive);
        self.transmit_limiter.restore(&transmit);
        Ok(())
    }

    fn tally(&self) -> Tally<'_> {
        Tally {
            kicks: Some(&self.counters.tx_queue_event_count),
            failed_activations: &self.counters.activate_fails,
            faults: &self.counters.event_fails,
        }
    }
}
