//! A guest taken out of KVM and its devices, and put back.

use std::fs::File;
use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryBackend;

use super::devices::DeviceStates;
use super::{Error, Machine, Supervisor, Vm, failed_to, kvm, vcpu};
use crate::blueprint::Blueprint;
use crate::config::{SnapshotType, ensure};
use crate::memory::{Backing, Memory, pages, prefault};
use crate::x86::features::Features;
use crate::x86::identity::{self, Id};
use crate::x86::state::{ChipState, VcpuState};
use crate::x86::{cpu, layout};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    features: Features,
    vcpus: Vec<VcpuState>,
    chips: ChipState,
    devices: DeviceStates,
}

impl Vm {
    /// The state of a paused guest, and the stamp that its memory now bears.
    pub fn save(&mut self) -> Result<(Id, State), Error> {
        // First, since finishing their work makes devices write memory and raise interrupts.
        let devices = self.devices.save()?;
        let vcpus = vcpu::save(&self.vcpus).ok_or(Error::Ended)??;
        let chips = ChipState::save(&self.fd, vcpus[0].moment())?;

        // Snapshots of one instant share a stamp, and so can be compared byte for byte.
        let stamp =
            self.stamp.map_or_else(identity::random, Ok).map_err(failed_to("make a stamp"))?;
        self.stamp = Some(stamp);
        identity::set_stamp(&self.memory, stamp);
        for (slot, region) in
            (0..).zip(self.memory.iter()).filter(|(_, region)| pages::bitmap(region).is_some())
        {
            let log = self
                .fd
                .get_dirty_log(slot, region.size())
                .map_err(failed_to("read the dirty page log"))?;
            pages::note_changed(region, &log);
        }
        Ok((stamp, State { features: self.features.clone(), vcpus, chips, devices }))
    }

    pub fn write_memory(&self, kind: SnapshotType, file: &File) -> io::Result<()> {
        match kind {
            SnapshotType::Full => pages::write_all(&self.memory, &self.backing, file),
            SnapshotType::Diff => pages::write_changed(&self.memory, &self.backing, file),
        }
    }

    /// Starts the period that the next diff covers.
    pub fn forget_changes(&self) {
        pages::forget_changes(&self.memory);
    }

    /// The guest is left paused. `catch_up` moves its clock on by the time since it was saved.
    pub fn restore(
        blueprint: &Blueprint,
        supervisor: Supervisor,
        (memory, backing): (Memory, Backing),
        state: State,
        catch_up: bool,
        prefault: &[Range<u64>],
    ) -> Result<Self, Error> {
        let State { features, vcpus, chips, devices } = state;
        ensure!(
            vcpus.len() == usize::from(blueprint.machine.vcpu_count),
            "the snapshot's vCPUs do not match its configuration"
        );
        // Before KVM is watching, which would make each copy dearer.
        prefault::populate(&memory, prefault).map_err(failed_to("prefault memory"))?;
        let kvm = kvm::open()?;
        cpu::check_host(&kvm, &features)?;
        let machine = Machine::create(&kvm, blueprint, memory, backing, features)?;
        VcpuState::restore_all(&vcpus, &machine.vcpus)?;
        kvm::map_ahead(&machine.vcpus[0], prefault);
        chips.restore(&machine.fd, vcpus[0].moment_on(&machine.vcpus[0]), catch_up)?;

        identity::renew_generation(&machine.memory).map_err(failed_to("make a generation id"))?;
        kvm::line(&machine.fd, layout::GENERATION_IRQ).pulse();
        Self::assemble(machine, blueprint, supervisor, None, Some(devices))
    }
}
