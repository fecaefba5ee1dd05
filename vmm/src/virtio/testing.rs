//! A simulated guest driver for tests and fuzz targets, which works over plain memory and the MMIO
//! registers.
//!
//! The driver is as lazy as the specification allows. It kicks only when the device asks for that,
//! looks at a used ring only after an interrupt, and serves the device only after an event or at
//! its deadline. So a lost wake-up hangs a test as it would hang a guest.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellglass_virtqueue::MAX_SIZE;
use serde_json::Value;
use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};

use super::{Device, Mmio};
use crate::bus::BusDevice;
use crate::config::Invalid;
use crate::event_loop::EventLoop;
use crate::memory::{self, MIB, Memory, to_usize};
use crate::testing::CountingLine;

/// The guest's RAM, which is two regions with a hole between them, like a large guest's.
pub const RAM: [Range<u64>; 2] = [0..32 * MIB, 64 * MIB..65 * MIB];
/// The driver takes its buffers from here, and starts again when it reaches the end.
const HEAP: Range<u64> = MIB..30 * MIB;

/// The descriptor flag that says that the chain continues at `next`.
pub const NEXT: u16 = 1;
/// The descriptor flag that says that the device writes the buffer.
pub const WRITE: u16 = 2;
/// The descriptor flag that says that the buffer is a table of descriptors.
pub const INDIRECT: u16 = 4;

/// An entry of a descriptor table.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    pub address: u64,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

impl Descriptor {
    /// Returns the descriptor as it lies in memory.
    pub fn bytes(self) -> Vec<u8> {
        let Self { address, len, flags, next } = self;
        [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()]
            .concat()
    }
}

/// A chain that the device has put in the used ring.
#[derive(Debug)]
pub struct Used {
    pub written: usize,
    /// The contents of all of the chain's writable buffers, written or not.
    pub bytes: Vec<u8>,
}

struct Ring {
    table: u64,
    available: u64,
    used: u64,
    next_available: u16,
    next_used: u16,
    free: Vec<u16>,
    lent: BTreeMap<u16, Vec<(u16, Descriptor)>>,
    returned: VecDeque<Used>,
}

/// A device with its guest memory, its driver and its event loop.
pub struct Driver<D> {
    pub device: Arc<Mmio<D>>,
    pub memory: Memory,
    /// The number of configuration change interrupts so far.
    pub config_changes: usize,
    line: Arc<CountingLine>,
    event_loop: EventLoop,
    rings: Vec<Ring>,
    heap: u64,
    /// The time by which the device's clock is ahead of the real one.
    skew: Duration,
}

impl<D: Device> Driver<D> {
    /// Creates a device that no driver has touched.
    pub fn plug(make: impl FnOnce(Memory) -> D) -> Self {
        let memory = memory::for_tests(&RAM);
        let line = Arc::new(CountingLine::default());
        let (device, event_loop) = Self::connect(make(memory.clone()), &memory, &line);
        Self {
            device,
            memory,
            config_changes: 0,
            line,
            event_loop,
            rings: Vec::new(),
            heap: HEAP.start,
            skew: Duration::ZERO,
        }
    }

    /// Puts `device` behind a transport, in an event loop of its own.
    fn connect(device: D, memory: &Memory, line: &Arc<CountingLine>) -> (Arc<Mmio<D>>, EventLoop) {
        let page = super::RegisterPages::new(1).unwrap().page(0);
        let device = Arc::new(Mmio::new(device, memory.clone(), line.clone(), page).unwrap());
        let mut event_loop = EventLoop::new().unwrap();
        event_loop.add(device.clone()).unwrap();
        (device, event_loop)
    }

    /// Creates a live device, with every feature accepted.
    pub fn attach(make: impl FnOnce(Memory) -> D) -> Self {
        let mut driver = Self::plug(make);
        driver.initialise(0);
        driver
    }

    /// Resets the device and brings it live, with every feature but `declined_features`.
    pub fn initialise(&mut self, declined_features: u64) {
        self.negotiate(self.offered_features() & !declined_features);
        self.set_up_queues();
        self.write(VIRTIO_MMIO_STATUS, 15);
        self.settle();
    }

    /// Moves the guest onto a new device through a snapshot, after `edit` has seen its JSON.
    pub fn try_migrate(
        &mut self,
        make: impl FnOnce(Memory) -> D,
        edit: impl FnOnce(&mut Value),
    ) -> Result<(), Invalid> {
        let mut saved = serde_json::to_value(self.device.save()).unwrap();
        edit(&mut saved);
        let device = make(self.memory.clone());
        (self.device, self.event_loop) = Self::connect(device, &self.memory, &self.line);
        self.device.restore(serde_json::from_value(saved).unwrap())
    }

    /// Moves the guest onto a new device through a snapshot.
    pub fn migrate(&mut self, make: impl FnOnce(Memory) -> D) {
        self.try_migrate(make, |_| {}).unwrap();
    }

    /// Reads the features that the device offers.
    pub fn offered_features(&self) -> u64 {
        let page = |index: u32| {
            self.write(VIRTIO_MMIO_DEVICE_FEATURES_SEL, index);
            u64::from(self.read(VIRTIO_MMIO_DEVICE_FEATURES)) << (32 * index)
        };
        page(0) | page(1)
    }

    /// Resets the device, writes `features`, and sets `FEATURES_OK`.
    pub fn negotiate(&self, features: u64) {
        for status in [0, 1, 3] {
            self.write(VIRTIO_MMIO_STATUS, status);
        }
        for page in 0..2 {
            self.write(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.write(
                VIRTIO_MMIO_DRIVER_FEATURES,
                (features >> (32 * page) & 0xffff_ffff).try_into().unwrap(),
            );
        }
        self.write(VIRTIO_MMIO_STATUS, 11);
    }

    /// Gives each of the device's queues empty rings of the largest size.
    pub fn set_up_queues(&mut self) {
        self.rings.clear();
        for index in 0.. {
            self.write(VIRTIO_MMIO_QUEUE_SEL, index);
            if self.read(VIRTIO_MMIO_QUEUE_NUM_MAX) == 0 {
                break;
            }
            let [table, available, used] = [1, 2, 3].map(|page| (4 * index + page) * 4096);
            self.put(table.into(), &[0; 3 * 4096]);
            self.write(VIRTIO_MMIO_QUEUE_NUM, MAX_SIZE.into());
            self.write(VIRTIO_MMIO_QUEUE_DESC_LOW, table);
            self.write(VIRTIO_MMIO_QUEUE_AVAIL_LOW, available);
            self.write(VIRTIO_MMIO_QUEUE_USED_LOW, used);
            self.write(VIRTIO_MMIO_QUEUE_READY, 1);
            self.rings.push(Ring {
                table: table.into(),
                available: available.into(),
                used: used.into(),
                next_available: 0,
                next_used: 0,
                free: (0..MAX_SIZE).collect(),
                lent: BTreeMap::new(),
                returned: VecDeque::new(),
            });
        }
    }

    /// Reads a transport register.
    pub fn read(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.device.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    /// Writes a transport register.
    pub fn write(&self, register: u32, value: u32) {
        self.device.write(register.into(), &value.to_le_bytes());
    }

    /// Reads 32 bits of the device's configuration space.
    pub fn config(&self, offset: u32) -> u32 {
        self.read(VIRTIO_MMIO_CONFIG + offset)
    }

    /// Returns whether the device has stopped after a fault.
    pub fn needs_reset(&self) -> bool {
        self.read(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    /// Writes to guest memory.
    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.memory.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    /// Reads from guest memory.
    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    fn word(&self, address: u64) -> u16 {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    /// Places `bytes` in guest memory, apart from other buffers and off any alignment.
    pub fn buffer(&mut self, bytes: &[u8], flags: u16) -> Descriptor {
        let len = bytes.len() as u64;
        let address = if self.heap + len > HEAP.end { HEAP.start } else { self.heap };
        self.heap = address + len + 3;
        self.put(address, bytes);
        Descriptor { address, len: len.try_into().unwrap(), flags, next: 0 }
    }

    /// Offers a chain of these buffers to read, then buffers of these sizes to write.
    pub fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[usize]) {
        let mut chain: Vec<_> = readable.iter().map(|bytes| self.buffer(bytes, 0)).collect();
        chain.extend(writable.iter().map(|&len| self.buffer(&vec![0xee; len], WRITE)));
        self.offer_descriptors(queue, chain);
    }

    /// Links the descriptors and offers them, whatever they point at.
    pub fn offer_descriptors(&mut self, queue: usize, chain: Vec<Descriptor>) {
        let free = &mut self.rings[queue].free;
        let indices = free.split_off(free.len() - chain.len());
        for (position, mut descriptor) in chain.iter().copied().enumerate() {
            if let Some(&next) = indices.get(position + 1) {
                descriptor.next = next;
                descriptor.flags |= NEXT;
            }
            self.set_descriptor(queue, indices[position], descriptor);
        }
        self.rings[queue].lent.insert(indices[0], indices.iter().copied().zip(chain).collect());
        self.publish(queue, indices[0], 1);
    }

    /// Writes one entry of a queue's descriptor table.
    pub fn set_descriptor(&self, queue: usize, index: u16, descriptor: Descriptor) {
        self.put(self.rings[queue].table + 16 * u64::from(index), &descriptor.bytes());
    }

    /// Returns the number of chains that have been offered and not yet collected.
    pub fn outstanding(&self, queue: usize) -> usize {
        self.rings[queue].lent.len() + self.rings[queue].returned.len()
    }

    /// Returns the guest address of a queue's available index.
    pub fn available_index_address(&self, queue: usize) -> u64 {
        self.rings[queue].available + 2
    }

    /// Puts `head` in the available ring and moves its index on by `step`.
    pub fn publish(&mut self, queue: usize, head: u16, step: u16) {
        let Ring { available, used, next_available: old, .. } = self.rings[queue];
        let new = old.wrapping_add(step);
        self.rings[queue].next_available = new;
        self.put(available + 4 + 2 * u64::from(old % MAX_SIZE), &head.to_le_bytes());
        self.put(available + 2, &new.to_le_bytes());
        let awaited = self.word(used + 4 + 8 * u64::from(MAX_SIZE));
        if awaited.wrapping_sub(old) < step {
            self.write(VIRTIO_MMIO_QUEUE_NOTIFY, queue.try_into().unwrap());
        }
    }

    /// Runs the event loop once. Returns whether the device had anything to do.
    pub fn run_once(&mut self, timeout: Duration) -> bool {
        let mut until = Instant::now() + timeout;
        if let Some(deadline) = self.event_loop.next_deadline() {
            until = until.min(deadline - self.skew);
        }
        let now = self.event_loop.wait(Some(until)).unwrap();
        let woken = self.event_loop.serve_due(now + self.skew);
        self.handle_interrupt();
        woken
    }

    /// Kicks the device and serves it as if the time were `now`, without looking at the used rings,
    /// which a hostile test may have overwritten. Returns the device's next deadline.
    pub fn serve_only(&mut self, now: Instant) -> Option<Instant> {
        self.device.kick().signal();
        self.event_loop.wait(Some(Instant::now())).unwrap();
        self.event_loop.serve_due(now);
        self.event_loop.next_deadline()
    }

    /// Runs the device until it is idle. One that spins fails the test.
    pub fn settle(&mut self) {
        assert!(
            (0..10_000).any(|_| !self.run_once(Duration::ZERO)),
            "the device never becomes idle"
        );
    }

    /// Moves the device's clock on by `time`, and runs it until it is idle.
    pub fn advance(&mut self, time: Duration) {
        self.settle();
        self.skew += time;
        self.settle();
    }

    /// Reads the used rings, if the device has raised its interrupt.
    fn handle_interrupt(&mut self) {
        if self.line.take() == 0 {
            return;
        }
        let causes = self.read(VIRTIO_MMIO_INTERRUPT_STATUS);
        self.write(VIRTIO_MMIO_INTERRUPT_ACK, causes);
        self.config_changes += usize::from(causes & VIRTIO_MMIO_INT_CONFIG != 0);
        for queue in (0..self.rings.len()).filter(|_| causes & VIRTIO_MMIO_INT_VRING != 0) {
            let Ring { available, used, .. } = self.rings[queue];
            while self.rings[queue].next_used != self.word(used + 2) {
                let slot = used + 4 + 8 * u64::from(self.rings[queue].next_used % MAX_SIZE);
                let [head, written]: [u32; 2] = self.memory.read_obj(GuestAddress(slot)).unwrap();
                let chain =
                    self.rings[queue].lent.remove(&head.try_into().unwrap()).unwrap_or_default();
                let writable = chain.iter().filter(|(_, descriptor)| descriptor.flags & WRITE != 0);
                let parts = writable.map(|(_, at)| self.get(at.address, to_usize(at.len.into())));
                let bytes = Vec::from_iter(parts).concat();
                let ring = &mut self.rings[queue];
                ring.free.extend(chain.iter().map(|(index, _)| index));
                ring.returned.push_back(Used { written: to_usize(written.into()), bytes });
                ring.next_used = ring.next_used.wrapping_add(1);
            }
            self.put(
                available + 4 + 2 * u64::from(MAX_SIZE),
                &self.rings[queue].next_used.to_le_bytes(),
            );
        }
    }

    /// Returns what the device wrote in the next chain that it has finished without any waiting.
    pub fn collect(&mut self, queue: usize) -> Option<Vec<u8>> {
        self.settle();
        self.rings[queue].returned.pop_front().map(|used| used.bytes[..used.written].to_vec())
    }

    /// Waits for the next chain, which another thread may still be working on.
    pub fn await_used(&mut self, queue: usize) -> Used {
        self.handle_interrupt();
        loop {
            if let Some(used) = self.rings[queue].returned.pop_front() {
                return used;
            }
            assert!(!self.needs_reset(), "the device has failed");
            assert!(self.run_once(Duration::from_secs(30)), "the device does not answer");
        }
    }

    /// Offers a chain, waits for it, and returns what the device wrote.
    pub fn request(&mut self, queue: usize, readable: &[&[u8]], writable: &[usize]) -> Vec<u8> {
        self.offer(queue, readable, writable);
        let used = self.await_used(queue);
        used.bytes[..used.written].to_vec()
    }
}

/// A test that every device must pass, whatever its requests mean: arbitrary rings do it no harm.
#[cfg(test)]
pub mod hostile {
    use proptest::prelude::*;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::testing::seeded;

    /// Generates descriptors that are mostly sound, so that the device's own code is reached, and
    /// otherwise close to an edge.
    fn descriptor() -> impl Strategy<Value = Descriptor> {
        let edges = prop::sample::select(vec![0, RAM[0].end, RAM[1].start, RAM[1].end, 1 << 63]);
        let address = prop_oneof![
            12 => HEAP.start..HEAP.start + 512,
            1 => (edges, -64i64..64).prop_map(|(edge, by)| edge.wrapping_add_signed(by)),
        ];
        let len = prop_oneof![12 => 0u32..128, 3 => 0u32..100_000, 1 => any::<u32>()];
        let flags = prop_oneof![12 => 0u16..4, 1 => any::<u16>()];
        let next = prop_oneof![12 => 0u16..8, 1 => any::<u16>()];
        (address, len, flags, next).prop_map(|(address, len, flags, next)| Descriptor {
            address,
            len,
            flags,
            next,
        })
    }

    /// Feeds a device arbitrary rings. It may fail, but must become idle, write nowhere that it
    /// was not asked to, and after a reset pass `works`.
    pub fn check_arbitrary_rings<D: Device>(driver: Driver<D>, works: impl Fn(&mut Driver<D>)) {
        const CANARY: u64 = HEAP.end + MIB;
        let small = prop_oneof![3 => Just(0u8), 2 => 0u8..12, 1 => any::<u8>()];
        let case = (
            prop::collection::vec(descriptor(), 8),
            prop::collection::vec(small, 768),
            prop::collection::vec(
                (0usize..4, 0u16..9, prop_oneof![20 => Just(1), 1 => any::<u16>()]),
                1..6,
            ),
        );
        driver.put(CANARY, b"untouched");
        let driver = std::cell::RefCell::new(driver);
        let outcome = TestRunner::new(seeded(300)).run(&case, |(descriptors, contents, offers)| {
            let guest = &mut *driver.borrow_mut();
            guest.initialise(0);
            guest.put(HEAP.start, &contents);
            for (queue, head, step) in offers {
                let queue = queue % guest.rings.len();
                for (index, descriptor) in (0..).zip(&descriptors) {
                    guest.set_descriptor(queue, index, *descriptor);
                }
                guest.publish(queue, head, step);
                // The rings themselves may have been overwritten, so they are not read back.
                assert!((0..100).any(|_| {
                    guest.serve_only(Instant::now()).is_none_or(|due| due > Instant::now())
                }));
            }
            guest.initialise(0);
            prop_assert_eq!(guest.get(CANARY, 9), b"untouched");
            works(guest);
            Ok(())
        });
        outcome.unwrap();
    }
}
