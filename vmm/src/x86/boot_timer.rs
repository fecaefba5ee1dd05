//! Firecracker's boot timer, which logs how long after the start request the guest wrote to it. It
//! exists only with `--boot-timer`.

use std::time::Instant;

use crate::bus::{BusDevice, ShutdownReason};
use crate::process::clock::StartTime;
use crate::report::logger::Throttle;

/// The byte that a guest writes when it has booted.
const BOOT_COMPLETE: u8 = 123;

/// The timer's one register, with the time of the start request.
pub struct BootTimer(pub StartTime);

impl BusDevice for BootTimer {
    fn write(&self, offset: u64, data: &[u8]) -> Option<ShutdownReason> {
        static THROTTLE: Throttle = Throttle::new();
        if offset == 0 && data == [BOOT_COMPLETE] && THROTTLE.allows(Instant::now()) {
            let (wall, cpu) = self.0.elapsed_micros();
            let wall_ms = wall / 1000;
            let cpu_ms = cpu / 1000;
            log::info!(
                "Guest-boot-time = {wall:>6} us {wall_ms} ms, {cpu:>6} CPU us {cpu_ms} CPU ms"
            );
        }
        None
    }
}
