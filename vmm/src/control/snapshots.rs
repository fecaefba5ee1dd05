//! Taking and loading snapshots.

use std::sync::Arc;
use std::time::Instant;

use super::{Control, Error, Phase};
use crate::config::{BackendType, Invalid, SnapshotCreate, SnapshotLoad, SnapshotType, ensure};
use crate::memory::{self, Backing, MIB, prefault, userfault};
use crate::raw::Raw;
use crate::report::COUNTERS;
use crate::snapshot::{self, State};
use crate::vm::Vm;
use crate::x86::{identity, layout};

impl Control {
    pub(super) fn create_snapshot(&mut self, request: &SnapshotCreate) -> Result<(), Error> {
        let start = Instant::now();
        let Phase::Paused(vm) = &mut self.phase else {
            return Err(Invalid("the VM is running; pause it first with PATCH /vm".into()).into());
        };
        let (stamp, vm_state) = vm.save()?;
        if request.sync_snapshot_files.unwrap_or(true) {
            self.blueprint.flush_drives()?;
        }
        let state = State { stamp: Raw(stamp), config: self.blueprint.save(), vm: vm_state };
        snapshot::write(request, &state, |file| vm.write_memory(request.snapshot_type, file))?;
        // Only now, so that a failed attempt loses nothing for the next diff.
        vm.forget_changes();

        let latencies = &COUNTERS.latencies_us;
        match request.snapshot_type {
            SnapshotType::Full => latencies.vmm_full_create_snapshot.set_micros(start.elapsed()),
            SnapshotType::Diff => latencies.vmm_diff_create_snapshot.set_micros(start.elapsed()),
        }
        Ok(())
    }

    pub(super) fn load_snapshot(&mut self, request: &SnapshotLoad) -> Result<(), Error> {
        let start = Instant::now();
        request.memory()?;
        ensure!(
            !self.has_boot_settings,
            "a snapshot cannot be loaded once a kernel, the machine or a device has been configured"
        );
        let vm = self.restore(request).map_err(|cause| {
            self.blueprint.remove_sockets();
            Error::Load(cause.into())
        })?;
        self.phase = Phase::Paused(vm);
        COUNTERS.latencies_us.vmm_load_snapshot.set_micros(start.elapsed());
        self.set_running(request.resume_vm);
        Ok(())
    }

    fn restore(&mut self, request: &SnapshotLoad) -> Result<Vm, Error> {
        let mut states = snapshot::read_states(&request.snapshot_path)?;
        let (backend, path) = request.memory()?;
        let backing = if backend == BackendType::File {
            let (state, file) = snapshot::match_memory(states, path)?;
            states = vec![state];
            Backing::File(Arc::new(file))
        } else {
            Backing::Userfault
        };
        states.iter_mut().try_for_each(|state| state.config.adapt(request))?;

        let machine = &states[0].config.machine;
        machine.check()?;
        let size = machine.mem_size_mib * MIB;
        let memory = memory::allocate(&layout::ram(size), machine, &backing)
            .map_err(crate::vm::Error::from)?;
        if backend == BackendType::Uffd {
            userfault::hand_over(&memory, machine.huge_pages, path)
                .map_err(|cause| Error::Handler(path.into(), cause))?;
        }
        let stamp = identity::stamp(&memory);
        let state = (states
            .into_iter()
            .find(|state| state.stamp.0 == stamp && state.memory_size() == size))
        .ok_or_else(|| snapshot::Error::Mismatch(path.into()))?;

        ensure!(
            identity::has_base(&memory),
            "the memory from {path:?} is a diff; merge it onto its base first"
        );

        let prefault = prefault::locate(&memory, &request.prefault)?;
        self.blueprint.restore(state.config, &self.metadata)?;
        Ok(Vm::restore(
            &self.blueprint,
            self.supervisor(),
            (memory, backing),
            state.vm,
            request.clock_realtime,
            &prefault,
        )?)
    }
}
