//! The limits that slow a running VMM down. A sandbox without them pays nothing.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use bellglass_core::limits::{Limit, Limits};
use tokio::task::spawn_blocking;

use crate::cpu_limit::Throttle;
use crate::disk_limit::DiskMeter;
use crate::process::VmmProcess;

/// The limits on one VMM's CPU time and on its disk's rate.
pub struct Meters {
    cpu: Option<Throttle>,
    disk: Option<Arc<Mutex<DiskMeter>>>,
}

impl Meters {
    /// Puts the limits in force. `metrics` is the file that the VMM reports to, if its disk's rate
    /// is to be limited.
    pub async fn start(
        limits: Limits,
        vmm: &VmmProcess,
        api: &OwnedFd,
        metrics: Option<File>,
    ) -> Result<Self> {
        let mut disk = None;
        if let Some(metrics) = metrics {
            let api = api.try_clone()?;
            let meter = spawn_blocking(move || DiskMeter::start(api, metrics, &limits)).await??;
            disk = Some(Arc::new(Mutex::new(meter)));
        }
        let throttle = |share| Throttle::start(vmm.pid().context("the VMM has ended")?, share);
        Ok(Self { cpu: limits.cpu_share.map(throttle).transpose()?, disk })
    }

    /// Lists the limits that have slowed the VMM down so far.
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        let mut reached = Vec::new();
        if self.cpu.as_ref().is_some_and(Throttle::has_slowed_it) {
            reached.push(Limit::CpuShare);
        }
        if let Some(meter) = self.disk.clone() {
            let ask = move || meter.lock().unwrap_or_else(PoisonError::into_inner).has_slowed_it();
            reached.extend(spawn_blocking(ask).await??.then_some(Limit::DiskRate));
        }
        Ok(reached)
    }
}
