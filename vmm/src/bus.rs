//! How a guest's loads and stores reach devices, and how devices answer with interrupts.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

/// A guest's way of ending its own life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    Reboot,
    PowerOff,
    Panic,
}

/// Registers in an address space. Called from every vCPU thread, with any offset and width.
pub trait Registers: Send + Sync {
    /// `data` arrives zeroed.
    fn read(&self, _offset: u64, _data: &mut [u8]) {}
    fn write(&self, offset: u64, data: &[u8]) -> Option<Halt>;
}

/// An edge-triggered interrupt line.
pub trait Line: Send + Sync {
    fn pulse(&self);
}

/// One address space. Fixed once the guest runs, so looking up a device takes no lock.
#[derive(Default)]
pub struct Bus(Vec<(Range<u64>, Arc<dyn Registers>)>);

impl Bus {
    pub fn insert(&mut self, range: Range<u64>, device: Arc<dyn Registers>) {
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        assert!(!self.0.iter().any(|(other, _)| overlaps(other)), "{range:x?} is taken");
        self.0.push((range, device));
    }

    /// Unclaimed addresses read as zero. All ones would look like a busy clock chip, which Linux
    /// waits a second for.
    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some((offset, device)) = self.find(address) {
            device.read(offset, data);
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Option<Halt> {
        let (offset, device) = self.find(address)?;
        device.write(offset, data)
    }

    fn find(&self, address: u64) -> Option<(u64, &dyn Registers)> {
        let (range, device) = self.0.iter().find(|(range, _)| range.contains(&address))?;
        Some((address - range.start, device.as_ref()))
    }
}

/// A panic ends the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("another thread panicked")
}
