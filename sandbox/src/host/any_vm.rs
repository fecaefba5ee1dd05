//! All that a [`Sandbox`](crate::Sandbox) asks of its VM, on either host.

use anyhow::Result;
use bellglass_protocol::Ready;

use super::remote::RemoteVm;
use crate::limits::Limit;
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

    /// Gives `overseer` its NIC, its agent and the means to kill it.
    pub async fn submit_to(&mut self, overseer: &mut Overseer) -> Result<()> {
        match self {
            Self::Native(vm) => {
                overseer.begin(vm.nic().await?, vm.vmm.killer(), &mut vm.guest).await
            }
            Self::Emulated(vm) => overseer.begin(vm.nic().await?, vm.killer(), &mut vm.guest).await,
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
