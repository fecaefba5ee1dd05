//! Helpers shared by the unit tests and the fuzz targets.

use std::sync::atomic::{AtomicUsize, Ordering};

#[cfg(test)]
use proptest::test_runner::{Config, RngSeed};

use crate::bus::InterruptLine;

/// Returns a proptest configuration with the same cases on every run, so that a failure is never a
/// matter of luck.
#[cfg(test)]
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Returns `len` bytes in which a lost, repeated or swapped stretch shows.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| index.wrapping_mul(0x9e37_79b9).to_le_bytes()[3]).collect()
}

/// An interrupt line that counts its pulses.
#[derive(Default)]
pub struct CountingLine(AtomicUsize);

impl CountingLine {
    /// Returns the number of pulses since the last call.
    pub fn take(&self) -> usize {
        self.0.swap(0, Ordering::SeqCst)
    }
}

impl InterruptLine for CountingLine {
    fn pulse(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}
