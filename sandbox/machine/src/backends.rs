//! The two implementations of [`VmBackend`]: a jailed VMM on this machine's KVM, and one on an
//! emulated host of its own. They only adapt `vm` and `host::remote`, which do the work.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::auditor::BoxFuture;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::VmSpec;
use bellglass_core::limits::Limit;
use bellglass_protocol::Ready;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{Snapshot, Snapshotter};

use crate::backend::{MicroVm, NicStream, SnapshotJob, VmBackend};
use crate::config::SandboxConfig;
use crate::freezer::Freezer;
use crate::host::remote::RemoteVm;
use crate::process::Killer;
use crate::vm::Vm;

/// Returns the back end that runs VMs of this description.
pub fn backend_for(spec: &VmSpec) -> &'static dyn VmBackend {
    if spec.emulated { &Emulated } else { &Native }
}

/// Runs each VMM on this machine's KVM. Only these VMs can be adopted.
struct Native;

/// Runs each VMM on an emulated host, which ends with this process.
struct Emulated;

fn boxed(vm: impl MicroVm + 'static) -> Box<dyn MicroVm> {
    Box::new(vm)
}

impl VmBackend for Native {
    fn start<'a>(
        &self,
        installation: &'a Installation,
        config: &'a SandboxConfig,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>> {
        Box::pin(async move { Vm::start(installation, config).await.map(boxed) })
    }

    fn restore<'a>(
        &self,
        installation: &'a Installation,
        snapshot: &'a Snapshot<'a>,
        jailed: bool,
        identity: Identity,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>> {
        Box::pin(
            async move { Vm::restore(installation, snapshot, jailed, identity).await.map(boxed) },
        )
    }
}

impl VmBackend for Emulated {
    fn start<'a>(
        &self,
        installation: &'a Installation,
        config: &'a SandboxConfig,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>> {
        Box::pin(async move { RemoteVm::start(installation, config).await.map(boxed) })
    }

    fn restore<'a>(
        &self,
        installation: &'a Installation,
        snapshot: &'a Snapshot<'a>,
        jailed: bool,
        identity: Identity,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>> {
        Box::pin(async move {
            RemoteVm::restore(installation, snapshot, jailed, identity).await.map(boxed)
        })
    }
}

impl MicroVm for Vm {
    fn agent(&self) -> &AgentClient {
        &self.agent
    }

    fn ready(&self) -> Ready {
        self.ready
    }

    fn connect_nic(&self) -> BoxFuture<'_, Result<Box<dyn NicStream>>> {
        Box::pin(async { Ok(Box::new(self.nic().await?) as Box<dyn NicStream>) })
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
}

impl MicroVm for RemoteVm {
    fn agent(&self) -> &AgentClient {
        &self.agent
    }

    fn ready(&self) -> Ready {
        self.ready
    }

    fn connect_nic(&self) -> BoxFuture<'_, Result<Box<dyn NicStream>>> {
        Box::pin(async { Ok(Box::new(self.nic().await?) as Box<dyn NicStream>) })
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
