//! Builds the MultiProcessor table (Intel's specification 1.4), which describes the CPUs to kernels
//! that do not use ACPI.

use super::layout::{IOAPIC, LOCAL_APIC, MP_TABLE, VIRTIO_IRQS};

const REVISION: u8 = 4;
const POINTER_LEN: u8 = 16;
const HEADER_LEN: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

/// Returns the floating pointer, with the table right behind it.
pub fn build(vcpus: u8) -> Vec<u8> {
    let entries = entries(vcpus);
    let count = u16::try_from(entries.len()).expect("a few dozen");
    let entries = entries.concat();
    let len = u16::try_from(HEADER_LEN + entries.len()).expect("about a kilobyte");
    let mut table = [
        b"PCMP".as_slice(),
        &len.to_le_bytes(),
        &[REVISION, 0],
        b"BELLGLSSMICROVM     ",
        &[0; 6],
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries,
    ]
    .concat();
    table[7] = checksum(&table);

    let address = u32::try_from(MP_TABLE).expect("in the first MiB") + u32::from(POINTER_LEN);
    let mut pointer =
        [b"_MP_".as_slice(), &address.to_le_bytes(), &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

fn entries(vcpus: u8) -> Vec<Vec<u8>> {
    const ENABLED: u8 = 1;
    const BOOT_CPU: u8 = 2;
    const APIC_VERSION: u8 = 0x14;
    const IOAPIC_ID: u8 = 0;
    const ISA_BUS: u8 = 0;
    const ALL_CPUS: u8 = 0xff;
    // These are the specification's interrupt types.
    const INT: u8 = 0;
    const NMI: u8 = 1;
    const EXT_INT: u8 = 3;

    let mut entries = Vec::new();
    for id in 0..vcpus {
        let flags = if id == 0 { ENABLED | BOOT_CPU } else { ENABLED };
        entries.push([[PROCESSOR, id, APIC_VERSION, flags].as_slice(), &[0; 16]].concat());
    }
    entries.push([[BUS, ISA_BUS].as_slice(), b"ISA   "].concat());
    entries.push([[IO_APIC, IOAPIC_ID, 0x11, ENABLED], IOAPIC.to_le_bytes()].concat());
    // KVM wires each line to the pin of the same number.
    for irq in 0..VIRTIO_IRQS.end {
        entries.push(vec![IO_INTERRUPT, INT, 0, 0, ISA_BUS, irq, IOAPIC_ID, irq]);
    }
    entries.push(vec![LOCAL_INTERRUPT, EXT_INT, 0, 0, ISA_BUS, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, ISA_BUS, 0, ALL_CPUS, 1]);
    entries
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}
