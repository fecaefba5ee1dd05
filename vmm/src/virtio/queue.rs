//! A live split virtqueue (virtio 1.2, section 2.7). All that the guest wrote is read once, and
//! checked on the way in.

use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::*;

use super::{Buffers, Fault};
use crate::memory::{Memory, Window, to_usize};

pub const MAX_SIZE: u16 = 256;

const BAD_RING: Fault = Fault("a ring lies outside guest memory");
const OUTSIDE: Fault = Fault("a buffer lies outside guest memory");
const BROKEN: Fault = Fault("a descriptor chain is broken, looped or too long");

/// Both rings have two bytes of flags, two of index, their entries, and two of event index.
const INDEX: usize = 2;
const ENTRIES: usize = 4;
const DESCRIPTOR_LEN: usize = 16;

/// A queue as its registers describe it, and as a snapshot keeps it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layout {
    pub size: u16,
    pub ready: bool,
    /// The descriptor table, the available ring and the used ring.
    pub addresses: [u64; 3],
    pub next_available: u16,
    pub next_used: u16,
}

/// One request: what the device may read, then what it may write.
pub struct Chain {
    pub head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

pub struct Queue {
    layout: Layout,
    has_event_index: bool,
    memory: Memory,
    descriptors: Window,
    available: Window,
    used: Window,
    /// The used index when the need for an interrupt was last decided.
    announced: u16,
    /// Chains left in this turn. A busy driver cannot keep the event loop to itself.
    budget: u16,
    cut_short: bool,
}

impl Queue {
    pub(super) fn new(
        layout: Layout,
        has_event_index: bool,
        memory: Memory,
    ) -> Result<Self, Fault> {
        let Layout { size, addresses: [descriptors, available, used], .. } = layout;
        if !size.is_power_of_two()
            || size > MAX_SIZE
            || descriptors % 16 + available % 2 + used % 4 != 0
        {
            return Err(Fault("a queue has an invalid size or alignment"));
        }
        let size = usize::from(size);
        let window = |start, len| Window::new(&memory, start, len).ok_or(BAD_RING);
        Ok(Self {
            descriptors: window(descriptors, DESCRIPTOR_LEN * size)?,
            available: window(available, ENTRIES + 2 * size + 2)?,
            used: window(used, ENTRIES + 8 * size + 2)?,
            layout,
            has_event_index,
            memory,
            announced: layout.next_used,
            budget: MAX_SIZE,
            cut_short: false,
        })
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    pub fn size(&self) -> usize {
        self.layout.size.into()
    }

    /// The next request. After `None`, the device will be served again when there is one.
    pub fn pop(&mut self) -> Result<Option<Chain>, Fault> {
        let (mut readable, mut writable) = (Buffers::default(), Buffers::default());
        let head = self.pop_with(|window, is_writable| {
            if is_writable { &mut writable } else { &mut readable }.push(window);
        })?;
        Ok(head.map(|head| Chain { head, readable, writable }))
    }

    /// Like `pop`, but gives `take` each buffer and whether it is writable, and returns the head.
    #[inline(always)]
    pub(super) fn pop_with(
        &mut self,
        take: impl FnMut(Window, bool),
    ) -> Result<Option<u16>, Fault> {
        if self.is_empty()? {
            return Ok(None);
        }
        if self.budget == 0 {
            self.cut_short = true;
            return Ok(None);
        }
        let head = self.available.get(ENTRIES + 2 * self.slot(self.layout.next_available));
        self.layout.next_available = self.layout.next_available.wrapping_add(1);
        self.budget -= 1;
        self.follow(head, take).map(|()| Some(head))
    }

    #[inline(always)]
    fn follow(&self, mut index: u16, mut take: impl FnMut(Window, bool)) -> Result<(), Fault> {
        let (mut indirect, mut total, mut has_writable) = (None, 0, false);
        // One more than the most buffers, for the descriptor that leads to an indirect table.
        for _ in 0..=MAX_SIZE {
            let table = indirect.as_ref().unwrap_or(&self.descriptors);
            let Descriptor { address, len, flags, next } = Descriptor::read(table, index)?;
            let window = Window::new(&self.memory, address, len);
            if flags & VRING_DESC_F_INDIRECT != 0 {
                if indirect.is_some() || !len.is_multiple_of(DESCRIPTOR_LEN) {
                    return Err(BROKEN);
                }
                (indirect, index) = (Some(window.ok_or(BROKEN)?), 0);
                continue;
            }
            let is_writable = flags & VRING_DESC_F_WRITE != 0;
            if has_writable && !is_writable {
                return Err(Fault("a readable buffer follows a writable one"));
            }
            if len > 0 {
                take(window.ok_or(OUTSIDE)?, is_writable);
                has_writable = is_writable;
                total += len;
            }
            if flags & VRING_DESC_F_NEXT == 0 {
                return u32::try_from(total).map(drop).map_err(|_| BROKEN);
            }
            index = next;
        }
        Err(BROKEN)
    }

    fn slot(&self, index: u16) -> usize {
        usize::from(index & (self.layout.size - 1))
    }

    #[inline(always)]
    fn offered(&self) -> Result<u16, Fault> {
        let index = self.available.load(INDEX, Ordering::Acquire);
        Some(index.wrapping_sub(self.layout.next_available))
            .filter(|&count| count <= self.layout.size)
            .ok_or(Fault("the available index is out of step with the queue"))
    }

    /// Asks the driver to kick when it has more than `count` on offer. One that it adds meanwhile
    /// comes without a kick, so this returns the number as it is afterwards.
    fn await_more_than(&self, count: u16) -> Result<u16, Fault> {
        let (offset, value) = if self.has_event_index {
            (ENTRIES + 8 * self.size(), self.layout.next_available.wrapping_add(count))
        } else {
            (0, 0)
        };
        self.used.store(offset, value, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.offered()
    }

    /// Whether the driver has nothing on offer. If so, it is asked to kick when it has.
    #[inline(always)]
    pub fn is_empty(&mut self) -> Result<bool, Fault> {
        Ok(self.offered()? == 0 && self.await_more_than(0)? == 0)
    }

    /// The number of chains on offer. The driver is asked to kick when it adds another.
    pub fn count_offered(&mut self) -> Result<usize, Fault> {
        let before = self.offered()?;
        let now = self.await_more_than(before)?;
        self.cut_short |= now != before;
        Ok(now.into())
    }

    /// Puts back the last `count` chains, unused.
    pub fn unpop(&mut self, count: usize) {
        let count = u16::try_from(count).expect("at most a turn's budget");
        self.layout.next_available = self.layout.next_available.wrapping_sub(count);
        self.budget += count;
    }

    /// Returns a chain to the driver, with `written` bytes in it.
    pub fn complete(&mut self, head: u16, written: usize) {
        self.complete_together([(head, written)]);
    }

    /// Returns chains so that a polling driver sees all of them or none, as a frame that spans
    /// several needs.
    pub fn complete_together(&mut self, chains: impl IntoIterator<Item = (u16, usize)>) {
        for (head, written) in chains {
            let entry = [u32::from(head), u32::try_from(written).unwrap_or(u32::MAX)];
            self.used.set(ENTRIES + 8 * self.slot(self.layout.next_used), entry);
            self.layout.next_used = self.layout.next_used.wrapping_add(1);
        }
        self.used.store(INDEX, self.layout.next_used, Ordering::Release);
    }

    /// Starts a new turn, and says whether the last was cut short.
    pub(super) fn renew_budget(&mut self) -> bool {
        self.budget = MAX_SIZE;
        std::mem::take(&mut self.cut_short)
    }

    /// Whether the driver wants to be told of the chains completed since the last call.
    pub(super) fn wants_interrupt(&mut self) -> bool {
        let new = self.layout.next_used;
        let old = std::mem::replace(&mut self.announced, new);
        if old == new {
            return false;
        }
        // The used index must be visible before the driver's wishes are read.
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
    fn read(table: &Window, index: u16) -> Result<Self, Fault> {
        let offset = DESCRIPTOR_LEN * usize::from(index);
        if offset >= table.len() {
            return Err(BROKEN);
        }
        let [address, rest] = table.get::<[u64; 2]>(offset);
        let (len, flags, next) = (rest as u32, (rest >> 32) as u16, (rest >> 48) as u16);
        Ok(Self { address, len: to_usize(len.into()), flags: flags.into(), next })
    }
}
