//! A running guest: its vCPUs, its devices, and the loop that serves them.

mod devices;
mod kvm;
mod vcpu;

use std::io;
use std::sync::Arc;
use std::time::Instant;

pub use self::devices::Devices;
use self::devices::Wiring;
pub use self::vcpu::Ending;
use self::vcpu::{Board, Vcpu};
use crate::blueprint::Blueprint;
use crate::memory::{self, MIB};
use crate::poll::{self, Bell, Poller, Served};
use crate::process::clock::StartTime;
use crate::process::{terminal, threads};
use crate::x86::{self, Platform, cpu, layout};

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
    pub boot_timer: bool,
}

impl Vm {
    /// Builds the machine and lets it run. After an error, the blueprint can be used again.
    pub fn start(blueprint: &Blueprint, supervisor: Supervisor) -> Result<Self, Error> {
        let boot_timer = supervisor.boot_timer.then(StartTime::now);
        let boot = blueprint.boot.as_ref().ok_or(Error::NoKernel)?;
        let machine = &blueprint.machine;
        let memory_size = machine.mem_size_mib * MIB;
        let memory = memory::allocate(&layout::ram(memory_size), machine.huge_pages)?;

        let slots: Vec<_> = layout::virtio_slots().take(blueprint.device_count()).collect();
        if slots.len() < blueprint.device_count() {
            return Err(Error::TooManyDevices(slots.len()));
        }
        let platform = Platform { memory_size, vcpus: machine.vcpu_count, slots: &slots };
        let cmdline = blueprint.with_root_device(boot.cmdline.clone());
        let entry =
            x86::prepare_boot(&memory, &platform, &boot.kernel, boot.initrd.as_ref(), cmdline)?;

        let kvm = kvm::open()?;
        let model = cpu::Model::new(&kvm, machine, blueprint.cpu.as_ref())?;
        let fd = kvm::create(&kvm, &memory, machine.track_dirty_pages)?;
        let mut vcpu_fds = Vec::new();
        for id in 0..machine.vcpu_count {
            let vcpu = fd.create_vcpu(id.into()).map_err(failed_to("create a vCPU"))?;
            model.apply(&vcpu, id)?;
            vcpu_fds.push(vcpu);
        }
        entry.set_registers(&vcpu_fds[0]).map_err(failed_to("set the boot registers"))?;

        let poller = Poller::new().map_err(failed_to("create an epoll set"))?;
        (poller.for_owner(u32::MAX).watch_input(supervisor.bell, 0))
            .map_err(failed_to("watch a bell"))?;
        let mut wiring = Wiring::new(&fd, &memory, &poller, slots);
        let devices = Devices::attach(blueprint, boot_timer, &mut wiring)?;
        let Wiring { ports, mmio, served, .. } = wiring;

        let board = Arc::new(Board { ports, mmio, on_end: supervisor.on_end });
        let vcpus = ((0..).zip(vcpu_fds).map(|(id, fd)| Vcpu::spawn(id, fd, board.clone())))
            .collect::<Result<_, _>>()
            .map_err(failed_to("start a vCPU thread"))?;

        // Nothing fails from here on. The memory must now stay for as long as any vCPU can run.
        std::mem::forget(memory);
        devices.publish_counters();
        if devices.serial.reads_stdin() {
            terminal::take_over();
        }
        threads::confine_all();
        let served = served.into_iter().map(|device| (device, None)).collect();
        let vm = Self { vcpus, devices, poller, served };
        vm.resume();
        Ok(vm)
    }

    pub fn resume(&self) {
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
