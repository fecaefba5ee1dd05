//! The guest's fixed map of memory, ports and interrupts.

use std::ops::Range;

use crate::memory::{MIB, PAGE};

// Boot data, which the kernel may overwrite once it has read it.
pub const GDT: u64 = 0x500;
pub const PVH_START_INFO: u64 = 0x6000;
pub const PVH_MODULES: u64 = 0x6100;
pub const PVH_MEMORY_MAP: u64 = 0x6200;
pub const ZERO_PAGE: u64 = 0x7000;
pub const BOOT_STACK_TOP: u64 = 0x8ff0;
pub const PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
/// With its closing NUL.
pub const CMDLINE_CAPACITY: usize = 2048;

/// Firmware tables, which stay. The kernel finds each by scanning for it there.
pub const FIRMWARE: Range<u64> = 0x9_fc00..MIB;
pub const MP_TABLE: u64 = FIRMWARE.start;
pub const ACPI_TABLES: u64 = 0xe_0000;
/// Each on a page of its own.
pub const GENERATION_ID: u64 = 0xd_0000;
pub const SNAPSHOT_STAMP: u64 = 0xd_1000;
pub const BASE_MARK: u64 = 0xd_2000;

/// Kernels load at or above this.
pub const HIGH_MEMORY: u64 = MIB;

/// Addresses below 4 GiB that belong to devices. RAM that does not fit before goes after.
pub const HOLE: Range<u64> = 0xc000_0000..1 << 32;
pub const BOOT_TIMER: Range<u64> = HOLE.start..HOLE.start + PAGE;
pub const IOAPIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel CPUs.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const PIT_PORTS: Range<u64> = 0x40..0x44;
pub const I8042_PORTS: Range<u64> = 0x60..0x65;
pub const SERIAL_PORTS: Range<u64> = 0x3f8..0x400;
pub const PANIC_PORT: u16 = 0x505;
pub const SLEEP_PORT: u16 = 0x600;

pub const KEYBOARD_IRQ: u8 = 1;
pub const GENERATION_IRQ: u8 = 3;
pub const SERIAL_IRQ: u8 = 4;
pub const VIRTIO_IRQS: Range<u8> = 5..24;
/// Without the I/O APIC only these lines arrive.
pub const PIC_IRQS: Range<u8> = 0..16;

/// Where one virtio device sits.
#[derive(Clone, Debug)]
pub struct Slot {
    pub registers: Range<u64>,
    pub irq: u8,
}

pub fn virtio_slots() -> impl Iterator<Item = Slot> {
    VIRTIO_IRQS
        .zip((BOOT_TIMER.end..).step_by(0x1000))
        .map(|(irq, start)| Slot { registers: start..start + PAGE, irq })
}

pub fn ram(size: u64) -> Vec<Range<u64>> {
    let low = size.min(HOLE.start);
    [0..low, HOLE.end..HOLE.end + (size - low)]
        .into_iter()
        .filter(|part| !part.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_steps_over_the_hole() {
        assert_eq!(ram(3072 * MIB).as_slice(), std::slice::from_ref(&(0..HOLE.start)));
        assert_eq!(ram(3073 * MIB), [0..HOLE.start, HOLE.end..HOLE.end + MIB]);
    }
}
