//! The interface between a sandbox and the host that runs its VM.
//!
//! A [`VmBackend`] starts VMs, and each [`MicroVm`] offers all that a sandbox asks of one. The
//! implementations are in `backends`, so that nothing above this crate depends on the kind of host.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Weak;

use anyhow::Result;
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::auditor::BoxFuture;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::limits::Limit;
use bellglass_protocol::Ready;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{Snapshot, Snapshotter};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::config::SandboxConfig;
use crate::freezer::Freezer;
use crate::process::Killer;

/// A byte stream that carries the frames of a guest's NIC.
pub trait NicStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> NicStream for T {}

/// Blocking work that has a VM's [`Snapshotter`] to itself.
pub type SnapshotJob = Box<dyn FnOnce(&dyn Snapshotter) -> Result<()> + Send>;

/// A kind of host on which VMs can be started.
pub trait VmBackend: Sync {
    /// Boots a guest, or clones its template's snapshot, which is made first if it is missing.
    fn start<'a>(
        &self,
        installation: &'a Installation,
        config: &'a SandboxConfig,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>>;

    /// Restores a guest from a snapshot that this kind of host took.
    fn restore<'a>(
        &self,
        installation: &'a Installation,
        snapshot: &'a Snapshot<'a>,
        jailed: bool,
        identity: Identity,
    ) -> BoxFuture<'a, Result<Box<dyn MicroVm>>>;
}

/// A running VM with an agent in its guest. Dropping it ends the guest and deletes its disk.
pub trait MicroVm: Send + Sync {
    /// Returns the client of the guest's agent, which puts nothing on record.
    fn agent(&self) -> &AgentClient;

    /// Returns what the agent said when it greeted the host.
    fn ready(&self) -> Ready;

    /// Connects to the host's end of the guest's network link.
    fn connect_nic(&self) -> BoxFuture<'_, Result<Box<dyn NicStream>>>;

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
}
