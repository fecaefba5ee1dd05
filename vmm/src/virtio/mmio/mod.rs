//! The virtio-mmio transport (virtio 1.2, section 4.2): registers, negotiation and queues.

mod page;
mod saved;

use std::io;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bellglass_virtqueue::{MAX_SIZE, QueueState};
use event_manager::EventOps;
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use self::page::RegisterPage;
pub use self::page::RegisterPages;
pub use self::saved::TransportState;
use super::{Device, Fault, Queue, bit};
use crate::bus::{BusDevice, InterruptLine, ShutdownReason, lock};
use crate::event_loop::{Event, EventFd, EventHandler, watch_input};
use crate::memory::{Memory, to_usize};
use crate::report::COUNTERS;
use crate::report::logger::throttled;

/// The register whose writes are best wired straight to [`Mmio::kick`].
pub const NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

/// The register with which a driver acknowledges an interrupt, and the value that it writes after an
/// interrupt for a queue. That write need not reach the device: the status then keeps saying that a
/// queue has used buffers, which at worst makes the driver look at its queues once more.
pub const QUEUE_ACKNOWLEDGEMENT: (u64, u32) =
    (VIRTIO_MMIO_INTERRUPT_ACK as u64, VIRTIO_MMIO_INT_VRING);

const CONFIG_OFFSET: u64 = VIRTIO_MMIO_CONFIG as u64;
const KICK_TOKEN: u32 = u32::MAX;
const COMMON_FEATURES: u64 =
    bit(VIRTIO_F_VERSION_1) | bit(VIRTIO_RING_F_EVENT_IDX) | bit(VIRTIO_RING_F_INDIRECT_DESC);

// These are the values of the status register after each step of initialisation.
const DRIVER_FOUND: u32 = VIRTIO_CONFIG_S_ACKNOWLEDGE | VIRTIO_CONFIG_S_DRIVER;
const NEGOTIATED: u32 = DRIVER_FOUND | VIRTIO_CONFIG_S_FEATURES_OK;
const LIVE: u32 = NEGOTIATED | VIRTIO_CONFIG_S_DRIVER_OK;

/// A virtio device behind its MMIO registers. vCPU threads access the registers, and the main
/// thread serves the queues.
pub struct Mmio<D> {
    /// What the driver reads. It is outside the lock, so that the guest's interrupt handler never
    /// waits for I/O. Each change to `inner` is followed by [`Mmio::publish`].
    page: RegisterPage,
    line: Arc<dyn InterruptLine>,
    /// The notification for all queues. Looking at an idle queue is cheaper than registering an
    /// ioeventfd for it.
    kick: EventFd,
    memory: Memory,
    inner: Mutex<Inner<D>>,
}

struct Inner<D> {
    device: D,
    registers: Registers,
    /// The live queues, built from `registers` when the driver is ready. No register reaches them
    /// afterwards.
    queues: Vec<Queue>,
}

/// The registers that the driver has written since the last reset.
#[derive(Default)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    queues: Vec<QueueState>,
    config_generation: u32,
}

impl Registers {
    fn new(queue_count: usize) -> Self {
        let queue = QueueState { size: MAX_SIZE, ..QueueState::default() };
        Self { queues: vec![queue; queue_count], ..Self::default() }
    }

    fn selected(&mut self) -> Option<&mut QueueState> {
        self.queues.get_mut(to_usize(self.selected_queue.into()))
    }
}

impl<D: Device> Mmio<D> {
    /// Puts `device` behind a transport in its reset state.
    pub fn new(
        device: D,
        memory: Memory,
        line: Arc<dyn InterruptLine>,
        page: RegisterPage,
    ) -> io::Result<Self> {
        page.set_bytes(VIRTIO_MMIO_MAGIC_VALUE, b"virt");
        page.set_bytes(VIRTIO_MMIO_VERSION, &[2]);
        page.set_bytes(VIRTIO_MMIO_DEVICE_ID, &D::ID.to_le_bytes());
        // A length and a base of all ones say that there is no shared memory region.
        page.set_bytes(VIRTIO_MMIO_SHM_LEN_LOW, &[0xff; 16]);
        let registers = Registers::new(device.queue_count());
        let inner = Mutex::new(Inner { device, registers, queues: Vec::new() });
        let transport = Self { page, line, kick: EventFd::new()?, memory, inner };
        transport.publish(&lock(&transport.inner));
        Ok(transport)
    }

    /// Returns the eventfd that the driver's queue notifications (kicks) signal.
    pub fn kick(&self) -> &EventFd {
        &self.kick
    }

    /// Lets the host read the device, under its lock.
    pub fn peek<T>(&self, look: impl FnOnce(&D) -> T) -> T {
        look(&lock(&self.inner).device)
    }

    /// Lets the host change the device. The driver is told if its configuration is now different.
    pub fn update<T>(&self, change: impl FnOnce(&mut D) -> T) -> T {
        let mut inner = lock(&self.inner);
        let before = inner.device.config();
        let result = change(&mut inner.device);
        self.announce_config(&mut inner, &before);
        self.kick.signal();
        result
    }

    /// Tells the driver if the device's configuration differs from `before`.
    fn announce_config(&self, inner: &mut Inner<D>, before: &[u8]) {
        let has_changed = inner.device.config() != before;
        let generation = &mut inner.registers.config_generation;
        *generation = generation.wrapping_add(has_changed.into());
        self.publish(inner);
        if has_changed && inner.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            self.interrupt(VIRTIO_MMIO_INT_CONFIG);
        }
    }

    /// Returns the interrupt status register.
    fn pending(&self) -> &AtomicU32 {
        self.page.register(VIRTIO_MMIO_INTERRUPT_STATUS)
    }

    fn interrupt(&self, cause: u32) {
        self.pending().fetch_or(cause, Ordering::SeqCst);
        COUNTERS.interrupts.triggers.increment();
        self.line.pulse();
    }

    /// Stops the device until its driver resets it.
    fn fail(&self, registers: &mut Registers, fault: Fault) {
        throttled!("virtio-{} stops until its driver resets it: {fault}", D::NAME);
        registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        self.page.register(VIRTIO_MMIO_STATUS).store(registers.status, Ordering::Release);
        self.interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    /// Brings the registers that the driver reads up to date.
    fn publish(&self, Inner { device, registers, .. }: &Inner<D>) {
        self.page.set_bytes(VIRTIO_MMIO_CONFIG, &device.config());
        let features = half(device.features() | COMMON_FEATURES, registers.device_features_page);
        let selected = registers.queues.get(to_usize(registers.selected_queue.into()));
        for (register, value) in [
            (VIRTIO_MMIO_DEVICE_FEATURES, features),
            (VIRTIO_MMIO_QUEUE_NUM_MAX, selected.map_or(0, |_| MAX_SIZE.into())),
            (VIRTIO_MMIO_QUEUE_READY, selected.is_some_and(|queue| queue.ready).into()),
            (VIRTIO_MMIO_STATUS, registers.status),
            (VIRTIO_MMIO_CONFIG_GENERATION, registers.config_generation),
        ] {
            self.page.register(register).store(value, Ordering::Release);
        }
    }

    fn write_register(&self, register: u32, value: u32) {
        match register {
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.pending().fetch_and(!value, Ordering::SeqCst),
            VIRTIO_MMIO_QUEUE_NOTIFY => self.kick.signal(),
            _ => {
                let inner = &mut *lock(&self.inner);
                if register == VIRTIO_MMIO_STATUS {
                    self.set_status(inner, value);
                } else {
                    write_setup_register(&mut inner.registers, register, value);
                }
                self.publish(inner);
            }
        }
    }

    /// Follows the one legal path through initialisation (section 3.1.1) and ignores other steps.
    fn set_status(&self, inner: &mut Inner<D>, status: u32) {
        let Inner { device, registers, queues } = inner;
        match (registers.status, status) {
            (_, 0) => {
                device.reset();
                if !queues.is_empty() {
                    // Only the main thread can close the sockets that the device has given up.
                    self.kick.signal();
                }
                queues.clear();
                *registers = Registers::new(device.queue_count());
                self.pending().store(0, Ordering::SeqCst);
            }
            _ if status & VIRTIO_CONFIG_S_FAILED != 0 => registers.status |= VIRTIO_CONFIG_S_FAILED,
            (0, VIRTIO_CONFIG_S_ACKNOWLEDGE) | (0 | VIRTIO_CONFIG_S_ACKNOWLEDGE, DRIVER_FOUND) => {
                registers.status = status;
            }
            (DRIVER_FOUND, NEGOTIATED) => {
                if accepts(device, registers.driver_features) {
                    registers.status = status;
                }
            }
            (NEGOTIATED, LIVE) => {
                registers.status = status;
                let ready =
                    registers.queues.iter().copied().take_while(|queue_state| queue_state.ready);
                match self.activate(device, registers.driver_features, ready) {
                    Ok(live) => *queues = live,
                    Err(fault) => {
                        device.transport_counters().failed_activations.increment();
                        self.fail(registers, fault);
                    }
                }
                self.kick.signal();
            }
            (old, new) if old == new => {}
            (old, new) => throttled!("virtio-{} ignores status {new:#x} after {old:#x}", D::NAME),
        }
    }

    /// Checks the driver's features and queues, activates the device, and returns the live queues.
    fn activate(
        &self,
        device: &mut D,
        features: u64,
        queues: impl Iterator<Item = QueueState>,
    ) -> Result<Vec<Queue>, Fault> {
        if !accepts(device, features) {
            return Err(Fault::InvalidFeatures(features));
        }
        let has_event_index = features & bit(VIRTIO_RING_F_EVENT_IDX) != 0;
        let open = |queue_state| Queue::new(queue_state, has_event_index, self.memory.clone());
        let queues = queues.map(open).collect::<Result<_, _>>()?;
        device.activate(features)?;
        Ok(queues)
    }

    /// Lends a live device its queues, and then tells the driver of the outcome.
    fn with_queues(
        &self,
        inner: &mut Inner<D>,
        step: impl FnOnce(&mut D, &mut [Queue]) -> Result<Option<Instant>, Fault>,
    ) -> Option<Instant> {
        let Inner { device, registers, queues } = inner;
        if registers.status != LIVE {
            return None;
        }
        let result = step(device, queues);
        let mut completed = false;
        let mut cut_short = false;
        for queue in queues {
            completed |= queue.needs_notification();
            cut_short |= queue.renew_budget();
        }
        if completed {
            self.interrupt(VIRTIO_MMIO_INT_VRING);
        }
        match result {
            Ok(_) if cut_short => Some(Instant::now()),
            Ok(deadline) => deadline,
            Err(fault) => {
                device.transport_counters().faults.increment();
                self.fail(registers, fault);
                None
            }
        }
    }
}

/// Returns whether all of `features` are on offer, and include `VIRTIO_F_VERSION_1`.
fn accepts(device: &impl Device, features: u64) -> bool {
    features & !(device.features() | COMMON_FEATURES) == 0
        && features & bit(VIRTIO_F_VERSION_1) != 0
}

/// Handles a write to a feature or queue register. Features can change only before negotiation
/// ends, and queues only between then and going live.
fn write_setup_register(registers: &mut Registers, register: u32, value: u32) {
    let status = registers.status;
    match register {
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
        VIRTIO_MMIO_QUEUE_SEL => registers.selected_queue = value,
        VIRTIO_MMIO_DRIVER_FEATURES if status == DRIVER_FOUND => {
            set_half(&mut registers.driver_features, registers.driver_features_page, value);
        }
        _ => {
            let Some(queue) = registers.selected() else { return };
            let [descriptors, available, used] = &mut queue.addresses;
            match register {
                // A driver retires a queue at any time, and checks that this reads back.
                VIRTIO_MMIO_QUEUE_READY if value == 0 => queue.ready = false,
                _ if status != NEGOTIATED => {}
                VIRTIO_MMIO_QUEUE_READY => queue.ready = true,
                VIRTIO_MMIO_QUEUE_NUM => queue.size = u16::try_from(value).unwrap_or(0),
                VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(descriptors, 0, value),
                VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(descriptors, 1, value),
                VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(available, 0, value),
                VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(available, 1, value),
                VIRTIO_MMIO_QUEUE_USED_LOW => set_half(used, 0, value),
                VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(used, 1, value),
                _ => {}
            }
        }
    }
}

/// Returns the low (0) or the high (1) 32 bits of `whole`, or zero for any other index.
#[expect(clippy::cast_possible_truncation, reason = "that is the purpose")]
fn half(whole: u64, index: u32) -> u32 {
    if index < 2 { (whole >> (32 * index)) as u32 } else { 0 }
}

fn set_half(whole: &mut u64, index: u32, value: u32) {
    if index < 2 {
        let shift = 32 * index;
        *whole = *whole & !(0xffff_ffff << shift) | u64::from(value) << shift;
    }
}

impl<D: Device> BusDevice for Mmio<D> {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.page.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<ShutdownReason> {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            let inner = &mut *lock(&self.inner);
            inner.device.write_config(offset, data);
            self.publish(inner);
        } else if let Ok(data) = data.try_into() {
            self.write_register(half(offset, 0), u32::from_le_bytes(data));
        }
        None
    }
}

impl<D: Device> EventHandler for Mmio<D> {
    fn init(&self, ops: &mut EventOps) -> io::Result<()> {
        watch_input(ops, &self.kick, KICK_TOKEN)?;
        lock(&self.inner).device.watch(ops)
    }

    fn on_event(&self, event: Event, ops: &mut EventOps) {
        let device = &mut lock(&self.inner).device;
        if event.token != KICK_TOKEN {
            device.on_event(event, ops);
        } else if let Some(kicks) = device.transport_counters().kicks {
            kicks.increment();
        }
    }

    fn serve(&self, now: Instant, ops: &mut EventOps) -> Option<Instant> {
        let inner = &mut *lock(&self.inner);
        let deadline = self.with_queues(inner, |device, queues| device.serve(queues, now, ops));
        inner.device.close_streams(ops);
        deadline
    }
}

#[cfg(test)]
mod tests;
