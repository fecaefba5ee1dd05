//! The device's side of a split virtqueue (virtio 1.2, section 2.7).
//!
//! Everything that the guest wrote is read once, and checked on the way in. The transport owns the
//! queues, and lends them to its device.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::*;

use super::{Buffers, Fault};
use crate::memory::{GuestSlice, Memory, to_usize};

/// The largest number of descriptors in a queue.
pub const MAX_SIZE: u16 = 256;

/// The offset of a ring's index. Both rings have two bytes of flags, two of index, their entries,
/// and two of event index.
const INDEX: usize = 2;
/// The offset of a ring's first entry.
const ENTRIES: usize = 4;
const DESCRIPTOR_LEN: usize = 16;

/// A queue as its registers describe it, and as a snapshot keeps it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QueueState {
    pub size: u16,
    pub ready: bool,
    /// The guest addresses of the descriptor table, the available ring and the used ring.
    pub addresses: [u64; 3],
    pub next_available: u16,
    pub next_used: u16,
}

/// A descriptor chain, which is one request: the buffers that the device may read, then those that
/// it may write.
pub struct Chain {
    /// The index of the first descriptor, which names the chain in the used ring.
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

/// A live queue, whose rings are known to lie in guest memory.
pub struct Queue {
    state: QueueState,
    has_event_index: bool,
    memory: Memory,
    descriptors: GuestSlice,
    available: GuestSlice,
    used: GuestSlice,
    /// The used index when the need for an interrupt was last decided.
    signalled_used: u16,
    /// The chains that may still be popped in this pass, so that a busy driver cannot keep the
    /// event loop to itself.
    budget: u16,
    /// Whether this pass has left work that no kick will announce.
    cut_short: bool,
}

impl Queue {
    /// Checks a queue's size and addresses, and makes it live.
    pub(super) fn new(
        state: QueueState,
        has_event_index: bool,
        memory: Memory,
    ) -> Result<Self, Fault> {
        let QueueState { size, addresses: [descriptors, available, used], .. } = state;
        if !size.is_power_of_two() || size > MAX_SIZE {
            return Err(Fault::InvalidQueueSize(size));
        }
        for (address, alignment) in [(descriptors, 16), (available, 2), (used, 4)] {
            if !address.is_multiple_of(alignment) {
                return Err(Fault::MisalignedRing(address));
            }
        }
        let size = usize::from(size);
        let slice =
            |start, len| GuestSlice::new(&memory, start, len).ok_or(Fault::RingOutOfBounds(start));
        Ok(Self {
            descriptors: slice(descriptors, DESCRIPTOR_LEN * size)?,
            available: slice(available, ENTRIES + 2 * size + 2)?,
            used: slice(used, ENTRIES + 8 * size + 2)?,
            state,
            has_event_index,
            memory,
            signalled_used: state.next_used,
            budget: MAX_SIZE,
            cut_short: false,
        })
    }

    /// Returns the queue's addresses and positions, for a snapshot.
    pub(super) fn state(&self) -> QueueState {
        self.state
    }

    /// Returns the number of descriptors in the queue.
    pub fn size(&self) -> usize {
        self.state.size.into()
    }

    /// Takes the next chain from the available ring. After `None`, the device will be served again
    /// when there is one.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        let mut readable = Buffers::default();
        let mut writable = Buffers::default();
        let head = self.pop_with(|slice, is_writable| {
            let buffers = if is_writable { &mut writable } else { &mut readable };
            buffers.push(slice);
        })?;
        Ok(head.map(|head| Chain { head, readable, writable }))
    }

    /// Works like `pop`, but gives `take` each buffer and whether it is writable, and returns the
    /// head.
    #[inline(always)]
    pub(super) fn pop_with(
        &mut self,
        take: impl FnMut(GuestSlice, bool),
    ) -> Result<Option<u16>, Fault> {
        if self.is_empty()? {
            return Ok(None);
        }
        if self.budget == 0 {
            self.cut_short = true;
            return Ok(None);
        }
        let head = self.available.get(ENTRIES + 2 * self.slot(self.state.next_available));
        self.state.next_available = self.state.next_available.wrapping_add(1);
        self.budget -= 1;
        self.walk_chain(head, take).map(|()| Some(head))
    }

    /// Checks each descriptor of the chain that starts at `index`, and gives `take` its buffer.
    #[inline(always)]
    fn walk_chain(
        &self,
        mut index: u16,
        mut take: impl FnMut(GuestSlice, bool),
    ) -> Result<(), Fault> {
        let mut indirect = None;
        let mut total = 0;
        let mut has_writable = false;
        // The bound is one more than the most buffers, for the descriptor that leads to an indirect
        // table.
        for _ in 0..=MAX_SIZE {
            let table = indirect.as_ref().unwrap_or(&self.descriptors);
            let Descriptor { address, len, flags, next } = Descriptor::read(table, index)?;
            let slice = GuestSlice::new(&self.memory, address, len);
            if flags & VRING_DESC_F_INDIRECT != 0 {
                if indirect.is_some() || !len.is_multiple_of(DESCRIPTOR_LEN) {
                    return Err(Fault::InvalidIndirectTable(address));
                }
                indirect = Some(slice.ok_or(Fault::InvalidIndirectTable(address))?);
                index = 0;
                continue;
            }
            let is_writable = flags & VRING_DESC_F_WRITE != 0;
            if has_writable && !is_writable {
                return Err(Fault::ReadableAfterWritable(address));
            }
            if len > 0 {
                take(slice.ok_or(Fault::BufferOutOfBounds(address))?, is_writable);
                has_writable = is_writable;
                total += len;
            }
            if flags & VRING_DESC_F_NEXT == 0 {
                return u32::try_from(total).map(drop).map_err(|_| Fault::ChainTooLarge(total));
            }
            index = next;
        }
        Err(Fault::ChainTooLong)
    }

    fn slot(&self, index: u16) -> usize {
        usize::from(index & (self.state.size - 1))
    }

    /// Returns the number of chains in the available ring that have not been popped.
    #[inline(always)]
    fn avail_len(&self) -> Result<u16, Fault> {
        let index = self.available.load(INDEX, Ordering::Acquire);
        let ahead = index.wrapping_sub(self.state.next_available);
        if ahead > self.state.size {
            return Err(Fault::AvailIndexOutOfStep { ahead, size: self.state.size });
        }
        Ok(ahead)
    }

    /// Asks the driver to kick when more than `count` chains are available. One that it adds
    /// meanwhile comes without a kick, so this returns the number as it is afterwards.
    fn enable_notification(&self, count: u16) -> Result<u16, Fault> {
        // With `EVENT_IDX` the request goes in `avail_event`. Without it, the flags are cleared.
        let (offset, value) = if self.has_event_index {
            (ENTRIES + 8 * self.size(), self.state.next_available.wrapping_add(count))
        } else {
            (0, 0)
        };
        self.used.store(offset, value, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.avail_len()
    }

    /// Returns whether no chain is available. If so, the driver is asked to kick when one is.
    #[inline(always)]
    pub fn is_empty(&mut self) -> Result<bool, Fault> {
        Ok(self.avail_len()? == 0 && self.enable_notification(0)? == 0)
    }

    /// Returns the number of available chains. The driver is asked to kick when it adds another.
    pub fn count_available(&mut self) -> Result<usize, Fault> {
        let before = self.avail_len()?;
        let now = self.enable_notification(before)?;
        self.cut_short |= now != before;
        Ok(now.into())
    }

    /// Puts back the last `count` chains, unused.
    pub fn unpop(&mut self, count: usize) {
        let count = u16::try_from(count).expect("at most one pass's budget");
        self.state.next_available = self.state.next_available.wrapping_sub(count);
        self.budget += count;
    }

    /// Puts a chain in the used ring, with `written` bytes in it.
    pub fn add_used(&mut self, head: u16, written: usize) {
        self.add_used_batch([(head, written)]);
    }

    /// Puts several chains in the used ring so that a polling driver sees all of them or none, as a
    /// frame that spans several needs.
    pub fn add_used_batch(&mut self, chains: impl IntoIterator<Item = (u16, usize)>) {
        for (head, written) in chains {
            let entry = [u32::from(head), u32::try_from(written).unwrap_or(u32::MAX)];
            self.used.set(ENTRIES + 8 * self.slot(self.state.next_used), entry);
            self.state.next_used = self.state.next_used.wrapping_add(1);
        }
        self.used.store(INDEX, self.state.next_used, Ordering::Release);
    }

    /// Starts a new pass, and returns whether the last one was cut short.
    pub(super) fn renew_budget(&mut self) -> bool {
        self.budget = MAX_SIZE;
        std::mem::take(&mut self.cut_short)
    }

    /// Returns whether the driver wants an interrupt for the chains that were used since the last
    /// call.
    pub(super) fn needs_notification(&mut self) -> bool {
        let new = self.state.next_used;
        let old = std::mem::replace(&mut self.signalled_used, new);
        if old == new {
            return false;
        }
        // The used index must be visible before the driver's flags or `used_event` are read.
        fence(Ordering::SeqCst);
        let load = |offset| self.available.load(offset, Ordering::Relaxed);
        if self.has_event_index {
            load(ENTRIES + 2 * self.size()).wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(load(0)) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }
}

struct Descriptor {
    address: u64,
    len: usize,
    flags: u32,
    next: u16,
}

impl Descriptor {
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "three fields share a word")]
    fn read(table: &GuestSlice, index: u16) -> Result<Self, Fault> {
        let offset = DESCRIPTOR_LEN * usize::from(index);
        if offset >= table.len() {
            return Err(Fault::DescriptorOutOfBounds(index));
        }
        let [address, rest] = table.get::<[u64; 2]>(offset);
        let len = rest as u32;
        let flags = (rest >> 32) as u16;
        let next = (rest >> 48) as u16;
        Ok(Self { address, len: to_usize(len.into()), flags: flags.into(), next })
    }
}
