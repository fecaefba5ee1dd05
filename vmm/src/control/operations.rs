//! Carries out the operations on a VM that has started.
//!
//! [`crate::resources`] checks and records each change before a device sees it.

use std::time::Instant;

use serde_json::Value;

use super::{Control, Error, Operation, Phase, Reply};
use crate::config::{self, Invalid, ensure};
use crate::report::{COUNTERS, metrics};
use crate::virtio::balloon::Balloon;
use crate::vm::DeviceManager;

impl Control {
    /// Carries out one operation on a running or paused VM.
    pub(super) fn operate(&mut self, operation: Operation) -> Reply {
        let (Phase::Running(vm) | Phase::Paused(vm)) = &self.phase else {
            return Err(Error::NotStarted);
        };
        let devices = &vm.devices;
        match operation {
            Operation::Pause => self.set_running(false),
            Operation::Resume => self.set_running(true),
            Operation::CreateSnapshot(request) => self.create_snapshot(&request)?,
            Operation::CtrlAltDel => devices.keyboard.press_ctrl_alt_del()?,
            Operation::FlushMetrics => {
                ensure!(
                    metrics::flush(),
                    "the metrics were dropped because their reader is behind"
                );
            }
            Operation::PatchDrive(patch) => {
                let disk = self
                    .resources
                    .patch_drive(&patch)
                    .inspect_err(|_| COUNTERS.block.update_fails.increment())?;
                find_by_id(&devices.drives, &patch.drive_id).update(|drive| {
                    if let Some(disk) = disk {
                        drive.replace_disk(disk);
                    }
                    drive.update_limits(patch.rate_limiter.as_ref());
                });
            }
            Operation::PatchNic(patch) => {
                self.resources.patch_nic(&patch)?;
                find_by_id(&devices.nics, &patch.iface_id).update(|nic| nic.update_limits(&patch));
            }
            Operation::ResizeBalloon { amount_mib } => {
                let config = config::Balloon { amount_mib, ..self.balloon_config()? };
                self.resources.set_balloon(config.clone())?;
                apply_config(devices, &config);
            }
            Operation::SetStatisticsInterval { seconds } => {
                let config = self.balloon_config()?;
                ensure!(
                    (seconds == 0) == (config.stats_polling_interval_s == 0),
                    "balloon statistics cannot be turned on or off once the guest has started"
                );
                let config = config::Balloon { stats_polling_interval_s: seconds, ..config };
                self.resources.set_balloon(config.clone())?;
                apply_config(devices, &config);
            }
            Operation::ReadStatistics => {
                ensure!(
                    self.balloon_config()?.stats_polling_interval_s > 0,
                    "balloon statistics are off; set stats_polling_interval_s before starting"
                );
                let report = |balloon: &Balloon| balloon.report().collect::<Value>();
                return Ok(devices.balloon.as_ref().map(|balloon| balloon.peek(report)));
            }
        }
        Ok(None)
    }

    /// Resumes or pauses the VM. Does nothing if it is already in that state.
    pub(super) fn set_running(&mut self, run: bool) {
        let start = Instant::now();
        let latencies = &COUNTERS.latencies_us;
        self.phase = match (std::mem::replace(&mut self.phase, Phase::Configuring), run) {
            (Phase::Running(vm), false) => {
                vm.pause();
                latencies.vmm_pause_vm.set_micros(start.elapsed());
                Phase::Paused(vm)
            }
            (Phase::Paused(mut vm), true) => {
                vm.resume();
                latencies.vmm_resume_vm.set_micros(start.elapsed());
                Phase::Running(vm)
            }
            (unchanged, _) => unchanged,
        };
    }

    fn balloon_config(&self) -> Result<config::Balloon, Invalid> {
        self.resources.balloon.clone().ok_or_else(no_balloon)
    }
}

/// Returns the error for a request about a balloon that was never configured.
pub(super) fn no_balloon() -> Invalid {
    Invalid("there is no balloon; PUT /balloon before starting".into())
}

fn apply_config(devices: &DeviceManager, config: &config::Balloon) {
    if let Some(balloon) = &devices.balloon {
        balloon.update(|balloon| balloon.apply_config(config));
    }
}

fn find_by_id<'a, T>(devices: &'a [(String, T)], id: &str) -> &'a T {
    let (_, device) = devices
        .iter()
        .find(|(name, _)| name == id)
        .expect("the id was checked against the configuration");
    device
}
