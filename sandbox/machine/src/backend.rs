//! The interface between a sandbox and the host that runs its VM.
//!
//! A [`VmBackend`] starts VMs, and each [`MicroVm`] offers all that a sandbox asks of one. The
//! implementations are in `backends`, so that nothing above this crate depends on the kind of host.
//! `bellglass-fake-vm` has another, for tests.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Result;
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::auditor::BoxFuture;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::limits::Limit;
use bellglass_core::{SaveMode, VmSpec};
use bellglass_egress::{Bindings, NicConnector};
use bellglass_protocol::Ready;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{Snapshot, Snapshotter};

use crate::freezer::Freezer;
use crate::process::Killer;
use crate::spec::SandboxSpec;

/// Blocking work that has a VM's [`Snapshotter`] to itself.
pub type SnapshotJob = Box<dyn FnOnce(&dyn Snapshotter) -> Result<()> + Send>;

/// The means to run a template's service. That takes an audit log and a network, so the crate above
/// provides it.
pub trait ServiceRunner: Sync {
    /// Boots a guest, waits until its service is ready, and fills `folder` with its snapshot.
    /// Returns the addresses that the guest was given for names.
    fn take_snapshot<'a>(&'a self, folder: &'a Path) -> BoxFuture<'a, Result<Bindings>>;
}

/// What differs between kinds of host, for those who must plan or report by it.
#[derive(Clone, Copy, Debug)]
pub struct HostProfile {
    /// Whether the host is emulated. This is only for reports, and nothing is decided by it.
    pub is_emulated: bool,
    /// Whether each VMM runs in the jailer. This too is only for reports.
    pub is_jailed: bool,
    /// Whether a daemon's VMs run on after it has ended, so that the next can adopt them.
    pub can_adopt: bool,
    /// How many copies of a guest's disk and memory are on the host's disk while it is saved.
    pub copies_while_saving: u64,
    /// Whether a VM that only waits takes as much of the host's memory as its guest has.
    pub is_spare_costly: bool,
}

/// A host on which VMs are started, with its way of confining them.
pub trait VmBackend: Send + Sync {
    /// Describes the host.
    fn profile(&self) -> HostProfile;

    /// Returns what a VM that starts from `spec` here keeps through a pause. It blocks.
    fn describe(&self, installation: &Installation, spec: &SandboxSpec) -> VmSpec {
        spec.vm_spec(&installation.cache)
    }

    /// Fails if a guest that was saved with this description cannot run here.
    fn check_saved(&self, spec: &VmSpec) -> Result<()>;

    /// Boots a guest, or clones its template's snapshot, which is made first if it is missing.
    /// `runner` makes the snapshot of a template that has a service. A boot starts no service.
    fn start<'a>(
        &'a self,
        installation: &'a Installation,
        spec: &'a SandboxSpec,
        runner: &'a dyn ServiceRunner,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>>;

    /// Starts a guest from a snapshot. With [`SaveMode::Full`] it carries on from its memory. With
    /// [`SaveMode::Filesystem`] it boots on a copy of the disk, even if the snapshot has more.
    fn restore<'a>(
        &'a self,
        installation: &'a Installation,
        snapshot: &'a Snapshot<'a>,
        mode: SaveMode,
        identity: Identity,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>>;

    /// Opens a jail that an earlier daemon left in `Home::jails`. It blocks.
    fn open_orphan(&self, folder: PathBuf) -> Result<Arc<dyn OrphanedVm>>;
}

/// A jail whose daemon has gone, and the VM that may still run in it. Dropping it changes nothing.
pub trait OrphanedVm: Send + Sync {
    /// Returns the jail's folder.
    fn folder(&self) -> &Path;

    /// Returns the path of the guest's private disk.
    fn disk(&self) -> PathBuf;

    /// Says whether the VMM still exists.
    fn has_vmm(&self) -> bool;

    /// Reads what [`MicroVm::allow_adoption`] was given. A jail has none until its sandbox is in the
    /// database, so no client knows of such a one. It blocks.
    fn sandbox_state(&self) -> Result<Option<serde_json::Value>>;

    /// Stops the VMM until a daemon adopts it, since nothing holds it to its limits meanwhile.
    fn freeze(&self);

    /// Ends the VMM and deletes its disk. It blocks.
    fn destroy(&self) -> Result<()>;

    /// Connects to the VM. Until [`MicroVm::take_ownership`], dropping the result leaves the VM as it
    /// is.
    fn adopt<'a>(&'a self, spec: &'a VmSpec) -> BoxFuture<'a, Result<Box<dyn MicroVm>>>;
}

/// A running VM with an agent in its guest. Dropping it ends the guest and deletes its disk.
pub trait MicroVm: Send + Sync {
    /// Returns the client of the guest's agent, which puts nothing on record.
    fn agent(&self) -> &AgentClient;

    /// Returns what the agent said when it greeted the host.
    fn ready(&self) -> Ready;

    /// Takes the addresses for names that the guest has from its template's snapshot.
    fn take_bindings(&mut self) -> Bindings {
        Bindings::new()
    }

    /// Takes the `/etc/passwd` that the guest has from its template's snapshot, if that is known.
    fn take_passwd(&mut self) -> Option<String> {
        None
    }

    /// Returns the function that connects to the host's end of the guest's network link.
    fn nic_connector(&self) -> NicConnector;

    /// Returns a handle that ends the VM at once.
    fn killer(&self) -> Killer;

    /// Makes the VM's freezer. A VM must have only one, which its clones share.
    fn new_freezer(&self) -> Freezer;

    /// Returns the sparse file on this machine that grows as the guest writes to its disk.
    fn disk(&self) -> Weak<File>;

    /// Returns the path of the guest's disk, if it has one and something else killed the VMM.
    fn disk_of_killed_vmm(&self) -> Option<PathBuf>;

    /// Returns the VMM's process id, if the VMM is a process of this machine.
    fn vmm_pid(&self) -> Option<u32>;

    /// Asks which limits have slowed the VMM down so far.
    fn limits_reached(&self) -> BoxFuture<'_, Result<Vec<Limit>>>;

    /// Stops the vCPUs until [`MicroVm::wake`].
    fn pause_vcpus(&self) -> BoxFuture<'_, Result<()>>;

    /// Lets the vCPUs run, and sets the guest's clock.
    fn wake(&self) -> BoxFuture<'_, Result<()>>;

    /// Runs `job` on a thread, where it carries on even if this future is dropped.
    fn run_snapshot_job(&self, job: SnapshotJob) -> BoxFuture<'_, Result<()>>;

    /// Stores what the next daemon needs to adopt the VM, if the VM can outlive this process.
    fn allow_adoption(&self, sandbox_state: serde_json::Value) -> Result<()>;

    /// Completes an adoption. Until then, dropping an adopted VM leaves it running.
    fn take_ownership(&mut self);

    /// Ends the guest, and waits until its process and its disk have gone.
    fn stop(self: Box<Self>) -> BoxFuture<'static, ()>;

    /// Ends the guest, and waits only for what must not outlast this process.
    fn stop_quickly(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.stop()
    }
}
