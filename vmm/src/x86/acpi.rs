//! Builds the hardware-reduced ACPI tables that describe the CPUs, the devices and a way to power
//! off.
//!
//! The guest interprets every object while it boots, so there are as few as will do.

use acpi_tables::aml::{self, Device, EISAName, IO, Interrupt, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};

use super::acpi_sleep::SLEEP_TYPE_OFF;
use super::layout::{self, Slot};

const OEM: [u8; 6] = *b"BELLGL";
const PRODUCT: [u8; 8] = *b"MICROVM ";

const HAS_I8042: u16 = 1 << 1;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// Returns the tables as they lie at `ACPI_TABLES`, the root pointer first.
pub fn build(vcpus: u8, slots: &[Slot]) -> Vec<u8> {
    let mut image = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        image.resize(image.len().next_multiple_of(8), 0);
        let address = layout::ACPI_TABLES + image.len() as u64;
        table.to_aml_bytes(&mut image);
        address
    };
    let dsdt = append(&dsdt(slots));
    let mut xsdt = XSDT::new(OEM, PRODUCT, 1);
    xsdt.add_entry(append(&fadt(dsdt).finalize()));
    xsdt.add_entry(append(&madt(vcpus)));
    let root = bytes(&Rsdp::new(OEM, append(&xsdt)));
    image[..root.len()].copy_from_slice(&root);
    image
}

fn fadt(dsdt: u64) -> FADTBuilder {
    let mut fadt = FADTBuilder::new(OEM, PRODUCT, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        // When set, these two flags say that there is no fixed button.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    let port = layout::SLEEP_PORT.into();
    let sleep = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port);
    fadt.sleep_control_reg = sleep;
    fadt.sleep_status_reg = sleep;
    fadt.iapc_boot_arch = (HAS_I8042 | NO_VGA | NO_CMOS_CLOCK).into();
    fadt
}

fn madt(vcpus: u8) -> MADT {
    let mut madt =
        MADT::new(OEM, PRODUCT, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    for id in 0..vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IOAPIC, 0));
    madt
}

fn dsdt(slots: &[Slot]) -> Sdt {
    let ports = |start: u64, count| {
        let start = u16::try_from(start).expect("a port");
        IO::new(start, start, 1, count)
    };
    let mut body = Vec::new();
    let mut device = |name: &str, id: &dyn Aml, resources: Vec<&dyn Aml>| {
        let id = Name::new("_HID".into(), id);
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        Device::new(format!("_SB_.{name}").as_str().into(), vec![&id, &resources])
            .to_aml_bytes(&mut body);
    };

    let serial = ports(layout::SERIAL_PORTS.start, 8);
    device("COM1", &EISAName::new("PNP0501"), vec![&serial, &irq(layout::SERIAL_IRQ)]);
    let [data, command] =
        [layout::I8042_PORTS.start, layout::I8042_PORTS.end - 1].map(|port| ports(port, 1));
    device("KBD_", &EISAName::new("PNP0303"), vec![&data, &command, &irq(layout::KEYBOARD_IRQ)]);
    device("PANC", &"QEMU0001", vec![&ports(layout::PANIC_PORT.into(), 1)]);
    for (index, Slot { registers, irq: line }) in slots.iter().enumerate() {
        let [start, end] =
            [registers.start, registers.end].map(|at| u32::try_from(at).expect("in the hole"));
        let window = aml::Memory32Fixed::new(true, start, end - start);
        device(&format!("V{index:03}"), &"LNRO0005", vec![&window, &irq(*line)]);
    }
    generation_id(&mut body);
    Name::new("_S5_".into(), &aml::Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut body);

    let mut table = Sdt::new(*b"DSDT", 36, 6, OEM, PRODUCT, 1);
    table.append_slice(&body);
    table
}

/// Describes the VMGenID device, and the event device whose interrupt says that the id has changed.
fn generation_id(body: &mut Vec<u8>) {
    const CHANGED: u8 = 0x80;
    let path = || aml::Path::new("\\_SB_.VGEN");
    let id = Name::new("_HID".into(), &"VMGENCTR");
    let compatible = Name::new("_CID".into(), &"VM_Gen_Counter");
    let address =
        Name::new("ADDR".into(), &aml::Package::new(vec![&layout::GENERATION_ID, &aml::ZERO]));
    Device::new(path(), vec![&id, &compatible, &address]).to_aml_bytes(body);

    let id = Name::new("_HID".into(), &"ACPI0013");
    let resources =
        Name::new("_CRS".into(), &ResourceTemplate::new(vec![&irq(layout::GENERATION_IRQ)]));
    let target = path();
    let notify = aml::Notify::new(&target, &CHANGED);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    Device::new("_SB_.GED_".into(), vec![&id, &resources, &on_event]).to_aml_bytes(body);
}

/// Describes an interrupt that is edge-triggered and active high.
fn irq(line: u8) -> Interrupt {
    Interrupt::new(true, true, false, false, line.into())
}

fn bytes(table: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    table.to_aml_bytes(&mut bytes as &mut dyn AmlSink);
    bytes
}
