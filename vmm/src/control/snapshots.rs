//! Carries out the requests that create and load snapshots. [`crate::snapshot`] handles their
//! files.

use std::sync::Arc;
use std::time::Instant;

use super::{Control, Error, Phase};
use crate::config::{BackendType, Invalid, SnapshotCreate, SnapshotLoad, SnapshotType, ensure};
use crate::memory::prefault::{self, WorkingSet};
use crate::memory::{self, Backing, MIB, userfault};
use crate::raw::Raw;
use crate::report::COUNTERS;
use crate::snapshot::{self, State};
use crate::vm::Vm;
use crate::x86::{identity, layout};

/// The most runs of a layer's copied pages that KVM maps ahead. A small layer is much the same as the
/// guest's working set, and a large one is not.
const MAX_PREMAPPED_RUNS: usize = 1024;

impl Control {
    /// Writes a snapshot of the paused VM.
    pub(super) fn create_snapshot(&mut self, request: &SnapshotCreate) -> Result<(), Error> {
        let start = Instant::now();
        let Phase::Paused(vm) = &mut self.phase else {
            return Err(Invalid("the VM is running; pause it first with PATCH /vm".into()).into());
        };
        let (stamp, vm_state) = vm.save()?;
        if request.sync_snapshot_files.unwrap_or(true) {
            self.resources.flush_drives()?;
        }
        let state = State { stamp: Raw(stamp), config: self.resources.save(), vm: vm_state };
        snapshot::write(request, &state, |file| vm.write_memory(request.snapshot_type, file))?;
        // The dirty pages are cleared only now, so that a failed attempt loses nothing for the next
        // diff. No diff can be merged onto a layer, so a layer does not start a new period.
        if request.snapshot_type != SnapshotType::Layer {
            vm.clear_dirty_pages();
        }

        let latencies = &COUNTERS.latencies_us;
        match request.snapshot_type {
            SnapshotType::Full => latencies.vmm_full_create_snapshot.set_micros(start.elapsed()),
            SnapshotType::Diff | SnapshotType::Layer => {
                latencies.vmm_diff_create_snapshot.set_micros(start.elapsed());
            }
        }
        Ok(())
    }

    /// Restores a VM from a snapshot, and resumes it if the request says so.
    pub(super) fn load_snapshot(&mut self, request: &SnapshotLoad) -> Result<(), Error> {
        let start = Instant::now();
        request.memory()?;
        ensure!(
            !self.has_boot_settings,
            "a snapshot cannot be loaded once a kernel, the machine or a device has been configured"
        );
        let vm = self.restore(request).map_err(|cause| {
            self.resources.remove_sockets();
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
        let mut layer = None;
        let mut backing = Backing::Userfault;
        if let Some(layer_path) = &request.layer_path {
            let (state, base, opened) = snapshot::match_layer(states, path, layer_path)?;
            states = vec![state];
            backing = Backing::file(Arc::new(base));
            layer = Some((opened, layer_path));
        } else if backend == BackendType::File {
            let (state, file) = snapshot::match_memory(states, path)?;
            states = vec![state];
            backing = Backing::file(Arc::new(file));
        }
        for state in &mut states {
            state.config.adapt(request)?;
        }

        let machine = &states[0].config.machine;
        machine.check()?;
        let size = machine.mem_size_mib * MIB;
        let memory = memory::allocate(&layout::ram(size), machine, &backing)
            .map_err(crate::vm::Error::from)?;
        if backend == BackendType::Uffd {
            userfault::send_to_handler(&memory, machine.huge_pages, path)
                .map_err(|cause| Error::Handler(path.into(), cause))?;
        }
        let mut premap = request.premap.clone();
        if let (Some((layer, path)), Backing::File { layered, .. }) = (layer, &mut backing) {
            let loaded =
                layer.load(&memory).map_err(|error| snapshot::Error::Read(path.into(), error))?;
            *layered = loaded.mapped;
            let copied = loaded.copied.iter().take(MAX_PREMAPPED_RUNS);
            premap.extend(copied.map(|run| (run.start, run.end - run.start)));
        }
        let stamp = identity::stamp(&memory);
        let state =
            states.into_iter().find(|state| state.stamp.0 == stamp && state.memory_size() == size);
        let state = state.ok_or_else(|| snapshot::Error::Mismatch(path.into()))?;

        ensure!(
            identity::has_base(&memory),
            "the memory from {path:?} is a diff; merge it onto its base first"
        );

        let working_set = WorkingSet {
            written: prefault::locate(&memory, "prefault", &request.prefault)?,
            mapped: prefault::locate(&memory, "premap", &premap)?,
        };
        self.resources.restore(state.config, &self.metadata)?;
        Ok(Vm::restore(
            &self.resources,
            self.control_handle(),
            (memory, backing),
            state.vm,
            request.clock_realtime,
            &working_set,
        )?)
    }
}
