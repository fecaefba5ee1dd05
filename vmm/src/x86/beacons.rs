//! One-byte registers through which a guest tells the VMM something.

use crate::bus::{Halt, Registers};
use crate::process::clock::StartTime;

/// What the ACPI tables tell the guest to write for "off".
pub const SLEEP_TYPE_OFF: u8 = 5;

/// ACPI's sleep control register.
pub struct SleepControl;

impl Registers for SleepControl {
    fn write(&self, _: u64, data: &[u8]) -> Option<Halt> {
        const ENABLE: u8 = 1 << 5;
        (data == [ENABLE | SLEEP_TYPE_OFF << 2]).then_some(Halt::PowerOff)
    }
}

/// QEMU's pvpanic device. Without it, a panic looks like a reboot or a hang.
pub struct PanicPort;

impl PanicPort {
    const PANICKED: u8 = 1;
}

impl Registers for PanicPort {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(Self::PANICKED);
    }

    fn write(&self, _: u64, data: &[u8]) -> Option<Halt> {
        (data == [Self::PANICKED]).then_some(Halt::Panic)
    }
}

/// Firecracker's boot timer: logs how long after the start request the guest wrote to it.
pub struct BootTimer(pub StartTime);

impl Registers for BootTimer {
    fn write(&self, offset: u64, data: &[u8]) -> Option<Halt> {
        static THROTTLE: crate::report::logger::Throttle = crate::report::logger::Throttle::new();
        if offset == 0 && data == [123] && THROTTLE.allows(std::time::Instant::now()) {
            let (wall, cpu) = self.0.elapsed_micros();
            let (wall_ms, cpu_ms) = (wall / 1000, cpu / 1000);
            log::info!(
                "Guest-boot-time = {wall:>6} us {wall_ms} ms, {cpu:>6} CPU us {cpu_ms} CPU ms"
            );
        }
        None
    }
}
