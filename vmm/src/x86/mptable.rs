//! The MultiProcessor table (Intel's specification 1.4), for kernels that do not use ACPI.

use super::layout::{IOAPIC, LOCAL_APIC, MP_TABLE, VIRTIO_IRQS};

const REVISION: u8 = 4;
const POINTER_LEN: u8 = 16;
const HEADER_LEN: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

/// The floating pointer, with the table right behind it.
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
    let (enabled, boots, apic_version, ioapic_id, isa_bus) = (1, 2, 0x14, 0, 0);
    let (vectored, nmi, from_pic, every_cpu) = (0, 1, 3, 0xff);
    let mut entries = Vec::new();
    for id in 0..vcpus {
        let flags = if id == 0 { enabled | boots } else { enabled };
        entries.push([[PROCESSOR, id, apic_version, flags].as_slice(), &[0; 16]].concat());
    }
    entries.push([[BUS, isa_bus].as_slice(), b"ISA   "].concat());
    entries.push([[IO_APIC, ioapic_id, 0x11, enabled], IOAPIC.to_le_bytes()].concat());
    // KVM wires each line to the pin of the same number.
    for irq in 0..VIRTIO_IRQS.end {
        entries.push(vec![IO_INTERRUPT, vectored, 0, 0, isa_bus, irq, ioapic_id, irq]);
    }
    entries.push(vec![LOCAL_INTERRUPT, from_pic, 0, 0, isa_bus, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, nmi, 0, 0, isa_bus, 0, every_cpu, 1]);
    entries
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte))
}
