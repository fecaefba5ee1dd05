//! A guest started from a kernel.

use super::{Error, Machine, Supervisor, Vm, failed_to, kvm, slots_for};
use crate::blueprint::Blueprint;
use crate::memory::{self, Backing, MIB};
use crate::process::clock::StartTime;
use crate::x86::{self, Platform, cpu, identity, layout};

impl Vm {
    /// The guest is left paused. After an error, the blueprint can be used again.
    pub fn boot(
        blueprint: &Blueprint,
        supervisor: Supervisor,
        boot_timer: bool,
    ) -> Result<Self, Error> {
        let boot_timer = boot_timer.then(StartTime::now);
        let boot = blueprint.boot.as_ref().ok_or(Error::NoKernel)?;
        let config = &blueprint.machine;
        let memory_size = config.mem_size_mib * MIB;
        let memory = memory::allocate(&layout::ram(memory_size), config, &Backing::Zeroes)?;

        let platform =
            Platform { memory_size, vcpus: config.vcpu_count, slots: &slots_for(blueprint)? };
        let cmdline = blueprint.with_root_device(boot.cmdline.clone());
        let entry =
            x86::prepare_boot(&memory, &platform, &boot.kernel, boot.initrd.as_ref(), cmdline)?;
        identity::mark_base(&memory);
        identity::renew_generation(&memory).map_err(failed_to("make a generation id"))?;

        let kvm = kvm::open()?;
        let model = cpu::Model::new(&kvm, config, blueprint.cpu.as_ref())?;
        let machine =
            Machine::create(&kvm, blueprint, memory, Backing::Zeroes, model.features.clone())?;
        for (id, vcpu) in (0..).zip(&machine.vcpus) {
            model.apply(vcpu, id)?;
        }
        entry.set_registers(&machine.vcpus[0]).map_err(failed_to("set the boot registers"))?;
        Self::assemble(machine, blueprint, supervisor, boot_timer, None)
    }
}
