//! Writes sandboxes to folders and starts them from there: one that is paused, and a snapshot that
//! new ones start from.

use std::path::Path;
use std::sync::Arc;
use std::{error, fmt};

use anyhow::{Context, Error, Result, ensure};
use bellglass_agent_client::refresh::Identity;
use bellglass_audit::{Event, SandboxId};
use bellglass_core::limits::Limits;
use bellglass_machine::backend_for;
use bellglass_policy::Policy;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::paused::{self, AfterSave};
use tokio::task::spawn_blocking;

use super::{LaunchContext, Sandbox};
use crate::context::{InheritedState, SnapshotGuard};
use crate::supervisor::Origin;

/// Why a sandbox could not be paused, and the sandbox, which is still running.
pub struct NotPaused {
    /// The sandbox, which has lost nothing.
    pub sandbox: Box<Sandbox>,
    /// Why the pause failed.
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

/// What a saved guest is restored under. None of it is taken from the guest's folder.
pub struct RestoreOptions {
    /// Whether its VMM runs in the jailer.
    pub jailed: bool,
    /// What it may reach, and which secrets it may use.
    pub policy: Arc<Policy>,
    /// Each of these that is set replaces the limit that the guest was saved with.
    pub limits: Limits,
    /// Whether a guest that was saved on an emulated host may be restored on one.
    pub allows_emulation: bool,
}

impl Sandbox {
    /// Moves the sandbox into `folder`, which must not exist, and ends its VMM.
    ///
    /// The guest need not answer. Commands that are running lose their connections and their
    /// secrets, and run on after [`Sandbox::resume`].
    pub async fn pause(self, folder: &Path) -> Result<(), NotPaused> {
        match self.begin_pause(folder).await {
            Ok(guard) => {
                self.finish_pause(guard).await;
                Ok(())
            }
            Err(cause) => Err(NotPaused { sandbox: Box::new(self), cause }),
        }
    }

    /// Does the half of [`Sandbox::pause`] that can fail: it writes `folder`, and leaves the guest
    /// stopped. It only borrows the sandbox, so a caller that runs it as a task cannot lose that.
    pub async fn begin_pause(&self, folder: &Path) -> Result<SnapshotGuard> {
        let context = self.context();
        let written = async {
            self.limits_reached().await?;
            let (inherited, guard) = context.prepare_snapshot(Event::Pausing).await?;
            self.write(folder, inherited, AfterSave::StayPaused).await?;
            Ok(guard)
        };
        written.await.map_err(|error| context.explain(error))
    }

    /// Ends the VMM after [`Sandbox::begin_pause`], and leaves the log for whoever resumes it.
    pub async fn finish_pause(self, _guard: SnapshotGuard) {
        self.supervisor.pause().await;
        self.vm.stop().await;
    }

    /// Does what [`Sandbox::resume_under`] does, under a policy that denies everything.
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
        let limits = Limits::default();
        let options = RestoreOptions { jailed, policy, limits, allows_emulation: true };
        Self::resume_with(installation, folder, options).await
    }

    /// Does what [`Sandbox::resume_under`] does, and may also change the guest's limits.
    pub async fn resume_with(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        let resume = Self::load(installation, folder, options, Identity::Preserve);
        resume.await.with_context(|| format!("cannot resume from {}", folder.display()))
    }

    /// Writes a snapshot to `folder`, which must not exist, and runs on. `name` is for its log. As
    /// a fork is, it is refused if the guest has held a secret's real value.
    pub async fn save(&self, folder: &Path, name: &str) -> Result<()> {
        let save = async {
            let saved = Event::Saved { snapshot: name.to_owned() };
            let (inherited, _guard) = self.context().prepare_snapshot(saved).await?;
            ensure!(!inherited.has_held_value(), "it has held a secret's real value");
            self.write(folder, inherited, AfterSave::Resume).await
        };
        save.await.map_err(|error| self.context().explain(error).context("cannot save the sandbox"))
    }

    /// Starts a new sandbox, with an identity and a log of its own, from what [`Sandbox::save`]
    /// wrote.
    pub async fn start_from(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        Self::load(installation, folder, options, Identity::Regenerate).await
    }

    async fn write(&self, folder: &Path, inherited: InheritedState, then: AfterSave) -> Result<()> {
        let (home, folder) = (self.launch.installation.home.clone(), folder.to_owned());
        let (spec, freezer) = (self.launch.spec.clone(), self.freezer.clone());
        self.run_snapshot_job(move |snapshotter| {
            paused::write(&home, snapshotter, &folder, (spec, inherited), then)?;
            if then == AfterSave::StayPaused {
                freezer.note_saved();
            }
            Ok(())
        })
        .await
    }

    async fn load(
        installation: &Installation,
        folder: &Path,
        RestoreOptions { jailed, policy, limits, allows_emulation }: RestoreOptions,
        identity: Identity,
    ) -> Result<Self> {
        let (home, folder, log_policy) =
            (installation.home.clone(), folder.to_owned(), policy.clone());
        let read = move || {
            let paused = paused::read::<InheritedState>(&home, &folder)?;
            ensure!(
                allows_emulation || !paused.snapshot().spec.emulated,
                "it was saved on an emulated host, and needs `--host emulated`"
            );
            let log = match identity {
                Identity::Regenerate => None,
                Identity::Preserve => paused.inherited.reopen_log(&home, &log_policy)?,
            };
            Ok((paused, log))
        };
        let (paused, log) = spawn_blocking(read).await??;
        let (mut snapshot, inherited) = (paused.snapshot(), &paused.inherited);
        snapshot.spec.limits = limits.or(snapshot.spec.limits);
        let spec = snapshot.spec.clone();
        let launch = LaunchContext { installation: installation.clone(), spec, jailed };
        let origin = match identity {
            Identity::Regenerate => {
                Origin::Fork { id: SandboxId::random()?, parent: None, inherited }
            }
            Identity::Preserve => Origin::Pause(inherited, log.as_ref()),
        };
        let supervisor = launch.supervisor(policy, origin)?;
        let vm = backend_for(&launch.spec).restore(installation, &snapshot, jailed, identity).await;
        Self::attach(supervisor, vm, launch).await
    }
}
