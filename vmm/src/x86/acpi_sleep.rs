//! ACPI's sleep control register, through which a guest powers itself off. `acpi` tells the guest
//! where the register is.

use crate::bus::{BusDevice, ShutdownReason};

/// The sleep type that the ACPI tables tell the guest to write for "off" (state S5).
pub const SLEEP_TYPE_OFF: u8 = 5;

/// The sleep control register, which ignores every sleep type but "off".
pub struct SleepControl;

impl BusDevice for SleepControl {
    fn write(&self, _: u64, data: &[u8]) -> Option<ShutdownReason> {
        const ENABLE: u8 = 1 << 5;
        (data == [ENABLE | SLEEP_TYPE_OFF << 2]).then_some(ShutdownReason::PowerOff)
    }
}
