//! The two implementations of [`VmBackend`]: a jailed VMM on this machine's KVM, and one on an
//! emulated host of its own. They only adapt `vm` and `host::remote`, which do the work.

use std::fs::File;
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result, ensure};
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::auditor::BoxFuture;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::limits::Limit;
use bellglass_core::{Kernel, SaveMode, VmSpec, in_place};
use bellglass_egress::{Bindings, NicConnector};
use bellglass_protocol::Ready;
use bellglass_setup::{Artifact, Installation, build_missing};
use bellglass_storage::snapshot::{Snapshot, Snapshotter};
use tokio::task::spawn_blocking;

use crate::backend::{HostProfile, MicroVm, OrphanedVm, ServiceRunner, SnapshotJob, VmBackend};
use crate::freezer::Freezer;
use crate::host::remote::RemoteVm;
use crate::process::Killer;
use crate::spec::SandboxSpec;
use crate::vm::{OrphanedJail, Vm};

/// Returns the back end of an emulated host or of this machine's KVM. Unless `jailed`, a guest that
/// subverts its VMM gains all of this user's rights.
pub fn backend_for(emulated: bool, jailed: bool) -> Arc<dyn VmBackend> {
    let native = Native { jailed };
    if emulated { Arc::new(Emulated { native }) } else { Arc::new(native) }
}

/// Runs each VMM on this machine's KVM. Only these VMs can be adopted.
struct Native {
    jailed: bool,
}

/// Runs each new VMM on an emulated host, which ends with this process.
struct Emulated {
    /// The back end of the guests that began on this machine's KVM, and can only go on there.
    native: Native,
}

type Starting<'a> = BoxFuture<'a, Result<Box<dyn MicroVm>>>;

fn boxed<'a>(
    starting: impl Future<Output = Result<impl MicroVm + 'static>> + Send + 'a,
) -> Starting<'a> {
    Box::pin(async move { Ok(Box::new(starting.await?) as Box<dyn MicroVm>) })
}

/// Builds the full kernel if a guest is about to boot it and the cache lacks it, as before the first
/// build from an image, or after an upgrade.
async fn provide(Installation { cache, .. }: &Installation, kernel: Kernel) -> Result<()> {
    if kernel == Kernel::Small || in_place(|| cache.has(Artifact::FullKernel)) {
        return Ok(());
    }
    let cache = cache.clone();
    spawn_blocking(move || build_missing(&cache, [Artifact::FullKernel], false))
        .await?
        .context("the full guest kernel is not built (`bellglass setup --full-kernel`)")
}

impl VmBackend for Native {
    fn profile(&self) -> HostProfile {
        HostProfile {
            is_emulated: false,
            is_jailed: self.jailed,
            can_adopt: true,
            copies_while_saving: 1,
            is_spare_costly: false,
        }
    }

    fn check_saved(&self, spec: &VmSpec) -> Result<()> {
        ensure!(
            !spec.emulated,
            "the sandbox was saved on an emulated host, and needs `--host emulated`"
        );
        Ok(())
    }

    fn start<'a>(
        &'a self,
        installation: &'a Installation,
        spec: &'a SandboxSpec,
        runner: &'a dyn ServiceRunner,
    ) -> Starting<'a> {
        boxed(async move {
            provide(installation, spec.template.settings.kernel).await?;
            Vm::start(installation, spec, self.jailed, runner).await
        })
    }

    fn restore<'a>(
        &'a self,
        installation: &'a Installation,
        snapshot: &'a Snapshot<'a>,
        mode: SaveMode,
        identity: Identity,
    ) -> Starting<'a> {
        boxed(async move {
            if mode == SaveMode::Filesystem {
                provide(installation, snapshot.spec.kernel).await?;
            }
            Vm::restore(installation, snapshot, self.jailed, mode, identity).await
        })
    }

    fn open_orphan(&self, folder: PathBuf) -> Result<Arc<dyn OrphanedVm>> {
        Ok(Arc::new(OrphanedJail::open(folder)?))
    }
}

impl VmBackend for Emulated {
    fn profile(&self) -> HostProfile {
        // Each VM has a whole machine, whose own disk and memory hold a copy of the guest's.
        HostProfile {
            is_emulated: true,
            is_jailed: self.native.jailed,
            can_adopt: false,
            copies_while_saving: 2,
            is_spare_costly: true,
        }
    }

    fn describe(&self, installation: &Installation, spec: &SandboxSpec) -> VmSpec {
        RemoteVm::describe(installation, spec)
    }

    fn check_saved(&self, _: &VmSpec) -> Result<()> {
        Ok(())
    }

    fn start<'a>(
        &'a self,
        installation: &'a Installation,
        spec: &'a SandboxSpec,
        runner: &'a dyn ServiceRunner,
    ) -> Starting<'a> {
        boxed(async move {
            provide(installation, spec.template.settings.kernel).await?;
            RemoteVm::start(installation, spec, self.native.jailed, runner).await
        })
    }

    fn restore<'a>(
        &'a self,
        installation: &'a Installation,
        snapshot: &'a Snapshot<'a>,
        mode: SaveMode,
        identity: Identity,
    ) -> Starting<'a> {
        if !snapshot.spec.emulated {
            return self.native.restore(installation, snapshot, mode, identity);
        }
        boxed(async move {
            if mode == SaveMode::Filesystem {
                provide(installation, snapshot.spec.kernel).await?;
            }
            RemoteVm::restore(installation, snapshot, self.native.jailed, mode, identity).await
        })
    }

    fn open_orphan(&self, folder: PathBuf) -> Result<Arc<dyn OrphanedVm>> {
        self.native.open_orphan(folder)
    }
}

impl MicroVm for Vm {
    fn agent(&self) -> &AgentClient {
        &self.agent
    }

    fn ready(&self) -> Ready {
        self.ready
    }

    fn take_bindings(&mut self) -> Bindings {
        mem::take(&mut self.bindings)
    }

    fn take_passwd(&mut self) -> Option<String> {
        self.passwd.take()
    }

    fn nic_connector(&self) -> NicConnector {
        Vm::nic_connector(self)
    }

    fn killer(&self) -> Killer {
        self.vmm.killer()
    }

    fn new_freezer(&self) -> Freezer {
        let snapshotter: Arc<Mutex<dyn Snapshotter + Send>> = self.snapshotter.clone();
        Freezer::new(Arc::downgrade(&snapshotter), self.agent.clone())
    }

    fn disk(&self) -> Weak<File> {
        Arc::downgrade(&self.disk)
    }

    fn disk_of_killed_vmm(&self) -> Option<PathBuf> {
        self.vmm.was_killed().then(|| self.disk_path())
    }

    fn vmm_pid(&self) -> Option<u32> {
        self.vmm.pid()
    }

    fn limits_reached(&self) -> BoxFuture<'_, Result<Vec<Limit>>> {
        Box::pin(Vm::limits_reached(self))
    }

    fn pause_vcpus(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(Vm::pause_vcpus(self))
    }

    fn wake(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(Vm::wake(self))
    }

    fn run_snapshot_job(&self, job: SnapshotJob) -> BoxFuture<'_, Result<()>> {
        Box::pin(Vm::run_snapshot_job(self, |snapshotter| job(snapshotter)))
    }

    fn allow_adoption(&self, sandbox_state: serde_json::Value) -> Result<()> {
        self.write_adoption_record(sandbox_state)
    }

    fn take_ownership(&mut self) {
        Vm::take_ownership(self);
    }

    fn stop(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(Vm::stop(*self))
    }

    /// The kernel takes longer to free a VM than a short command takes to run.
    fn stop_quickly(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move { self.abandon() })
    }
}

impl OrphanedVm for OrphanedJail {
    fn folder(&self) -> &Path {
        OrphanedJail::folder(self)
    }

    fn disk(&self) -> PathBuf {
        OrphanedJail::disk(self)
    }

    fn has_vmm(&self) -> bool {
        OrphanedJail::has_vmm(self)
    }

    fn sandbox_state(&self) -> Result<Option<serde_json::Value>> {
        Ok(self.note()?.map(|note| note.sandbox_state))
    }

    fn freeze(&self) {
        OrphanedJail::freeze(self);
    }

    fn destroy(&self) -> Result<()> {
        OrphanedJail::destroy(self)
    }

    fn adopt<'a>(&'a self, spec: &'a VmSpec) -> Starting<'a> {
        boxed(OrphanedJail::adopt(self, spec))
    }
}

impl MicroVm for RemoteVm {
    fn agent(&self) -> &AgentClient {
        &self.agent
    }

    fn ready(&self) -> Ready {
        self.ready
    }

    fn take_bindings(&mut self) -> Bindings {
        mem::take(&mut self.bindings)
    }

    fn nic_connector(&self) -> NicConnector {
        RemoteVm::nic_connector(self)
    }

    fn killer(&self) -> Killer {
        RemoteVm::killer(self)
    }

    fn new_freezer(&self) -> Freezer {
        let snapshotter: Arc<Mutex<dyn Snapshotter + Send>> = self.snapshotter.clone();
        Freezer::new(Arc::downgrade(&snapshotter), self.agent.clone())
    }

    fn disk(&self) -> Weak<File> {
        Arc::downgrade(RemoteVm::disk(self))
    }

    fn disk_of_killed_vmm(&self) -> Option<PathBuf> {
        None
    }

    fn vmm_pid(&self) -> Option<u32> {
        None
    }

    fn limits_reached(&self) -> BoxFuture<'_, Result<Vec<Limit>>> {
        Box::pin(RemoteVm::limits_reached(self))
    }

    fn pause_vcpus(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(RemoteVm::pause_vcpus(self))
    }

    fn wake(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(RemoteVm::wake(self))
    }

    fn run_snapshot_job(&self, job: SnapshotJob) -> BoxFuture<'_, Result<()>> {
        Box::pin(RemoteVm::run_snapshot_job(self, job))
    }

    fn allow_adoption(&self, _: serde_json::Value) -> Result<()> {
        Ok(())
    }

    fn take_ownership(&mut self) {}

    fn stop(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(RemoteVm::stop(*self))
    }
}
