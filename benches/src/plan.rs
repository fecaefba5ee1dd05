//! What to measure, in a form that can travel to the emulated host.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellglass_sandbox::installation::VMM;
use bellglass_sandbox::setup::Artifact;
use bellglass_sandbox::{Installation, SandboxConfig, agent_initrd};
use serde::{Deserialize, Serialize};

use crate::sample::Sample;
use crate::vm::Recipe;
use crate::{boot, restore};

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scenario {
    Boot,
    Restore,
}

#[derive(Clone, clap::Args, Serialize, Deserialize)]
pub struct Guest {
    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = SandboxConfig::default().cpus)]
    pub cpus: u8,
    /// The guest's memory
    #[arg(long = "memory", value_name = "MiB", default_value_t = SandboxConfig::default().memory_mib)]
    pub memory_mib: u32,
    /// Another guest kernel, with virtio, vsock, EROFS, ext4, overlayfs and cgroups built in
    #[arg(long, value_name = "PATH")]
    pub kernel: Option<PathBuf>,
    /// Another VMM that takes Firecracker's config file. The emulated host needs a static one
    #[arg(long, value_name = "PATH")]
    pub vmm: Option<PathBuf>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub scenario: Scenario,
    #[serde(flatten)]
    pub guest: Guest,
    pub runs: u32,
}

impl Plan {
    /// Runs on this machine's KVM. A run that fails is a sample like any other.
    pub fn run(&self, installation: &Installation) -> Result<Vec<Sample>> {
        let recipe = self.guest.recipe(installation)?;
        Ok(match self.scenario {
            Scenario::Boot => self.repeat(|sample| boot::measure(&recipe, sample)),
            Scenario::Restore => {
                let original = restore::prepare(&recipe).context("cannot take a snapshot")?;
                self.repeat(|sample| restore::measure(&recipe, &original, sample))
            }
        })
    }

    fn repeat(&self, measure: impl Fn(&mut Sample) -> Result<()>) -> Vec<Sample> {
        (0..=self.runs).map(|run| Sample::take(run == 0, &measure)).collect()
    }
}

impl Guest {
    fn recipe<'a>(&self, installation: &'a Installation) -> Result<Recipe<'a>> {
        let Installation { cache, .. } = installation;
        let given = |path: &PathBuf| {
            fs::canonicalize(path).with_context(|| format!("cannot read {}", path.display()))
        };
        Ok(Recipe {
            installation,
            vmm: self.vmm.as_ref().map_or_else(|| installation.program(VMM), given)?,
            kernel: self.kernel.as_ref().map_or_else(|| cache.require(Artifact::Kernel), given)?,
            initrd: agent_initrd(installation)?,
            template: cache.require(Artifact::MinimalTemplate)?,
            cpus: self.cpus,
            memory_mib: self.memory_mib,
        })
    }
}
