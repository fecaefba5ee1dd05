//! What a caller asks of a new sandbox.

use std::path::PathBuf;
use std::sync::Arc;

use bellglass_core::VmSpec;
use bellglass_core::limits::Limits;
use bellglass_policy::Policy;
use bellglass_setup::Cache;
use bellglass_storage::snapshot::SnapshotKey;
use bellglass_storage::template::{Settings, Template};

/// The template, resources and policy that a sandbox is started with.
#[derive(Clone, Debug)]
pub struct SandboxConfig {
    /// The image that the guest starts from, with its default settings.
    pub template: Template,
    /// How many vCPUs the guest has.
    pub cpus: u8,
    /// How much memory the guest has.
    pub memory_mib: u32,
    /// Boots the guest instead of restoring the template's snapshot.
    pub cold: bool,
    /// Without the jailer, a guest that subverts the VMM gains all of this user's rights.
    pub jailed: bool,
    /// Runs it on an emulated host of its own, which is slow and no security boundary.
    pub emulated: bool,
    /// The size of its disk, and the rates that it is held to.
    pub limits: Limits,
    /// What it may reach, which secrets it may use, and what its log holds.
    pub policy: Arc<Policy>,
    /// A file that gets the audit log too, up to its end or a pause. It must be missing or empty.
    pub audit_copy: Option<PathBuf>,
}

impl SandboxConfig {
    /// Makes a config with the template's own CPUs, memory and disk, and a policy that denies
    /// everything.
    pub fn of(template: Template) -> Self {
        let Settings { cpus, memory_mib, disk_size, .. } = template.settings;
        let limits = Limits { disk_size, ..Limits::default() };
        Self {
            template,
            cpus,
            memory_mib,
            cold: false,
            jailed: true,
            emulated: false,
            limits,
            policy: Arc::default(),
            audit_copy: None,
        }
    }

    /// Returns what a VM that starts from this keeps through a pause and passes on to its forks.
    pub fn vm_spec(&self, cache: &Cache) -> VmSpec {
        let Self { ref template, cpus, memory_mib, limits, emulated, .. } = *self;
        VmSpec {
            template: template.name().to_string(),
            generation: template.generation(cache),
            process: template.settings.process.clone(),
            cpus,
            memory_mib,
            limits,
            emulated,
        }
    }

    /// Returns the settings that choose among the template's snapshots.
    pub(crate) fn snapshot_key(&self) -> SnapshotKey<'_> {
        let Self { ref template, cpus, memory_mib, limits, emulated, .. } = *self;
        SnapshotKey { template, cpus, memory_mib, disk_size: limits.disk_size, emulated }
    }
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self::of(Template::default())
    }
}
