//! A running guest: its vCPUs, its devices, and the loop that serves them.

mod boot;
mod devices;
mod kvm;
mod snapshot;
mod vcpu;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub use self::devices::Devices;
use self::devices::{DeviceStates, Wiring};
pub use self::snapshot::State;
pub use self::vcpu::Ending;
use self::vcpu::{Board, Vcpu};
use crate::blueprint::Blueprint;
use crate::config::Invalid;
use crate::memory::{self, Backing, Memory};
use crate::poll::{self, Bell, Poller, Served};
use crate::process::clock::StartTime;
use crate::process::{terminal, threads};
use crate::x86::features::Features;
use crate::x86::identity::Id;
use crate::x86::layout::{self, Slot};
use crate::x86::{self, cpu};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no kernel to boot; set boot-source first")]
    NoKernel,
    #[error("cannot open /dev/kvm: {error}; {fix}")]
    OpenKvm { error: kvm_ioctls::Error, fix: &'static str },
    #[error("there is room for {0} virtio devices; remove some drives or interfaces")]
    TooManyDevices(usize),
    #[error("cannot {0}: {1}")]
    Host(&'static str, io::Error),
    #[error("the guest has ended")]
    Ended,
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Memory(#[from] memory::Error),
    #[error(transparent)]
    Boot(#[from] x86::BootError),
    #[error(transparent)]
    Cpu(#[from] cpu::Error),
}

fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |error| Error::Host(action, error.into())
}

pub struct Vm {
    fd: Arc<VmFd>,
    memory: Memory,
    backing: Backing,
    features: Features,
    /// The stamp of the last snapshot, until the guest runs again.
    stamp: Option<Id>,
    vcpus: Vec<Vcpu>,
    pub devices: Devices,
    poller: Poller,
    /// Indexed by the owner of an event, with the time at which each is next due.
    served: Vec<(Arc<dyn Served>, Option<Instant>)>,
}

/// How a VM reaches whoever controls it.
pub struct Supervisor<'a> {
    /// Ends [`Vm::turn`] when rung.
    pub bell: &'a Bell,
    pub on_end: Box<dyn Fn(Ending) + Send + Sync>,
}

/// A VM in KVM with blank vCPUs and no devices: where booting and restoring part ways.
struct Machine {
    fd: Arc<VmFd>,
    vcpus: Vec<VcpuFd>,
    memory: Memory,
    backing: Backing,
    features: Features,
    saved_msrs: Vec<u32>,
}

impl Machine {
    fn create(
        kvm: &Kvm,
        blueprint: &Blueprint,
        memory: Memory,
        backing: Backing,
        features: Features,
    ) -> Result<Self, Error> {
        let fd = kvm::create(kvm, &memory, blueprint.machine.track_dirty_pages)?;
        let vcpus = (0..blueprint.machine.vcpu_count).map(|id| fd.create_vcpu(id.into()));
        let vcpus = vcpus.collect::<Result<_, _>>().map_err(failed_to("create a vCPU"))?;
        Ok(Self { fd, vcpus, memory, backing, features, saved_msrs: x86::state::msr_list(kvm)? })
    }
}

fn slots_for(blueprint: &Blueprint) -> Result<Vec<Slot>, Error> {
    let slots: Vec<_> = layout::virtio_slots().take(blueprint.device_count()).collect();
    if slots.len() < blueprint.device_count() {
        Err(Error::TooManyDevices(slots.len()))
    } else {
        Ok(slots)
    }
}

impl Vm {
    /// Adds the devices and the threads, and puts every thread behind its filter.
    fn assemble(
        machine: Machine,
        blueprint: &Blueprint,
        supervisor: Supervisor,
        boot_timer: Option<StartTime>,
        saved: Option<DeviceStates>,
    ) -> Result<Self, Error> {
        let Machine { fd, vcpus, memory, backing, features, saved_msrs } = machine;
        let poller = Poller::new().map_err(failed_to("create an epoll set"))?;
        (poller.for_owner(u32::MAX).watch_input(supervisor.bell, 0))
            .map_err(failed_to("watch a bell"))?;
        let mut wiring = Wiring::new(&fd, &memory, &poller, slots_for(blueprint)?);
        let devices = Devices::attach(blueprint, boot_timer, saved, &mut wiring)?;
        let Wiring { ports, mmio, served, .. } = wiring;

        let board = Arc::new(Board { ports, mmio, saved_msrs, on_end: supervisor.on_end });
        let vcpus = ((0..).zip(vcpus).map(|(id, fd)| Vcpu::spawn(id, fd, board.clone())))
            .collect::<Result<_, _>>()
            .map_err(failed_to("start a vCPU thread"))?;

        // Nothing fails from here on. The memory must now stay for as long as any vCPU can run.
        std::mem::forget(memory.clone());
        devices.publish_counters();
        if devices.serial.reads_stdin() {
            terminal::take_over();
        }
        threads::confine_all();
        let served = served.into_iter().map(|device| (device, None)).collect();
        Ok(Self { fd, memory, backing, features, stamp: None, vcpus, devices, poller, served })
    }

    pub fn resume(&mut self) {
        self.stamp = None;
        self.vcpus.iter().for_each(Vcpu::resume);
    }

    /// Stops the vCPUs. Devices stop when the caller no longer calls `turn`.
    pub fn pause(&self) {
        vcpu::pause(&self.vcpus);
    }

    /// Waits, until `deadline` at most, for a device to have work, and lets each such device do some.
    pub fn turn(&mut self, deadline: Instant) -> io::Result<()> {
        let deadline =
            poll::earliest(self.served.iter().map(|(_, due)| *due).chain([Some(deadline)]));
        let mut woke = None;
        self.poller.wait(deadline, |event| {
            if let Some((device, due)) = self.served.get_mut(event.owner as usize) {
                device.notice(event);
                *due = Some(*woke.get_or_insert_with(Instant::now));
            }
        })?;
        let now = woke.unwrap_or_else(Instant::now);
        for (device, due) in &mut self.served {
            if due.is_some_and(|due| due <= now) {
                *due = device.serve(now);
            }
        }
        Ok(())
    }
}
