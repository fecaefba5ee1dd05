//! virtio-vsock (virtio 1.2, section 5.10), joined to Unix sockets on the host.

mod connection;
mod host;
mod packet;
mod switchboard;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use self::packet::{HEADER_LEN, Header};
use self::switchboard::Switchboard;
use super::{Device, Fault, MISSING_QUEUE, Queue, Tally};
use crate::listener::Listener;
use crate::memory::to_usize;
use crate::poll::{Event, Poller};
use crate::report::COUNTERS;

pub struct Vsock {
    guest_cid: u64,
    switchboard: Switchboard,
}

impl Vsock {
    pub fn new(guest_cid: u32, listener: Arc<Listener>, poller: &Poller) -> io::Result<Self> {
        Ok(Self { guest_cid: guest_cid.into(), switchboard: Switchboard::new(listener, poller)? })
    }

    fn take_from_guest(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        while let Some(mut chain) = queue.pop()? {
            let header = Header::read(&mut chain.readable)?;
            let payload = chain.readable.split_front(to_usize(header.len.into()))?;
            COUNTERS.vsock.tx_packets_count.increment();
            if header.src_cid == self.guest_cid {
                self.switchboard.route(&header, payload);
            }
            queue.complete(chain.head, 0)?;
        }
        Ok(())
    }

    fn give_to_guest(&mut self, queue: &mut Queue) -> Result<(), Fault> {
        while self.switchboard.has_news() {
            let Some(mut chain) = queue.pop()? else { break };
            let mut header_room = chain.writable.split_front(HEADER_LEN)?;
            if chain.writable.is_empty() {
                return Err(Fault("a receive buffer has no room for a payload"));
            }
            let Some(header) = self.switchboard.next_packet(&mut chain.writable) else {
                queue.unpop(1);
                continue;
            };
            header_room.write(&Header { dst_cid: self.guest_cid, ..header }.to_bytes())?;
            COUNTERS.vsock.rx_packets_count.increment();
            queue.complete(chain.head, HEADER_LEN + to_usize(header.len.into()))?;
        }
        Ok(())
    }
}

impl Device for Vsock {
    const ID: u32 = VIRTIO_ID_VSOCK;
    const NAME: &str = "vsock";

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
        let [receive, transmit, _events] = queues else { return Err(MISSING_QUEUE) };
        self.take_from_guest(transmit)?;
        let deadline = self.switchboard.answer_host(now);
        self.give_to_guest(receive)?;
        Ok(deadline)
    }

    fn reset(&mut self) {
        self.switchboard.hang_up();
    }

    fn tally(&self) -> Tally<'_> {
        Tally {
            kicks: Some(&COUNTERS.vsock.tx_queue_event_count),
            failed_activations: &COUNTERS.vsock.activate_fails,
            faults: &COUNTERS.vsock.tx_queue_event_fails,
        }
    }
}
