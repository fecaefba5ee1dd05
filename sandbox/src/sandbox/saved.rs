//! Sandboxes in folders: one that is paused, and a snapshot that new ones start from.

use std::path::Path;
use std::sync::Arc;
use std::{error, fmt};

use anyhow::{Context, Error, Result, ensure};
use bellglass_audit::{Event, SandboxId};
use tokio::task::spawn_blocking;

use super::{Makeup, Sandbox};
use crate::host::AnyVm;
use crate::limits::Limits;
use crate::oversight::{Heritage, Origin};
use crate::refresh::Persona;
use crate::snapshot::paused::{self, Then};
use crate::{Installation, Policy};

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

/// What a saved guest is restored under. None of it is taken from the guest's folder.
pub(crate) struct RestoreOptions {
    pub jailed: bool,
    pub policy: Arc<Policy>,
    /// Each of these that is set replaces the limit that the guest was saved with.
    pub limits: Limits,
    /// Whether a guest that was saved on an emulated host may be restored on one.
    pub allows_emulation: bool,
}

impl Sandbox {
    /// Moves the sandbox into `folder`, which must not exist, and ends its VMM.
    ///
    /// The guest need not answer. Commands that are running lose their connections and their secrets, and run on after
    /// [`Sandbox::resume`].
    pub async fn pause(self, folder: &Path) -> Result<(), NotPaused> {
        let oversight = self.oversight();
        let written = async {
            self.limits_reached().await?;
            let (heritage, held) = oversight.bequeath(Event::Pausing).await?;
            self.write(folder, heritage, Then::Stay).await?;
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
        let limits = Limits::default();
        let options = RestoreOptions { jailed, policy, limits, allows_emulation: true };
        Self::resume_with(installation, folder, options).await
    }

    pub(crate) async fn resume_with(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        let resume = Self::load(installation, folder, options, Persona::Kept);
        resume.await.with_context(|| format!("cannot resume from {}", folder.display()))
    }

    /// Writes a snapshot to `folder`, which must not exist, and runs on. `name` is for its log. As
    /// a fork is, it is refused if the guest has held a secret's real value.
    pub(crate) async fn save(&self, folder: &Path, name: &str) -> Result<()> {
        let save = async {
            let saved = Event::Saved { snapshot: name.to_owned() };
            let (heritage, _held) = self.oversight().bequeath(saved).await?;
            ensure!(!heritage.has_held_value(), "it has held a secret's real value");
            self.write(folder, heritage, Then::RunOn).await
        };
        save.await
            .map_err(|error| self.oversight().explain(error).context("cannot save the sandbox"))
    }

    /// A new sandbox, with an identity and a log of its own, from what [`Sandbox::save`] wrote.
    pub(crate) async fn start_from(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        Self::load(installation, folder, options, Persona::New).await
    }

    async fn write(&self, folder: &Path, heritage: Heritage, then: Then) -> Result<()> {
        let (home, folder) = (self.makeup.installation.home.clone(), folder.to_owned());
        let (traits, freezer) = (self.makeup.traits.clone(), self.freezer.clone());
        self.record(move |recorder| {
            paused::write(&home, recorder, &folder, (traits, heritage), then)?;
            if then == Then::Stay {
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
        persona: Persona,
    ) -> Result<Self> {
        let (home, folder, terms) = (installation.home.clone(), folder.to_owned(), policy.clone());
        let read = move || {
            let paused = paused::read(&home, &folder)?;
            ensure!(
                allows_emulation || !paused.snapshot().traits.emulated,
                "it was saved on an emulated host, and needs `--host emulated`"
            );
            let log = match persona {
                Persona::New => None,
                Persona::Kept => paused.heritage.reopen_log(&home, &terms)?,
            };
            Ok((paused, log))
        };
        let (paused, log) = spawn_blocking(read).await??;
        let (mut snapshot, heritage) = (paused.snapshot(), &paused.heritage);
        snapshot.traits.limits = limits.or(snapshot.traits.limits);
        let traits = snapshot.traits.clone();
        let makeup = Makeup { installation: installation.clone(), traits, jailed };
        let origin = match persona {
            Persona::New => Origin::Fork { id: SandboxId::random()?, parent: None, heritage },
            Persona::Kept => Origin::Pause(heritage, log.as_ref()),
        };
        let overseer = makeup.overseer(policy, origin)?;
        let vm = AnyVm::restore(installation, &snapshot, jailed, persona).await;
        Self::oversee(overseer, vm, makeup).await
    }
}
