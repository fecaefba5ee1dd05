//! All that a sandbox asks of its VM, on either host.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::limits::Limit;
use bellglass_protocol::Ready;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{Snapshot, Snapshotter};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::config::SandboxConfig;
use crate::freezer::Freezer;
use crate::host::remote::RemoteVm;
use crate::process::Killer;
use crate::vm::Vm;

/// A byte stream that carries the frames of a guest's NIC.
pub trait NicStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> NicStream for T {}

/// A VM on this machine or on an emulated host.
pub enum AnyVm {
    Native(Box<Vm>),
    Emulated(Box<RemoteVm>),
}

impl AnyVm {
    /// As [`Vm::start`].
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        Ok(if config.emulated {
            Self::Emulated(Box::pin(RemoteVm::start(installation, config)).await?.into())
        } else {
            Self::Native(Vm::start(installation, config).await?.into())
        })
    }

    /// As [`Vm::restore`], on the kind of host that took the snapshot.
    pub async fn restore(
        installation: &Installation,
        snapshot: &Snapshot<'_>,
        jailed: bool,
        identity: Identity,
    ) -> Result<Self> {
        Ok(if snapshot.spec.emulated {
            let restore = RemoteVm::restore(installation, snapshot, jailed, identity);
            Self::Emulated(Box::pin(restore).await?.into())
        } else {
            Self::Native(Vm::restore(installation, snapshot, jailed, identity).await?.into())
        })
    }

    /// Connects to the host's end of the guest's network link.
    pub async fn nic(&self) -> Result<Box<dyn NicStream>> {
        Ok(match self {
            Self::Native(vm) => Box::new(vm.nic().await?),
            Self::Emulated(vm) => Box::new(vm.nic().await?),
        })
    }

    /// As [`Vm::take_ownership`]. A VM on an emulated host is never adopted.
    pub fn take_ownership(&mut self) {
        if let Self::Native(vm) = self {
            vm.take_ownership();
        }
    }

    pub fn killer(&self) -> Killer {
        match self {
            Self::Native(vm) => vm.vmm.killer(),
            Self::Emulated(vm) => vm.killer(),
        }
    }

    /// A VM must have only one freezer, which its clones share.
    pub fn new_freezer(&self) -> Freezer {
        let snapshotter: Arc<Mutex<dyn Snapshotter + Send>> = match self {
            Self::Native(vm) => vm.snapshotter.clone(),
            Self::Emulated(vm) => vm.snapshotter.clone(),
        };
        Freezer::new(Arc::downgrade(&snapshotter), self.agent().clone())
    }

    /// The sparse file on this machine that grows as the guest writes to its disk.
    pub fn disk(&self) -> Weak<File> {
        match self {
            Self::Native(vm) => Arc::downgrade(&vm.disk),
            Self::Emulated(vm) => Arc::downgrade(vm.disk()),
        }
    }

    /// The path of the guest's disk, if its VMM was killed. An emulated host's disk has no path.
    pub fn disk_of_killed_vmm(&self) -> Option<PathBuf> {
        match self {
            Self::Native(vm) => vm.vmm.was_killed().then(|| vm.disk_path()),
            Self::Emulated(_) => None,
        }
    }

    pub fn agent(&self) -> &AgentClient {
        match self {
            Self::Native(vm) => &vm.agent,
            Self::Emulated(vm) => &vm.agent,
        }
    }

    pub fn ready(&self) -> Ready {
        match self {
            Self::Native(vm) => vm.ready,
            Self::Emulated(vm) => vm.ready,
        }
    }

    pub fn vmm_pid(&self) -> Option<u32> {
        match self {
            Self::Native(vm) => vm.vmm.pid(),
            Self::Emulated(_) => None,
        }
    }

    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        match self {
            Self::Native(vm) => vm.limits_reached().await,
            Self::Emulated(vm) => vm.limits_reached().await,
        }
    }

    /// As [`Vm::pause_vcpus`].
    pub async fn pause_vcpus(&self) -> Result<()> {
        match self {
            Self::Native(vm) => vm.pause_vcpus().await,
            Self::Emulated(vm) => vm.pause_vcpus().await,
        }
    }

    pub async fn wake(&self) -> Result<()> {
        match self {
            Self::Native(vm) => vm.wake().await,
            Self::Emulated(vm) => vm.wake().await,
        }
    }

    /// As [`Vm::run_snapshot_job`].
    pub async fn run_snapshot_job<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Snapshotter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Native(vm) => vm.run_snapshot_job(|snapshotter| job(snapshotter)).await,
            Self::Emulated(vm) => vm.run_snapshot_job(job).await,
        }
    }

    pub async fn stop(self) {
        match self {
            Self::Native(vm) => vm.stop().await,
            Self::Emulated(vm) => vm.stop().await,
        }
    }
}
