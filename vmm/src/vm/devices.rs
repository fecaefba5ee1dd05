//! Makes the devices that a blueprint lists, and plugs them in.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::kvm_pit_state2;
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::{Error, failed_to, kvm};
use crate::blueprint::Blueprint;
use crate::bus::Bus;
use crate::config::{Invalid, ensure};
use crate::memory::Memory;
use crate::poll::{Poller, Served};
use crate::process::clock::StartTime;
use crate::raw::Raw;
use crate::report::metrics;
use crate::serial::{self, Serial};
use crate::virtio::balloon::Balloon;
use crate::virtio::block::Block;
use crate::virtio::entropy::Entropy;
use crate::virtio::net::Net;
use crate::virtio::vsock::Vsock;
use crate::virtio::{Device, Mmio, NOTIFY_OFFSET, Saved};
use crate::x86::beacons::{BootTimer, PanicPort, SleepControl};
use crate::x86::i8042::{self, I8042};
use crate::x86::layout::{self, Slot};
use crate::x86::pit::LazyPit;

/// The devices that have any state. Drives and NICs go by their ids.
pub struct Devices {
    pub serial: Arc<Serial>,
    pub keyboard: Arc<I8042>,
    pub drives: Vec<(String, Arc<Mmio<Block>>)>,
    pub nics: Vec<(String, Arc<Mmio<Net>>)>,
    pub balloon: Option<Arc<Mmio<Balloon>>>,
    vsock: Option<Arc<Mmio<Vsock>>>,
    entropy: Option<Arc<Mmio<Entropy>>>,
    pit: Arc<LazyPit>,
}

type States<D> = Vec<Saved<<D as Device>::State>>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeviceStates {
    serial: serial::State,
    keyboard: i8042::State,
    pit: Option<Raw<kvm_pit_state2>>,
    drives: States<Block>,
    nics: States<Net>,
    balloon: States<Balloon>,
    vsock: States<Vsock>,
    entropy: States<Entropy>,
}

impl Devices {
    pub(super) fn attach(
        blueprint: &Blueprint,
        boot_timer: Option<StartTime>,
        mut saved: Option<DeviceStates>,
        wiring: &mut Wiring,
    ) -> Result<Self, Error> {
        let (sink, limit) = blueprint.console.clone();
        let serial_line = kvm::line(wiring.vm, layout::SERIAL_IRQ);
        let registers = saved.as_mut().map(|saved| std::mem::take(&mut saved.serial));
        let serial = Serial::new(
            sink,
            limit,
            serial_line,
            &wiring.next_poller(),
            registers.unwrap_or_default(),
        );
        let serial = Arc::new(serial.map_err(failed_to("set up the serial port"))?);
        wiring.served.push(serial.clone());
        let keyboard = Arc::new(I8042::new(kvm::line(wiring.vm, layout::KEYBOARD_IRQ)));

        let pit = Arc::new(LazyPit::new(wiring.vm.clone()));

        let port = |number: u16| -> Range<u64> { number.into()..u64::from(number) + 1 };
        wiring.ports.insert(layout::SERIAL_PORTS, serial.clone());
        wiring.ports.insert(layout::I8042_PORTS, keyboard.clone());
        wiring.ports.insert(layout::PIT_PORTS, pit.clone());
        wiring.ports.insert(port(layout::SLEEP_PORT), Arc::new(SleepControl));
        wiring.ports.insert(port(layout::PANIC_PORT), Arc::new(PanicPort));
        if let Some(start) = boot_timer {
            wiring.mmio.insert(layout::BOOT_TIMER, Arc::new(BootTimer(start)));
        }

        // The guest names its disks and NICs in this order.
        let mut devices = Self {
            serial,
            keyboard,
            drives: Vec::new(),
            nics: Vec::new(),
            balloon: None,
            vsock: None,
            entropy: None,
            pit,
        };
        for (config, disk) in &blueprint.drives {
            let drive = wiring.plug(|poller| Block::new(config, disk.clone(), poller))?;
            devices.drives.push((config.drive_id.clone(), drive));
        }
        for (config, port) in &blueprint.nics {
            let mmds = blueprint.mmds_for(&config.iface_id);
            let nic = wiring.plug(|poller| Net::new(config, port.link(config, poller)?, mmds))?;
            devices.nics.push((config.iface_id.clone(), nic));
        }
        if let Some((config, listener)) = &blueprint.vsock {
            devices.vsock =
                Some(wiring.plug(|poller| Vsock::new(config.guest_cid, listener.clone(), poller))?);
        }
        if let Some(config) = &blueprint.entropy {
            devices.entropy = Some(wiring.plug(|_| Ok(Entropy::new(config)))?);
        }
        if let Some(config) = &blueprint.balloon {
            let memory = wiring.memory.clone();
            devices.balloon = Some(wiring.plug(|_| Ok(Balloon::new(config, memory)))?);
        }
        saved.map_or(Ok(()), |saved| devices.restore(saved))?;
        Ok(devices)
    }

    pub(super) fn save(&self) -> Result<DeviceStates, Error> {
        // Taken apart, so that a new device cannot be forgotten here.
        let Self { serial, keyboard, drives, nics, balloon, vsock, entropy, pit } = self;
        Ok(DeviceStates {
            serial: serial.save(),
            keyboard: keyboard.save(),
            pit: pit.save().map_err(failed_to("read the PIT"))?,
            drives: drives.iter().map(|(_, drive)| drive.save()).collect(),
            nics: nics.iter().map(|(_, nic)| nic.save()).collect(),
            balloon: balloon.iter().map(|balloon| balloon.save()).collect(),
            vsock: vsock.iter().map(|vsock| vsock.save()).collect(),
            entropy: entropy.iter().map(|entropy| entropy.save()).collect(),
        })
    }

    fn restore(&self, saved: DeviceStates) -> Result<(), Error> {
        let DeviceStates { serial: _, keyboard, pit, drives, nics, balloon, vsock, entropy } =
            saved;
        self.keyboard.restore(keyboard);
        self.pit.restore(pit).map_err(failed_to("restore the PIT"))?;
        restore_each(self.drives.iter().map(|(_, drive)| drive), drives)?;
        restore_each(self.nics.iter().map(|(_, nic)| nic), nics)?;
        restore_each(self.balloon.iter(), balloon)?;
        restore_each(self.vsock.iter(), vsock)?;
        Ok(restore_each(self.entropy.iter(), entropy)?)
    }

    pub(super) fn publish_counters(&self) {
        metrics::set_devices(
            self.drives.iter().map(|(id, drive)| (id.as_str(), drive.peek(Block::counters))),
            self.nics.iter().map(|(id, nic)| (id.as_str(), nic.peek(Net::counters))),
        );
    }
}

fn restore_each<'a, D: Device>(
    devices: impl ExactSizeIterator<Item = &'a Arc<Mmio<D>>>,
    states: States<D>,
) -> Result<(), Invalid> {
    ensure!(
        devices.len() == states.len(),
        "the snapshot's virtio-{} devices do not match its configuration",
        D::NAME
    );
    devices.zip(states).try_for_each(|(device, state)| device.restore(state))
}

/// The buses and the event loop's list, while they are being filled.
pub struct Wiring<'a> {
    vm: &'a Arc<VmFd>,
    memory: &'a Memory,
    poller: &'a Poller,
    free_slots: std::vec::IntoIter<Slot>,
    pub ports: Bus,
    pub mmio: Bus,
    pub served: Vec<Arc<dyn Served>>,
}

impl<'a> Wiring<'a> {
    pub fn new(
        vm: &'a Arc<VmFd>,
        memory: &'a Memory,
        poller: &'a Poller,
        slots: Vec<Slot>,
    ) -> Self {
        let (ports, mmio) = (Bus::default(), Bus::default());
        Self { vm, memory, poller, free_slots: slots.into_iter(), ports, mmio, served: Vec::new() }
    }

    /// The poller of whichever device is next added to `served`.
    fn next_poller(&self) -> Poller {
        self.poller.for_owner(u32::try_from(self.served.len()).expect("a few devices"))
    }

    fn plug<D: Device>(
        &mut self,
        make: impl FnOnce(&Poller) -> io::Result<D>,
    ) -> Result<Arc<Mmio<D>>, Error> {
        let Slot { registers, irq } = self.free_slots.next().expect("one slot for each device");
        let poller = self.next_poller();
        let transport = make(&poller)
            .and_then(|device| {
                Mmio::new(device, self.memory.clone(), kvm::line(self.vm, irq), &poller)
            })
            .map_err(failed_to("set up a virtio device"))?;
        kvm::wire_doorbell(self.vm, registers.start + NOTIFY_OFFSET, transport.kick())?;
        let transport = Arc::new(transport);
        self.mmio.insert(registers, transport.clone());
        self.served.push(transport.clone());
        Ok(transport)
    }
}
