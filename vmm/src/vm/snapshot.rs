//! Saves a VM's state from KVM and its devices, and builds a VM from such a state.
//! [`crate::snapshot`] handles the files.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryBackend;

use super::devices::DeviceStates;
use super::{BareVm, ControlHandle, Error, Vm, failed_to, kvm, vcpu};
use crate::config::{SnapshotType, ensure};
use crate::memory::prefault::{self, WorkingSet};
use crate::memory::{Backing, Memory, layer, pages};
use crate::resources::VmResources;
use crate::x86::features::Features;
use crate::x86::identity::{self, Id};
use crate::x86::state::{ChipState, VcpuState};
use crate::x86::{cpu, layout};

/// The state of a VM's vCPUs, interrupt controllers and devices in a snapshot.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    features: Features,
    vcpus: Vec<VcpuState>,
    chips: ChipState,
    devices: DeviceStates,
}

impl Vm {
    /// Writes a stamp into a paused guest's memory, and returns it with the guest's state.
    pub fn save(&mut self) -> Result<(Id, State), Error> {
        // The devices come first, since finishing their work makes them write memory and raise
        // interrupts.
        let devices = self.devices.save()?;
        let vcpus = vcpu::save(&self.vcpus).ok_or(Error::Ended)??;
        let chips = ChipState::save(&self.fd, vcpus[0].sync_point())?;

        // Snapshots of one instant share a stamp, and so can be compared byte for byte.
        let stamp = match self.stamp {
            Some(stamp) => stamp,
            None => identity::random().map_err(failed_to("make a stamp"))?,
        };
        self.stamp = Some(stamp);
        identity::set_stamp(&self.memory, stamp);
        for (slot, region) in (0..).zip(self.memory.iter()) {
            if pages::bitmap(region).is_none() {
                continue;
            }
            let log = self.fd.get_dirty_log(slot, region.size());
            let log = log.map_err(failed_to("read the dirty page log"))?;
            pages::merge_dirty_log(region, &log);
        }
        Ok((stamp, State { features: self.features.clone(), vcpus, chips, devices }))
    }

    /// Writes the pages that a snapshot of this kind holds, once the VM has been saved.
    pub fn write_memory(&self, kind: SnapshotType, file: &File) -> io::Result<()> {
        let Self { memory, backing, .. } = self;
        match (kind, backing) {
            (SnapshotType::Full, _) => pages::write_all(memory, backing, file),
            (SnapshotType::Diff, _) => pages::write_dirty(memory, backing, file),
            (SnapshotType::Layer, Backing::File { file: base, layered }) => {
                let stamps = (identity::stamp(memory), identity::stamp_in_file(base)?);
                layer::write(memory, (base, layered), stamps, file)
            }
            (SnapshotType::Layer, _) => Err(io::Error::other(
                "a Layer needs a guest that was restored from a memory file; take a Full snapshot",
            )),
        }
    }

    /// Starts the period that the next diff covers.
    pub fn clear_dirty_pages(&self) {
        pages::clear_dirty_pages(&self.memory);
    }

    /// Creates a VM from a saved state, and leaves it paused. `catch_up` moves its clocks on by the
    /// time since it was saved.
    pub fn restore(
        resources: &VmResources,
        control_handle: ControlHandle,
        (memory, backing): (Memory, Backing),
        state: State,
        catch_up: bool,
        working_set: &WorkingSet,
    ) -> Result<Self, Error> {
        let State { features, mut vcpus, mut chips, devices } = state;
        ensure!(
            vcpus.len() == usize::from(resources.machine.vcpu_count),
            "the snapshot has the state of {} vCPUs, but its configuration has {}",
            vcpus.len(),
            resources.machine.vcpu_count
        );
        // The pages are copied before KVM is watching them, which would make each copy slower.
        prefault::populate(&memory, &working_set.written).map_err(failed_to("prefault memory"))?;
        let kvm = kvm::open()?;
        cpu::check_host(&kvm, &features)?;
        let bare_vm = BareVm::create(&kvm, resources, memory, backing, features)?;
        if catch_up {
            // A guest may keep time by either clock, and checks one against the other.
            let gap = chips.age();
            chips.advance_clock(gap);
            vcpus.iter_mut().for_each(|vcpu| vcpu.advance_clock(gap));
        }
        VcpuState::restore_all(&kvm, &vcpus, &bare_vm.vcpus)?;
        // KVM counts a page as dirty once it has mapped it writable, which would swell the next diff.
        if !resources.machine.track_dirty_pages {
            kvm::pre_fault(
                &bare_vm.vcpus[0],
                [&working_set.written[..], &working_set.mapped].concat(),
            );
        }
        chips.restore(&bare_vm.fd, vcpus[0].sync_point_on(&bare_vm.vcpus[0]))?;

        identity::renew_generation(&bare_vm.memory).map_err(failed_to("make a generation id"))?;
        kvm::line(&bare_vm.fd, layout::GENERATION_IRQ).pulse();
        Self::assemble(bare_vm, resources, control_handle, None, Some(devices))
    }
}
