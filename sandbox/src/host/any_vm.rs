//! All that a [`Sandbox`](crate::Sandbox) asks of its VM, on either host.

use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use anyhow::Result;
use bellglass_protocol::Ready;

use super::remote::RemoteVm;
use crate::freezer::Freezer;
use crate::limits::Limit;
use crate::machine::Killer;
use crate::oversight::Overseer;
use crate::refresh::Persona;
use crate::snapshot::{Record, Snapshot};
use crate::vm::Vm;
use crate::{Guest, Installation, SandboxConfig};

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
        persona: Persona,
    ) -> Result<Self> {
        Ok(if snapshot.traits.emulated {
            let restore = RemoteVm::restore(installation, snapshot, jailed, persona);
            Self::Emulated(Box::pin(restore).await?.into())
        } else {
            Self::Native(Vm::restore(installation, snapshot, jailed, persona).await?.into())
        })
    }

    /// Gives `overseer` its NIC, its agent and the means to freeze it and to kill it.
    pub async fn submit_to(&mut self, overseer: &mut Overseer, freezer: Freezer) -> Result<()> {
        let killer = self.killer();
        match self {
            Self::Native(vm) => {
                overseer.begin(vm.nic().await?, killer, freezer, &mut vm.guest).await?;
                // An adoption that fails before this point leaves the VM for the next attempt.
                vm.take_ownership();
                Ok(())
            }
            Self::Emulated(vm) => {
                overseer.begin(vm.nic().await?, killer, freezer, &mut vm.guest).await
            }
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
        let recorder: Arc<Mutex<dyn Record + Send>> = match self {
            Self::Native(vm) => vm.recorder.clone(),
            Self::Emulated(vm) => vm.recorder.clone(),
        };
        Freezer::new(Arc::downgrade(&recorder), self.guest().clone())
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

    pub fn guest(&self) -> &Guest {
        match self {
            Self::Native(vm) => &vm.guest,
            Self::Emulated(vm) => &vm.guest,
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

    /// As [`Vm::hold`].
    pub async fn hold(&self) -> Result<()> {
        match self {
            Self::Native(vm) => vm.hold().await,
            Self::Emulated(vm) => vm.hold().await,
        }
    }

    pub async fn wake(&self) -> Result<()> {
        match self {
            Self::Native(vm) => vm.wake().await,
            Self::Emulated(vm) => vm.wake().await,
        }
    }

    /// As [`Vm::record`].
    pub async fn record<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Record) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Native(vm) => vm.record(|recorder| job(recorder)).await,
            Self::Emulated(vm) => vm.record(job).await,
        }
    }

    pub async fn stop(self) {
        match self {
            Self::Native(vm) => vm.stop().await,
            Self::Emulated(vm) => vm.stop().await,
        }
    }
}
