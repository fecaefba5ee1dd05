//! A live split virtqueue, with everything that the guest wrote checked on the way in.

use std::sync::atomic::{Ordering, fence};

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{Buffers, Fault};
use crate::memory::Memory;

pub const MAX_SIZE: u16 = 256;

const BAD_RING: Fault = Fault("a ring lies outside guest memory");
/// Both rings start with two bytes of flags and two of index.
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

/// One request: what the device may read, then what it may write.
pub struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

pub struct Queue {
    ring: virtio_queue::Queue,
    memory: Memory,
    /// The used index when the need for an interrupt was last decided.
    announced: u16,
    /// Chains left in this turn. A busy driver cannot keep the event loop to itself.
    budget: u16,
    cut_short: bool,
}

impl Queue {
    pub(super) fn new(state: QueueState, memory: Memory) -> Result<Self, Fault> {
        let ring = virtio_queue::Queue::try_from(state)
            .map_err(|_| Fault("a queue has an invalid size or alignment"))?;
        if !ring.is_valid(&*memory) {
            return Err(BAD_RING);
        }
        Ok(Self { announced: ring.next_used(), ring, memory, budget: MAX_SIZE, cut_short: false })
    }

    pub(super) fn state(&self) -> QueueState {
        self.ring.state()
    }

    pub fn size(&self) -> usize {
        self.ring.size().into()
    }

    /// The next request. After `None`, the device will be served again when there is one.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        if self.is_empty()? {
            return Ok(None);
        }
        if self.budget == 0 {
            self.cut_short = true;
            return Ok(None);
        }
        let descriptors = (self.ring.iter(&*self.memory).ok())
            .and_then(|mut available| available.next())
            .ok_or(Fault("the available index is out of step with the queue"))?;
        self.budget -= 1;

        let mut chain = Chain {
            head: descriptors.head_index(),
            readable: Buffers::new(self.memory.clone()),
            writable: Buffers::new(self.memory.clone()),
        };
        // The iterator just stops at a loop, a bad index or a bad table.
        let mut complete = false;
        for descriptor in descriptors.take(MAX_SIZE.into()) {
            if descriptor.is_write_only() {
                chain.writable.push(descriptor.addr(), descriptor.len())?;
            } else if chain.writable.is_empty() {
                chain.readable.push(descriptor.addr(), descriptor.len())?;
            } else {
                return Err(Fault("a readable buffer follows a writable one"));
            }
            complete = !descriptor.has_next();
        }
        if !complete {
            return Err(Fault("a descriptor chain is broken, looped or too long"));
        }
        Ok(Some(chain))
    }

    /// Whether the driver has nothing on offer. If so, it is asked to kick when it has.
    pub fn is_empty(&mut self) -> Result<bool, Fault> {
        let offered =
            self.ring.avail_idx(&*self.memory, Ordering::Acquire).map_err(|_| BAD_RING)?;
        if offered.0 != self.ring.next_avail() {
            return Ok(false);
        }
        Ok(!self.ring.enable_notification(&*self.memory).map_err(|_| BAD_RING)?)
    }

    /// The number of chains on offer. The driver is asked to kick when it adds another.
    pub fn count_offered(&mut self) -> Result<usize, Fault> {
        let next = self.ring.next_avail();
        let offered = |queue: &Self| {
            queue.ring.avail_idx(&*queue.memory, Ordering::Acquire).map_err(|_| BAD_RING)
        };
        self.ring.set_next_avail(offered(self)?.0);
        let asked = self.ring.enable_notification(&*self.memory);
        self.ring.set_next_avail(next);
        // One that was added meanwhile came without a kick.
        self.cut_short |= asked.map_err(|_| BAD_RING)?;
        Ok(offered(self)?.0.wrapping_sub(next).into())
    }

    /// Puts back the last `count` chains, unused.
    pub fn unpop(&mut self, count: usize) {
        for _ in 0..count {
            self.ring.go_to_previous_position();
            self.budget += 1;
        }
    }

    /// Returns a chain to the driver, with `written` bytes in it.
    pub fn complete(&mut self, head: u16, written: usize) -> Result<(), Fault> {
        self.complete_together([(head, written)])
    }

    /// Returns chains so that a polling driver sees all of them or none, as a frame that spans
    /// several needs. The queue crate publishes one at a time.
    pub fn complete_together(
        &mut self,
        chains: impl IntoIterator<Item = (u16, usize)>,
    ) -> Result<(), Fault> {
        let used = self.ring.used_ring();
        let mut next = self.ring.next_used();
        for (head, written) in chains {
            let entry = [u32::from(head), u32::try_from(written).unwrap_or(u32::MAX)];
            let slot = used + ENTRIES + 8 * u64::from(next % self.ring.size());
            self.memory.write_obj(entry, GuestAddress(slot)).map_err(|_| BAD_RING)?;
            next = next.wrapping_add(1);
        }
        self.ring.set_next_used(next);
        self.memory.store(next, GuestAddress(used + INDEX), Ordering::Release).map_err(|_| BAD_RING)
    }

    /// Starts a new turn, and says whether the last was cut short.
    pub(super) fn renew_budget(&mut self) -> bool {
        self.budget = MAX_SIZE;
        std::mem::take(&mut self.cut_short)
    }

    /// Whether the driver wants to be told of the chains completed since the last call.
    pub(super) fn wants_interrupt(&mut self) -> bool {
        let new = self.ring.next_used();
        let old = std::mem::replace(&mut self.announced, new);
        if old == new {
            return false;
        }
        // The used index must be visible before the driver's wishes are read.
        fence(Ordering::SeqCst);
        let load = |offset| {
            let address = GuestAddress(self.ring.avail_ring() + offset);
            self.memory.load::<u16>(address, Ordering::Relaxed).expect("checked by `new`")
        };
        if self.ring.event_idx_enabled() {
            let awaited = load(ENTRIES + 2 * u64::from(self.ring.size()));
            awaited.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(load(0)) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }
}
