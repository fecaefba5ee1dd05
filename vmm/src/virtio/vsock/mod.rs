//! virtio-vsock (virtio 1.2, section 5.10), joined to Unix sockets on the host.

mod connection;
mod farewell;
mod host;
pub mod packet;
mod switchboard;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use self::connection::{LARGEST_PAYLOAD, Ports};
use self::farewell::Farewell;
use self::packet::{HEADER_LEN, Header};
use self::switchboard::Switchboard;
use super::batch::{Batch, Shape};
use super::{Device, Fault, MISSING_QUEUE, Queue, Tally};
use crate::config::Invalid;
use crate::listener::Listener;
use crate::memory::to_usize;
use crate::poll::{Event, Poller};
use crate::report::COUNTERS;

pub struct Vsock {
    guest_cid: u64,
    switchboard: Switchboard,
    farewell: Farewell,
}

/// Connections are not saved, only their names: their host ends cannot follow.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    next_host_port: u32,
    lost: Vec<Ports>,
    farewell: Farewell,
}

impl Vsock {
    pub fn new(guest_cid: u32, listener: Arc<Listener>, poller: &Poller) -> io::Result<Self> {
        Ok(Self {
            guest_cid: guest_cid.into(),
            switchboard: Switchboard::new(listener, poller)?,
            farewell: Farewell::Done,
        })
    }

    fn take_from_guest(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(mut chain) = queue.pop()? {
            let header = Header::read(&mut chain.readable)?;
            let payload = chain.readable.split_front(to_usize(header.len.into()))?;
            COUNTERS.vsock.tx_packets_count.increment();
            if header.src_cid == self.guest_cid {
                self.switchboard.route(&header, payload);
            }
            queue.complete(chain.head, 0);
        }
        Ok(())
    }

    fn give_to_guest(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        const SHAPE: Shape = Shape { header_len: HEADER_LEN, least_capacity: 1 };
        // Linux offers 4 KiB at a time. Once a read has filled that, the next ones get more.
        let mut wanted = 1;
        while self.switchboard.has_news() {
            let mut batch = Batch::gather(queue, SHAPE, wanted, queue.size())?;
            let room = batch.room.len().min(to_usize(LARGEST_PAYLOAD.into()));
            if room == 0 {
                break;
            }
            let Some(header) = self.switchboard.next_packet(&mut batch.room) else {
                batch.give_back(queue);
                wanted = 1;
                continue;
            };
            let len = to_usize(header.len.into());
            wanted = if len == room { to_usize(LARGEST_PAYLOAD.into()) } else { 1 };
            batch.deliver(queue, len, |header_room, share| {
                let len = u32::try_from(share).expect("a part of `header.len`");
                let header = Header { dst_cid: self.guest_cid, len, ..header };
                header_room.write(&header.to_bytes()).expect("sized to fit");
                COUNTERS.vsock.rx_packets_count.increment();
            });
        }
        Ok(())
    }
}

impl Device for Vsock {
    const ID: u32 = VIRTIO_ID_VSOCK;
    const NAME: &str = "vsock";
    type State = State;

    fn queue_count(&self) -> usize {
        3
    }

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        self.guest_cid.to_le_bytes().into()
    }

    fn notice(&mut self, event: Event) {
        self.switchboard.notice(event);
    }

    fn serve(&mut self, queues: &mut [Queue], now: Instant) -> Result<Option<Instant>, Fault> {
        let [receive, transmit, events] = queues else { return Err(MISSING_QUEUE) };
        self.take_from_guest(transmit)?;
        let deadline = self.switchboard.answer_host(now);
        if self.farewell.advance(events)? {
            self.give_to_guest(receive)?;
        }
        Ok(deadline)
    }

    fn reset(&mut self) {
        self.switchboard.hang_up();
        self.farewell = Farewell::Done;
    }

    fn save(&self) -> State {
        let (next_host_port, lost) = self.switchboard.save();
        State { next_host_port, lost, farewell: self.farewell }
    }

    /// The event fails the guest's open sockets, and a reset for each ends those still connecting.
    /// A guest with neither is spared the round trip.
    fn restore(&mut self, State { next_host_port, lost, farewell }: State) -> Result<(), Invalid> {
        self.switchboard.restore(next_host_port, &lost);
        self.farewell =
            if farewell == Farewell::Done && !lost.is_empty() { Farewell::Owed } else { farewell };
        Ok(())
    }

    fn tally(&self) -> Tally<'_> {
        Tally {
            kicks: Some(&COUNTERS.vsock.tx_queue_event_count),
            failed_activations: &COUNTERS.vsock.activate_fails,
            faults: &COUNTERS.vsock.tx_queue_event_fails,
        }
    }
}
