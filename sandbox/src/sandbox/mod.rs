//! A microVM under oversight: all that it does is on record, and it reaches only what it is granted.

mod fork;
mod orphan;
mod saved;
mod spare;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Result;
use bellglass_audit::{EndReason, SandboxId};
use bellglass_egress::Bindings;
use bellglass_protocol::{Exec, Ready};

pub(crate) use self::orphan::Orphan;
pub use self::saved::NotPaused;
pub(crate) use self::saved::RestoreOptions;
pub(crate) use self::spare::Spare;
use crate::execution::Execution;
use crate::freezer::Freezer;
use crate::host::AnyVm;
use crate::limits::{Limit, Limits};
use crate::machine::Killer;
use crate::oversight::{Origin, Overseer, Oversight, Setting};
use crate::snapshot::{Record, Traits};
use crate::template::Settings;
use crate::{Guest, Installation, Policy, Template};

#[derive(Clone, Debug)]
pub struct SandboxConfig {
    pub template: Template,
    pub cpus: u8,
    pub memory_mib: u32,
    /// Boots the guest instead of restoring the template's snapshot.
    pub cold: bool,
    /// Without the jailer, a guest that subverts the VMM gains all of this user's rights.
    pub jailed: bool,
    /// Runs it on an emulated host of its own, which is slow and no security boundary.
    pub emulated: bool,
    pub limits: Limits,
    /// What it may reach, which secrets it may use, and what its log holds.
    pub policy: Arc<Policy>,
    /// A file that gets the audit log too, up to its end or a pause. It must be missing or empty.
    pub audit_copy: Option<PathBuf>,
}

impl SandboxConfig {
    /// With the template's own CPUs, memory and disk, and a policy that denies everything.
    pub fn of(template: Template) -> Self {
        let Settings { cpus, memory_mib, disk_size, .. } = template.settings;
        let limits = Limits { disk_size, ..Limits::default() };
        let (policy, audit_copy) = Default::default();
        let (cold, jailed, emulated) = (false, true, false);
        Self { template, cpus, memory_mib, cold, jailed, emulated, limits, policy, audit_copy }
    }
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self::of(Template::default())
    }
}

/// Dropping it ends the guest, deletes its disk and closes its log. [`Sandbox::stop`] also waits for
/// that, and for the guest's last records.
pub struct Sandbox {
    vm: AnyVm,
    overseer: Overseer,
    freezer: Freezer,
    makeup: Makeup,
    /// The addresses that the guest had for names when it started. Its log has the later ones.
    first_bindings: Bindings,
}

/// What a copy of a sandbox is started with, beside its snapshot.
#[derive(Clone)]
struct Makeup {
    installation: Installation,
    traits: Traits,
    jailed: bool,
}

impl Makeup {
    fn overseer(&self, policy: Arc<Policy>, origin: Origin) -> Result<Overseer> {
        let setting = Setting { traits: &self.traits, policy, jailed: self.jailed };
        Overseer::open(&self.installation.home, setting, origin)
    }
}

impl Sandbox {
    /// Starts a guest, and returns once it takes commands.
    ///
    /// Unless it is to start cold, the guest is a clone of the template's snapshot. If that is
    /// missing, outdated or does not restore, it is made first.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let traits = Traits::of(config, &installation.cache);
        let makeup = Makeup { installation: installation.clone(), traits, jailed: config.jailed };
        let origin = Origin::Template { cold: config.cold, copy: config.audit_copy.as_deref() };
        let overseer = makeup.overseer(config.policy.clone(), origin)?;
        Self::oversee(overseer, AnyVm::start(installation, config).await, makeup).await
    }

    /// The name of its audit log.
    pub fn id(&self) -> SandboxId {
        self.oversight().log.id()
    }

    /// Its commands and its files.
    pub fn guest(&self) -> &Guest {
        self.vm.guest()
    }

    pub(crate) fn oversight(&self) -> &Oversight {
        self.overseer.oversight()
    }

    pub(crate) fn freezer(&self) -> &Freezer {
        &self.freezer
    }

    /// Ends the VM at once, whoever is using the sandbox.
    pub(crate) fn killer(&self) -> Killer {
        self.vm.killer()
    }

    /// The sparse file that grows as the guest writes to its disk, while the sandbox exists.
    pub(crate) fn disk(&self) -> Weak<File> {
        self.vm.disk()
    }

    /// The path of the guest's disk, if something else on this machine has killed its VMM.
    pub(crate) fn disk_of_killed_vmm(&self) -> Option<PathBuf> {
        self.vm.disk_of_killed_vmm()
    }

    /// As [`Guest::exec`].
    pub async fn exec(&self, exec: Exec) -> Result<Execution> {
        self.guest().exec(exec).await
    }

    /// The limits that have slowed it down so far. Those that end a command are in its
    /// [`Events`](crate::Events).
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        self.oversight().note_limits(self.vm.limits_reached().await)
    }

    /// What the agent said when it greeted us.
    pub fn ready(&self) -> Ready {
        self.vm.ready()
    }

    /// A VMM on an emulated host has none on this machine.
    pub fn vmm_pid(&self) -> Option<u32> {
        self.vm.vmm_pid()
    }

    pub async fn stop(self) {
        // The log itself says what went wrong with it, or else lacks its end.
        let _ = self.overseer.end(EndReason::Stopped, self.vm.limits_reached()).await;
        self.vm.stop().await;
    }

    /// Fails if the log did. Unlike [`Sandbox::stop`], it does not wait for the kernel to free a
    /// native VM, which takes longer than a short command.
    pub(crate) async fn end(self, reason: EndReason) -> Result<()> {
        let ended = self.overseer.end(reason, self.vm.limits_reached()).await;
        if self.makeup.traits.emulated {
            self.vm.stop().await;
        }
        ended
    }

    /// Takes charge of a guest that has just started.
    async fn oversee(mut overseer: Overseer, vm: Result<AnyVm>, makeup: Makeup) -> Result<Self> {
        let mut vm = vm.map_err(|error| overseer.fail(error))?;
        let freezer = vm.new_freezer();
        let first_bindings = overseer.oversight().egress.bindings();
        match vm.submit_to(&mut overseer, freezer.clone()).await {
            Ok(()) => Ok(Self { vm, overseer, freezer, makeup, first_bindings }),
            Err(error) => {
                vm.stop().await;
                Err(overseer.fail(error.context("the sandbox did not start")))
            }
        }
    }

    /// Runs a job that takes a snapshot. A guest that was frozen is frozen afterwards too.
    async fn record<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Record) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let freezer = self.freezer.clone();
        let job = move |recorder: &dyn Record| {
            let outcome = job(recorder);
            // The snapshot is good even if the VMM has ended since.
            let _ = freezer.refreeze(recorder);
            outcome
        };
        self.vm.record(job).await
    }
}

/// Compiles only while a sandbox can be shared between tasks, and all that it does spawned.
const _: fn(Installation, SandboxConfig, Exec) = |ours, config, exec| {
    tokio::spawn(async move {
        let (sandbox, folder) = (Sandbox::start(&ours, &config).await?, Path::new(""));
        sandbox.exec(exec).await?;
        sandbox.limits_reached().await?;
        sandbox.fork(1).await?;
        sandbox.fork_with_secrets(1).await?;
        sandbox.pause(folder).await?;
        Sandbox::resume(&ours, folder, true).await?.stop().await;
        let resumed = Sandbox::resume_under(&ours, folder, true, config.policy).await?;
        resumed.end(EndReason::Stopped).await
    });
};
