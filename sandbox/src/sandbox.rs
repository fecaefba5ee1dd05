//! A microVM under oversight: all that it does is on record, and it reaches only what it is granted.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{error, fmt, thread};

use anyhow::{Context, Error, Result, ensure};
use bellglass_audit::{EndReason, Event, SandboxId};
use bellglass_protocol::{Exec, Ready};
use tokio::task::JoinSet;

use crate::execution::Execution;
use crate::host::AnyVm;
use crate::limits::{Limit, Limits};
use crate::oversight::{Heritage, Origin, Overseer, Oversight, Setting};
use crate::refresh::Persona;
use crate::run_dir::RunDir;
use crate::snapshot::{Snapshot, Traits, paused};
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
    makeup: Makeup,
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

/// Why a sandbox could not be paused, and the sandbox, which is still running.
pub struct NotPaused {
    pub sandbox: Box<Sandbox>,
    pub cause: Error,
}

impl fmt::Display for NotPaused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot pause the sandbox: {:#}", self.cause)
    }
}

impl fmt::Debug for NotPaused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl error::Error for NotPaused {}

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

    /// Moves the sandbox into `folder`, which must not exist, and ends its VMM.
    ///
    /// Commands that are running lose their connections and their secrets, and run on after
    /// [`Sandbox::resume`].
    pub async fn pause(self, folder: &Path) -> Result<(), NotPaused> {
        let oversight = self.oversight();
        let written = async {
            self.limits_reached().await?;
            let (heritage, held) = oversight.bequeath(Event::Pausing).await?;
            let (folder, traits) = (folder.to_owned(), self.makeup.traits.clone());
            self.vm
                .record(move |recorder| paused::write(recorder, &folder, traits, heritage))
                .await?;
            Ok(held)
        };
        match written.await {
            Ok(_held_to_the_end) => {
                self.overseer.pause().await;
                self.vm.stop().await;
                Ok(())
            }
            Err(cause) => {
                let cause = oversight.explain(cause);
                Err(NotPaused { sandbox: Box::new(self), cause })
            }
        }
    }

    /// As [`Sandbox::resume_under`] a policy that denies everything.
    pub async fn resume(installation: &Installation, folder: &Path, jailed: bool) -> Result<Self> {
        Self::resume_under(installation, folder, jailed, Arc::default()).await
    }

    /// Carries on from a folder that [`Sandbox::pause`] wrote, under the same identity and on the
    /// same kind of host. The policy is never taken from the folder, which would let an old grant
    /// outlive its withdrawal.
    ///
    /// The folder is only read. It may then be deleted, but its files must not be written to.
    pub async fn resume_under(
        installation: &Installation,
        folder: &Path,
        jailed: bool,
        policy: Arc<Policy>,
    ) -> Result<Self> {
        let resume = async {
            let paused = paused::read(&installation.home, folder).await?;
            let snapshot = paused.snapshot();
            let traits = snapshot.traits.clone();
            let makeup = Makeup { installation: installation.clone(), traits, jailed };
            let overseer = makeup.overseer(policy, Origin::Pause(&paused.heritage))?;
            let vm = AnyVm::restore(installation, &snapshot, jailed, Persona::Kept).await;
            Self::oversee(overseer, vm, makeup).await
        };
        resume.await.with_context(|| format!("cannot resume from {}", folder.display()))
    }

    /// Makes `count` copies of the sandbox as it is at one instant, each with its own identity and
    /// log, and with this one's policy. It is refused if the guest has held a secret's real value.
    ///
    /// This one runs on with its connections, also after a failure, which leaves no child.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>> {
        self.copy(count, false).await
    }

    /// As [`Sandbox::fork`], for a caller who accepts that each child may hold those values too.
    pub async fn fork_with_secrets(&self, count: usize) -> Result<Vec<Self>> {
        self.copy(count, true).await
    }

    async fn copy(&self, count: usize, insists: bool) -> Result<Vec<Self>> {
        let parent = self.oversight();
        let fork = async {
            ensure!(
                insists || !parent.has_held_value(),
                "it has held a secret's real value, which its memory may still hold; \
                 use a placeholder, or insist"
            );
            let ids = (0..count).map(|_| SandboxId::random()).collect::<Result<Vec<_>, _>>()?;
            let folder = RunDir::create(&self.makeup.installation.home)?;
            let (heritage, held) = parent.bequeath(Event::Forked { children: ids.clone() }).await?;
            ensure!(
                insists || !heritage.has_held_value(),
                "it has just been given a secret's real value"
            );
            let folder = self.vm.record(|recorder| {
                recorder.copy_and_run_on(folder.path())?;
                recorder.add_image(folder.path())?;
                Ok(folder)
            });
            let folder = folder.await?;
            drop(held);

            let mut starting = JoinSet::new();
            let children = self.raise(&ids, &heritage, Arc::new(folder), &mut starting).await;
            starting.shutdown().await;
            children
        };
        fork.await.map_err(|error| parent.explain(error).context("cannot fork the sandbox"))
    }

    /// Starts a child for each id, from the snapshot in `folder`. A failure leaves some `starting`.
    async fn raise(
        &self,
        ids: &[SandboxId],
        heritage: &Heritage,
        folder: Arc<RunDir>,
        starting: &mut JoinSet<Result<Self>>,
    ) -> Result<Vec<Self>> {
        // Many more would starve one another past their time limits.
        let at_once = 2 * thread::available_parallelism().map_or(1, NonZero::get);
        let (parent, mut unborn, mut children) = (self.oversight(), ids.iter(), Vec::new());
        loop {
            for &id in unborn.by_ref().take(at_once - starting.len()) {
                let (makeup, folder) = (self.makeup.clone(), folder.clone());
                let origin = Origin::Fork { id, parent, heritage };
                let overseer = makeup.overseer(parent.policy.clone(), origin)?;
                starting.spawn(async move {
                    let Makeup { installation, traits, jailed } = &makeup;
                    let snapshot = Snapshot::with_own_image(folder.path(), traits.clone());
                    let vm = AnyVm::restore(installation, &snapshot, *jailed, Persona::New).await;
                    Self::oversee(overseer, vm, makeup).await
                });
            }
            let Some(child) = starting.join_next().await else { break };
            children.push(child??);
        }
        children.sort_by_cached_key(|child| ids.iter().position(|id| *id == child.id()));
        Ok(children)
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

    async fn oversee(mut overseer: Overseer, vm: Result<AnyVm>, makeup: Makeup) -> Result<Self> {
        let mut vm = vm.map_err(|error| overseer.fail(error))?;
        match vm.submit_to(&mut overseer).await {
            Ok(()) => Ok(Self { vm, overseer, makeup }),
            Err(error) => {
                vm.stop().await;
                Err(overseer.fail(error.context("the sandbox did not start")))
            }
        }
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
