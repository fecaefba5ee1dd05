//! Virtio devices. Nothing here knows of KVM: a device sees only queues in memory and its own
//! descriptors, so a test can play the guest.

pub mod balloon;
mod batch;
pub mod block;
mod buffers;
pub mod entropy;
mod mmio;
pub mod net;
mod queue;
#[cfg(any(test, feature = "fuzzing"))]
pub mod testing;
pub mod vsock;

use std::time::Instant;

pub use buffers::Buffers;
pub use mmio::{Mmio, NOTIFY_OFFSET, Saved};
pub use queue::{Chain, Queue};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Invalid;
use crate::poll::Event;
use crate::report::Counter;

/// A driver broke the protocol. Its device stops until it is reset; the VM goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub &'static str);

/// What is particular to one kind of device. The transport does the rest.
pub trait Device: Send + 'static {
    const ID: u32;
    const NAME: &str;
    /// What a snapshot needs beyond the configuration and the queues.
    type State: Serialize + DeserializeOwned;

    fn queue_count(&self) -> usize;
    /// The device-specific feature bits on offer.
    fn features(&self) -> u64;
    fn config(&self) -> Vec<u8>;
    /// Most devices have no writable field.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}
    /// The driver is ready, having accepted `features`.
    fn activate(&mut self, _features: u64) -> Result<(), Fault> {
        Ok(())
    }
    /// Takes note of an event on one of the device's own descriptors, active or not.
    fn notice(&mut self, _event: Event) {}
    /// Does whatever work is possible, and says when to come back even if nothing happens.
    fn serve(&mut self, queues: &mut [Queue], now: Instant) -> Result<Option<Instant>, Fault>;
    /// Forgets the driver. Afterwards the device must not touch any buffer that it was given.
    fn reset(&mut self);
    /// Waits for the requests that it has taken and not yet answered, and answers them.
    fn finish(&mut self, _queues: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }
    /// Leaves the device as it is: the guest that was saved may run on.
    fn save(&self) -> Self::State;
    /// Called on a device that has just been made from the saved configuration.
    fn restore(&mut self, state: Self::State) -> Result<(), Invalid>;
    /// Where the transport counts what it sees.
    fn tally(&self) -> Tally<'_>;
}

pub struct Tally<'a> {
    pub kicks: Option<&'a Counter>,
    pub failed_activations: &'a Counter,
    pub faults: &'a Counter,
}

const fn bit(number: u32) -> u64 {
    1 << number
}

/// The fault of a device whose driver went live without setting up the queues that it needs.
const MISSING_QUEUE: Fault = Fault("a queue was not set up");
