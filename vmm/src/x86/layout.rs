//! The guest's fixed map of memory, ports and interrupts.

use std::ops::Range;

use vm_memory::{Bytes, GuestAddress};

use crate::memory::{MIB, Memory, PAGE};

// The kernel may overwrite the following boot data once it has read it.
/// The address of the global descriptor table.
pub const GDT: u64 = 0x500;
/// The address of PVH's `hvm_start_info`.
pub const PVH_START_INFO: u64 = 0x6000;
/// The address of PVH's list of modules, which holds the initrd.
pub const PVH_MODULES: u64 = 0x6100;
/// The address of PVH's memory map.
pub const PVH_MEMORY_MAP: u64 = 0x6200;
/// The address of Linux's `boot_params`.
pub const ZERO_PAGE: u64 = 0x7000;
/// The boot vCPU's first stack pointer.
pub const BOOT_STACK_TOP: u64 = 0x8ff0;
/// The address of the boot page tables.
pub const PAGE_TABLES: u64 = 0x9000;
/// The address of the kernel's command line.
pub const CMDLINE: u64 = 0x2_0000;
/// The most bytes in the command line, with its closing NUL.
pub const CMDLINE_CAPACITY: usize = 2048;

/// The area of the firmware tables, which stay. The kernel finds each by scanning for it there.
pub const FIRMWARE: Range<u64> = 0x9_fc00..MIB;
/// The address of the MultiProcessor table.
pub const MP_TABLE: u64 = FIRMWARE.start;
/// The address of the ACPI root pointer, which the other tables follow.
pub const ACPI_TABLES: u64 = 0xe_0000;
/// The address of the VMGenID. This and the next two are each on a page of their own.
pub const GENERATION_ID: u64 = 0xd_0000;
/// The address of the stamp that ties a memory file to its state file.
pub const SNAPSHOT_STAMP: u64 = 0xd_1000;
/// The address of the mark that tells a whole memory file from a diff.
pub const BASE_MARK: u64 = 0xd_2000;

/// The lowest address at which a kernel loads.
pub const HIGH_MEMORY: u64 = MIB;

/// The addresses below 4 GiB that belong to devices. RAM that does not fit before them goes after.
pub const MMIO_GAP: Range<u64> = 0xc000_0000..1 << 32;
/// The boot timer's register.
pub const BOOT_TIMER: Range<u64> = MMIO_GAP.start..MMIO_GAP.start + PAGE;
/// The address of the first virtio device's registers. Each device has one page.
pub const VIRTIO_REGISTERS: u64 = BOOT_TIMER.end;
/// The address of the I/O APIC.
pub const IOAPIC: u32 = 0xfec0_0000;
/// The address of each CPU's local APIC.
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// The address of three pages that KVM needs on Intel CPUs.
pub const KVM_TSS: usize = 0xfffb_d000;

/// The ports of the interval timer.
pub const PIT_PORTS: Range<u64> = 0x40..0x44;
/// The ports of the keyboard controller.
pub const I8042_PORTS: Range<u64> = 0x60..0x65;
/// The ports of the serial console.
pub const SERIAL_PORTS: Range<u64> = 0x3f8..0x400;
/// The port of the pvpanic device.
pub const PANIC_PORT: u16 = 0x505;
/// The port of ACPI's sleep control register.
pub const SLEEP_PORT: u16 = 0x600;

/// The keyboard's interrupt line.
pub const KEYBOARD_IRQ: u8 = 1;
/// The interrupt line that announces a new VMGenID.
pub const GENERATION_IRQ: u8 = 3;
/// The serial console's interrupt line.
pub const SERIAL_IRQ: u8 = 4;
/// The virtio devices' interrupt lines. Each device has its own, so these limit their number.
pub const VIRTIO_IRQS: Range<u8> = 5..24;
/// The interrupt lines that still arrive without the I/O APIC.
pub const PIC_IRQS: Range<u8> = 0..16;

/// The registers and the interrupt line of one virtio device.
#[derive(Clone, Debug)]
pub struct Slot {
    pub registers: Range<u64>,
    pub irq: u8,
}

/// Returns every slot, in the order in which devices get them.
pub fn virtio_slots() -> impl Iterator<Item = Slot> {
    VIRTIO_IRQS
        .zip((VIRTIO_REGISTERS..).step_by(0x1000))
        .map(|(irq, start)| Slot { registers: start..start + PAGE, irq })
}

/// Returns the guest addresses of `size` bytes of RAM, which are split if they reach [`MMIO_GAP`].
pub fn ram(size: u64) -> Vec<Range<u64>> {
    let low = size.min(MMIO_GAP.start);
    let parts = [0..low, MMIO_GAP.end..MMIO_GAP.end + (size - low)];
    parts.into_iter().filter(|part| !part.is_empty()).collect()
}

/// Writes `bytes` to an address in the first MiB of guest memory.
pub(super) fn put(memory: &Memory, address: u64, bytes: &[u8]) {
    memory.write_slice(bytes, GuestAddress(address)).expect("every guest has the first MiB");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_steps_over_the_hole() {
        assert_eq!(ram(3072 * MIB).as_slice(), std::slice::from_ref(&(0..MMIO_GAP.start)));
        assert_eq!(ram(3073 * MIB), [0..MMIO_GAP.start, MMIO_GAP.end..MMIO_GAP.end + MIB]);
    }
}
