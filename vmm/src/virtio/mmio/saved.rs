//! Saves the transport and its device for a snapshot, and restores them.

use std::sync::atomic::Ordering;

use bellglass_virtqueue::QueueState;
use serde::{Deserialize, Serialize};

use super::{Inner, LIVE, Mmio, Registers};
use crate::bus::lock;
use crate::config::{Invalid, ensure};
use crate::virtio::{Device, Queue};

/// The transport's registers and queues in a snapshot, with the device's own state `S`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TransportState<S> {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    selected_queue: u32,
    config_generation: u32,
    pending_interrupts: u32,
    /// The queues as the registers describe them.
    configured_queues: Vec<QueueState>,
    /// The queues that are in use, with their positions.
    live_queues: Vec<QueueState>,
    /// The configuration that the driver was last told of, so that it can be told of any
    /// difference.
    config: Vec<u8>,
    device: S,
}

impl<D: Device> Mmio<D> {
    /// Returns the state for a snapshot. Waits for the requests in flight, so that all the device's
    /// work is in the rings or done.
    pub fn save(&self) -> TransportState<D::State> {
        let inner = &mut *lock(&self.inner);
        self.with_queues(inner, |device, queues| device.finish(queues).map(|()| None));
        let Inner { device, registers, queues } = inner;
        // The struct is taken apart, so that a new field cannot be forgotten here.
        let Registers {
            status,
            device_features_page,
            driver_features_page,
            driver_features,
            selected_queue,
            queues: ref configured,
            config_generation,
        } = *registers;
        TransportState {
            status,
            device_features_page,
            driver_features_page,
            driver_features,
            selected_queue,
            config_generation,
            pending_interrupts: self.pending().load(Ordering::SeqCst),
            configured_queues: configured.clone(),
            live_queues: queues.iter().map(Queue::state).collect(),
            config: device.config(),
            device: device.save(),
        }
    }

    /// Restores a saved state into a device that no driver has touched. Everything is checked as if
    /// a driver had written it.
    pub fn restore(&self, saved: TransportState<D::State>) -> Result<(), Invalid> {
        let inner = &mut *lock(&self.inner);
        let count = inner.device.queue_count();
        ensure!(
            saved.configured_queues.len() == count && saved.live_queues.len() <= count,
            "the snapshot's virtio-{} has the wrong number of queues: {} configured and {} live, \
             where the device has {count}",
            D::NAME,
            saved.configured_queues.len(),
            saved.live_queues.len()
        );
        inner.registers = Registers {
            status: saved.status,
            device_features_page: saved.device_features_page,
            driver_features_page: saved.driver_features_page,
            driver_features: saved.driver_features,
            selected_queue: saved.selected_queue,
            queues: saved.configured_queues,
            config_generation: saved.config_generation,
        };
        self.pending().store(saved.pending_interrupts, Ordering::SeqCst);
        inner.device.restore(saved.device)?;
        if saved.status == LIVE {
            let live = saved.live_queues.into_iter();
            let queues = self.activate(&mut inner.device, saved.driver_features, live);
            inner.queues = queues
                .map_err(|fault| Invalid(format!("the snapshot's virtio-{}: {fault}", D::NAME)))?;
        }
        self.announce_config(inner, &saved.config);
        // A kick that had not been served yet is in no snapshot.
        self.kick.signal();
        Ok(())
    }
}
