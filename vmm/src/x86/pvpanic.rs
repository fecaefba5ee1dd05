//! QEMU's pvpanic device, through which a guest's kernel reports a panic. Without it, a panic looks
//! like a reboot or a hang.

use crate::bus::{BusDevice, ShutdownReason};

/// The bit of the one event that is supported.
const PANICKED: u8 = 1;

/// The device's one port. A read lists the supported events, and a write reports one.
pub struct PvPanic;

impl BusDevice for PvPanic {
    fn read(&self, _: u64, data: &mut [u8]) {
        data.fill(PANICKED);
    }

    fn write(&self, _: u64, data: &[u8]) -> Option<ShutdownReason> {
        (data == [PANICKED]).then_some(ShutdownReason::Panic)
    }
}
