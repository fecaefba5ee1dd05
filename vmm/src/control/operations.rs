//! Changes to a VM that has started. The blueprint checks and records each before a device sees it.

use std::time::Instant;

use serde_json::Value;

use super::{Control, Error, Operation, Phase, Reply};
use crate::config::{self, Invalid, ensure};
use crate::report::{COUNTERS, metrics};
use crate::virtio::balloon::Balloon;
use crate::vm::Devices;

impl Control {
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
                    .blueprint
                    .patch_drive(&patch)
                    .inspect_err(|_| COUNTERS.block.update_fails.increment())?;
                named(&devices.drives, &patch.drive_id).update(|drive| {
                    disk.into_iter().for_each(|disk| drive.replace_disk(disk));
                    drive.update_limits(patch.rate_limiter.as_ref());
                });
            }
            Operation::PatchNic(patch) => {
                self.blueprint.patch_nic(&patch)?;
                named(&devices.nics, &patch.iface_id).update(|nic| nic.update_limits(&patch));
            }
            Operation::ResizeBalloon { amount_mib } => {
                let config = config::Balloon { amount_mib, ..self.balloon_config()? };
                self.blueprint.set_balloon(config.clone())?;
                follow(devices, &config);
            }
            Operation::SetStatisticsInterval { seconds } => {
                let config = self.balloon_config()?;
                ensure!(
                    (seconds == 0) == (config.stats_polling_interval_s == 0),
                    "balloon statistics cannot be turned on or off once the guest has started"
                );
                let config = config::Balloon { stats_polling_interval_s: seconds, ..config };
                self.blueprint.set_balloon(config.clone())?;
                follow(devices, &config);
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

    pub(super) fn set_running(&mut self, run: bool) {
        let (start, latencies) = (Instant::now(), &COUNTERS.latencies_us);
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
        self.blueprint.balloon.clone().ok_or_else(no_balloon)
    }
}

pub(super) fn no_balloon() -> Invalid {
    Invalid("there is no balloon; PUT /balloon before starting".into())
}

fn follow(devices: &Devices, config: &config::Balloon) {
    if let Some(balloon) = &devices.balloon {
        balloon.update(|balloon| balloon.follow(config));
    }
}

fn named<'a, T>(devices: &'a [(String, T)], id: &str) -> &'a T {
    &devices.iter().find(|(name, _)| name == id).expect("the blueprint has it").1
}
