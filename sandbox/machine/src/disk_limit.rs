//! Has the VMM limit the private disk's rate, and reads in its metrics whether it had to. It blocks.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

use anyhow::Result;
use bellglass_core::limits::Limits;
use bellglass_core::run_dir::descriptor_path;
use serde_json::{Value, json};

use crate::vmm_api;

/// The most that is read at once of a file that a subverted VMM could make endless.
const MAX_METRICS: u64 = 64 << 20;

/// The rate limit of one VM's private disk.
pub struct DiskMeter {
    api: OwnedFd,
    metrics: File,
    was_slowed: bool,
}

impl DiskMeter {
    /// Sets the limit on a running VM, so that one snapshot serves every rate.
    pub fn start(api: OwnedFd, metrics: File, limits: &Limits) -> Result<Self> {
        let each_second =
            |size: Option<u64>| size.map(|size| json!({ "size": size, "refill_time": 1000 }));
        let (bandwidth, ops) = (limits.disk_rate.map(|rate| rate.0), limits.disk_iops);
        let limiter = json!({ "bandwidth": each_second(bandwidth), "ops": each_second(ops) });
        vmm_api::limit_drive(&descriptor_path(&api), "disk", &limiter)?;
        Ok(Self { api, metrics, was_slowed: false })
    }

    /// Says whether the VMM has had to delay a request.
    pub fn has_slowed_it(&mut self) -> Result<bool> {
        vmm_api::flush_metrics(&descriptor_path(&self.api))?;
        let mut lines = Vec::new();
        (&self.metrics).take(MAX_METRICS).read_to_end(&mut lines)?;
        let mut reports =
            serde_json::Deserializer::from_slice(&lines).into_iter::<Value>().map_while(Result::ok);
        self.was_slowed |=
            reports.any(|it| it["block"]["rate_limiter_throttled_events"].as_u64() > Some(0));
        Ok(self.was_slowed)
    }
}
