//! Creates the devices that a VM's configuration lists, puts them on the buses and in the event
//! loop, and saves and restores them.

use std::iter::Enumerate;
use std::ops::Range;
use std::sync::Arc;
use std::vec;

use kvm_bindings::kvm_pit_state2;
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::{Error, failed_to, kvm};
use crate::bus::Bus;
use crate::config::{Invalid, ensure};
use crate::event_loop::{EventFd, EventLoop};
use crate::memory::Memory;
use crate::process::clock::StartTime;
use crate::raw::Raw;
use crate::report::metrics;
use crate::resources::VmResources;
use crate::serial::{self, Serial};
use crate::virtio::balloon::Balloon;
use crate::virtio::block::Block;
use crate::virtio::entropy::Entropy;
use crate::virtio::net::Net;
use crate::virtio::vsock::Vsock;
use crate::virtio::{
    Device, Mmio, NOTIFY_OFFSET, QUEUE_ACKNOWLEDGEMENT, RegisterPages, TransportState,
};
use crate::x86::acpi_sleep::SleepControl;
use crate::x86::boot_timer::BootTimer;
use crate::x86::i8042::{self, I8042};
use crate::x86::layout::{self, Slot};
use crate::x86::pit::LazyPit;
use crate::x86::pvpanic::PvPanic;

/// The devices of a VM that have any state. Drives and NICs are listed with their ids.
pub struct DeviceManager {
    pub serial: Arc<Serial>,
    pub keyboard: Arc<I8042>,
    pub drives: Vec<(String, Arc<Mmio<Block>>)>,
    pub nics: Vec<(String, Arc<Mmio<Net>>)>,
    pub balloon: Option<Arc<Mmio<Balloon>>>,
    vsock: Option<Arc<Mmio<Vsock>>>,
    entropy: Option<Arc<Mmio<Entropy>>>,
    pit: Arc<LazyPit>,
}

type States<D> = Vec<TransportState<<D as Device>::State>>;

/// The devices' part of a snapshot.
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

impl DeviceManager {
    /// Creates every device and registers it with `builder`. With `saved`, each gets its saved
    /// state.
    pub(super) fn attach(
        resources: &VmResources,
        boot_timer: Option<StartTime>,
        mut saved: Option<DeviceStates>,
        builder: &mut DeviceManagerBuilder,
    ) -> Result<Self, Error> {
        let (sink, limit) = resources.console.clone();
        let serial_line = kvm::line(builder.vm, layout::SERIAL_IRQ);
        let registers = saved.as_mut().map(|saved| std::mem::take(&mut saved.serial));
        let serial = Serial::new(sink, limit, serial_line, registers.unwrap_or_default());
        let serial = Arc::new(serial.map_err(failed_to("set up the serial port"))?);
        builder.event_loop.add(serial.clone()).map_err(failed_to("watch the serial port"))?;
        let keyboard = Arc::new(I8042::new(kvm::line(builder.vm, layout::KEYBOARD_IRQ)));

        let pit = Arc::new(LazyPit::new(builder.vm.clone()));

        let port = |number: u16| -> Range<u64> { number.into()..u64::from(number) + 1 };
        builder.ports.insert(layout::SERIAL_PORTS, serial.clone());
        builder.ports.insert(layout::I8042_PORTS, keyboard.clone());
        builder.ports.insert(layout::PIT_PORTS, pit.clone());
        builder.ports.insert(port(layout::SLEEP_PORT), Arc::new(SleepControl));
        builder.ports.insert(port(layout::PANIC_PORT), Arc::new(PvPanic));
        if let Some(start) = boot_timer {
            builder.mmio.insert(layout::BOOT_TIMER, Arc::new(BootTimer(start)));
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
        for (config, disk) in &resources.drives {
            let drive = Block::new(config, disk.clone()).map_err(failed_to("set up a drive"))?;
            devices.drives.push((config.drive_id.clone(), builder.add_virtio_device(drive)?));
        }
        for (config, backend) in &resources.nics {
            let mmds = resources.mmds_for(&config.iface_id);
            let nic = Net::new(config, backend.link(config), mmds)
                .map_err(failed_to("set up a network interface"))?;
            devices.nics.push((config.iface_id.clone(), builder.add_virtio_device(nic)?));
        }
        if let Some((config, listener)) = &resources.vsock {
            let vsock = Vsock::new(config.guest_cid, listener.clone());
            devices.vsock = Some(builder.add_virtio_device(vsock)?);
        }
        if let Some(config) = &resources.entropy {
            devices.entropy = Some(builder.add_virtio_device(Entropy::new(config))?);
        }
        if let Some(config) = &resources.balloon {
            let balloon = Balloon::new(config, builder.memory.clone());
            devices.balloon = Some(builder.add_virtio_device(balloon)?);
        }
        if let Some(saved) = saved {
            devices.restore(saved)?;
        }
        Ok(devices)
    }

    /// Returns the state of every device, once each has finished its requests in flight.
    pub(super) fn save(&self) -> Result<DeviceStates, Error> {
        // The struct is taken apart, so that a new device cannot be forgotten here.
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

    /// Adds each drive's and each NIC's own counters to the metrics.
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
        "the snapshot has the state of {} virtio-{} devices, but its configuration has {}",
        states.len(),
        D::NAME,
        devices.len()
    );
    devices.zip(states).try_for_each(|(device, state)| device.restore(state))
}

/// The buses and the event loop, while devices are being added to them.
pub struct DeviceManagerBuilder<'a> {
    vm: &'a Arc<VmFd>,
    memory: &'a Memory,
    event_loop: &'a mut EventLoop,
    free_slots: Enumerate<vec::IntoIter<Slot>>,
    register_pages: &'a RegisterPages,
    /// The eventfd that takes the drivers' acknowledgements, and that nothing reads.
    acknowledgements: EventFd,
    pub ports: Bus,
    pub mmio: Bus,
}

impl<'a> DeviceManagerBuilder<'a> {
    /// Creates empty buses, with `slots` for the virtio devices.
    pub fn new(
        vm: &'a Arc<VmFd>,
        memory: &'a Memory,
        event_loop: &'a mut EventLoop,
        slots: Vec<Slot>,
        register_pages: &'a RegisterPages,
    ) -> Result<Self, Error> {
        Ok(Self {
            vm,
            memory,
            event_loop,
            free_slots: slots.into_iter().enumerate(),
            register_pages,
            acknowledgements: EventFd::new().map_err(failed_to("make an eventfd"))?,
            ports: Bus::default(),
            mmio: Bus::default(),
        })
    }

    /// Gives a virtio device its transport, the next MMIO slot and a place in the event loop.
    fn add_virtio_device<D: Device>(&mut self, device: D) -> Result<Arc<Mmio<D>>, Error> {
        let (index, Slot { registers, irq }) =
            self.free_slots.next().expect("one slot for each device");
        let line = kvm::line(self.vm, irq);
        let transport =
            Mmio::new(device, self.memory.clone(), line, self.register_pages.page(index))
                .map_err(failed_to("set up a virtio device"))?;
        kvm::register_ioeventfd(self.vm, registers.start + NOTIFY_OFFSET, None, transport.kick())?;
        let (offset, value) = QUEUE_ACKNOWLEDGEMENT;
        let address = registers.start + offset;
        kvm::register_ioeventfd(self.vm, address, Some(value), &self.acknowledgements)?;
        let transport = Arc::new(transport);
        self.mmio.insert(registers, transport.clone());
        self.event_loop.add(transport.clone()).map_err(failed_to("watch a virtio device"))?;
        Ok(transport)
    }
}
