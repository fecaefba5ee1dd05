//! A guest that was started ahead of need. It is paused, and has no owner, policy or log yet.

use std::sync::Arc;

use anyhow::Result;

use super::{Makeup, Sandbox, SandboxConfig};
use crate::host::AnyVm;
use crate::oversight::Origin;
use crate::snapshot::Traits;
use crate::{Installation, Policy};

/// Dropping it ends the guest.
pub struct Spare {
    vm: AnyVm,
    makeup: Makeup,
}

impl Spare {
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let traits = Traits::of(config, &installation.cache);
        let makeup = Makeup { installation: installation.clone(), traits, jailed: config.jailed };
        let vm = AnyVm::start(installation, config).await?;
        vm.hold().await.map(|()| Self { vm, makeup })
    }

    pub fn has_died(&self) -> bool {
        self.vm.guest().ending.has_come()
    }

    /// It goes on record before it runs again.
    pub async fn claim(self, policy: Arc<Policy>) -> Result<Sandbox> {
        let Self { vm, makeup } = self;
        let overseer = makeup.overseer(policy, Origin::Template { cold: false, copy: None })?;
        let woken = vm.wake().await;
        Sandbox::oversee(overseer, woken.map(|()| vm), makeup).await
    }

    pub async fn stop(self) {
        self.vm.stop().await;
    }
}
