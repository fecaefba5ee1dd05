//! The virtio devices and their MMIO transport. Their queues are in `bellglass_virtqueue`.
//!
//! Nothing here knows of KVM: a device sees only queues in memory and its own descriptors, so a
//! test can play the guest.

pub mod balloon;
pub mod block;
pub mod entropy;
mod mmio;
pub mod net;
#[cfg(any(test, feature = "fuzzing"))]
pub mod testing;
pub mod vsock;

use std::io;
use std::time::Instant;

use bellglass_virtqueue::QueueError;
pub use bellglass_virtqueue::{Buffers, Chain, Queue};
use event_manager::EventOps;
pub use mmio::{Mmio, NOTIFY_OFFSET, QUEUE_ACKNOWLEDGEMENT, RegisterPages, TransportState};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config::Invalid;
use crate::event_loop::Event;
use crate::report::Counter;

/// A way in which a driver broke the protocol. Its device stops until it is reset, and the VM goes
/// on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The driver went live without setting up the queues that the device needs.
    #[error("a queue was not set up")]
    MissingQueue,
    #[error("the driver's features {0:#x} lack VERSION_1, or include one that is not on offer")]
    InvalidFeatures(u64),
    #[error("the host refuses the offloads among the features {0:#x}")]
    OffloadsRefused(u64),
    #[error(transparent)]
    Queue(#[from] QueueError),
    #[error("a request has no status byte")]
    NoStatusByte,
    #[error("a request lists too many pages: {0}")]
    TooManyPages(usize),
}

/// The behaviour that is particular to one kind of virtio device. The transport, [`Mmio`], does the
/// rest.
pub trait Device: Send + 'static {
    /// The device ID that the specification assigns.
    const ID: u32;
    /// The device's name in messages, after "virtio-".
    const NAME: &str;
    /// The state that a snapshot needs beyond the configuration and the queues.
    type State: Serialize + DeserializeOwned;

    /// Returns the number of queues that the device has.
    fn queue_count(&self) -> usize;
    /// Returns the device-specific feature bits on offer.
    fn features(&self) -> u64;
    /// Returns the device's configuration space.
    fn config(&self) -> Vec<u8>;
    /// Handles a write to the configuration space. Most devices have no writable field.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}
    /// Prepares for a driver that is ready, and has accepted `features`.
    fn activate(&mut self, _features: u64) -> Result<(), Fault> {
        Ok(())
    }
    /// Watches the descriptors that the device has from the start.
    fn watch(&mut self, _ops: &mut EventOps) -> io::Result<()> {
        Ok(())
    }
    /// Records an event on one of the device's own descriptors, whether or not the device is
    /// active.
    fn on_event(&mut self, _event: Event, _ops: &mut EventOps) {}
    /// Does whatever work is possible. Returns the time at which to call it again even if no event
    /// comes.
    fn serve(
        &mut self,
        queues: &mut [Queue],
        now: Instant,
        ops: &mut EventOps,
    ) -> Result<Option<Instant>, Fault>;
    /// Closes the watched sockets that the device has given up. This is called after each of its
    /// turns, and soon after a reset.
    fn close_streams(&mut self, _ops: &mut EventOps) {}
    /// Forgets the driver. Afterwards the device must not touch any buffer that it was given.
    fn reset(&mut self);
    /// Waits for the requests that it has taken and not yet answered, and answers them.
    fn finish(&mut self, _queues: &mut [Queue]) -> Result<(), Fault> {
        Ok(())
    }
    /// Returns the state for a snapshot. The device stays as it is, because the guest that was
    /// saved may run on.
    fn save(&self) -> Self::State;
    /// Applies a saved state to a device that has just been made from the saved configuration.
    fn restore(&mut self, state: Self::State) -> Result<(), Invalid>;
    /// Returns the metrics in which the transport counts what it sees of this device.
    fn transport_counters(&self) -> TransportCounters<'_>;
}

/// The metrics that the transport updates for a device.
pub struct TransportCounters<'a> {
    pub kicks: Option<&'a Counter>,
    pub failed_activations: &'a Counter,
    pub faults: &'a Counter,
}

const fn bit(number: u32) -> u64 {
    1 << number
}
