//! A guest in KVM: its vCPUs, its devices, and the event loop that serves them. [`crate::control`]
//! owns and drives it.

mod boot;
mod devices;
mod kvm;
mod snapshot;
mod vcpu;

use std::io;
use std::sync::Arc;
use std::time::Instant;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

pub use self::devices::DeviceManager;
use self::devices::{DeviceManagerBuilder, DeviceStates};
pub use self::snapshot::State;
pub use self::vcpu::StopResult;
use self::vcpu::{Vcpu, VcpuShared};
use crate::config::Invalid;
use crate::event_loop::{EventFd, EventLoop};
use crate::memory::{self, Backing, Memory};
use crate::process::clock::StartTime;
use crate::process::{terminal, threads};
use crate::resources::VmResources;
use crate::virtio::RegisterPages;
use crate::x86::features::Features;
use crate::x86::identity::Id;
use crate::x86::layout::{self, Slot};
use crate::x86::{self, cpu};

/// The ways in which creating or saving a VM can fail.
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

/// Returns a function for `map_err` that names the action which the host refused.
fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |error| Error::Host(action, error.into())
}

/// A guest that has been booted or restored, and is running or paused.
pub struct Vm {
    fd: Arc<VmFd>,
    memory: Memory,
    backing: Backing,
    features: Features,
    /// The stamp of the last snapshot, until the guest runs again.
    stamp: Option<Id>,
    vcpus: Vec<Vcpu>,
    pub devices: DeviceManager,
    event_loop: EventLoop,
}

/// The means by which a VM and the code that controls it reach each other.
pub struct ControlHandle<'a> {
    /// The eventfd that makes [`Vm::run_once`] return when it is signalled.
    pub event_fd: &'a EventFd,
    /// The callback that a vCPU's thread runs when the guest stops for good.
    pub on_end: Box<dyn Fn(StopResult) + Send + Sync>,
}

/// A VM in KVM with blank vCPUs and no devices, which booting and restoring each fill in their own
/// way.
struct BareVm {
    fd: Arc<VmFd>,
    vcpus: Vec<VcpuFd>,
    memory: Memory,
    backing: Backing,
    register_pages: RegisterPages,
    features: Features,
    saved_msrs: Vec<u32>,
}

impl BareVm {
    fn create(
        kvm: &Kvm,
        resources: &VmResources,
        memory: Memory,
        backing: Backing,
        features: Features,
    ) -> Result<Self, Error> {
        let register_pages = RegisterPages::new(slots_for(resources)?.len())
            .map_err(failed_to("map the devices' registers"))?;
        let fd = kvm::create(kvm, &memory, &register_pages, resources.machine.track_dirty_pages)?;
        let vcpus = (0..resources.machine.vcpu_count).map(|id| fd.create_vcpu(id.into()));
        let vcpus = vcpus.collect::<Result<_, _>>().map_err(failed_to("create a vCPU"))?;
        let saved_msrs = x86::state::msr_list(kvm)?;
        Ok(Self { fd, vcpus, memory, backing, register_pages, features, saved_msrs })
    }
}

fn slots_for(resources: &VmResources) -> Result<Vec<Slot>, Error> {
    let slots: Vec<_> = layout::virtio_slots().take(resources.device_count()).collect();
    if slots.len() < resources.device_count() {
        Err(Error::TooManyDevices(slots.len()))
    } else {
        Ok(slots)
    }
}

impl Vm {
    /// Adds the devices and the threads, and puts every thread behind its filter.
    fn assemble(
        bare_vm: BareVm,
        resources: &VmResources,
        control_handle: ControlHandle,
        boot_timer: Option<StartTime>,
        saved: Option<DeviceStates>,
    ) -> Result<Self, Error> {
        let BareVm { fd, vcpus, memory, backing, register_pages, features, saved_msrs } = bare_vm;
        let mut event_loop = EventLoop::new().map_err(failed_to("create the event loop"))?;
        event_loop.wake_on(control_handle.event_fd).map_err(failed_to("watch an eventfd"))?;
        let slots = slots_for(resources)?;
        let mut builder =
            DeviceManagerBuilder::new(&fd, &memory, &mut event_loop, slots, &register_pages)?;
        let devices = DeviceManager::attach(resources, boot_timer, saved, &mut builder)?;
        let DeviceManagerBuilder { ports, mmio, .. } = builder;

        let shared =
            Arc::new(VcpuShared { ports, mmio, saved_msrs, on_end: control_handle.on_end });
        let vcpus = (0..).zip(vcpus).map(|(id, fd)| Vcpu::spawn(id, fd, shared.clone()));
        let vcpus = vcpus.collect::<Result<_, _>>().map_err(failed_to("start a vCPU thread"))?;

        // Nothing fails from here on. The memory must now stay for as long as any vCPU can run.
        std::mem::forget((memory.clone(), register_pages));
        devices.publish_counters();
        if devices.serial.reads_stdin() {
            terminal::enter_raw_mode();
        }
        threads::confine_all();
        Ok(Self { fd, memory, backing, features, stamp: None, vcpus, devices, event_loop })
    }

    /// Lets the vCPUs run.
    pub fn resume(&mut self) {
        self.stamp = None;
        self.vcpus.iter().for_each(Vcpu::resume);
    }

    /// Stops the vCPUs. Devices stop when the caller no longer calls `run_once`.
    pub fn pause(&self) {
        vcpu::pause(&self.vcpus);
    }

    /// Runs the event loop once: waits, until any `deadline` at most, for a device to have work, and
    /// lets each such device do some.
    pub fn run_once(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        self.event_loop.run_once(deadline)
    }
}
