//! Starts sandboxes from the folders that `saved` writes. A guest whose memory was saved carries on
//! where it was, unless a reboot is asked for. Any other boots from its disk.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_agent_client::refresh::Identity;
use bellglass_audit::{Event, SandboxId};
use bellglass_core::limits::Limits;
use bellglass_core::{ResumeOptions, SaveMode, in_place, report};
use bellglass_machine::{VmBackend, backend_for};
use bellglass_policy::Policy;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{BaseStore, paused};
use bellglass_storage::template::Service;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::saved::DiskNotFrozen;
use super::{LaunchContext, Sandbox};
use crate::context::InheritedState;
use crate::origin::Origin;
use crate::positions::LoggedOutput;
use crate::service;

/// How long a reboot waits for a built-in service, which goes on starting afterwards.
const SERVICE_PATIENCE: Duration = Duration::from_secs(30);

/// What a saved guest is restored under. None of it is taken from the guest's folder.
#[derive(Clone)]
pub struct RestoreOptions {
    /// The host that runs it.
    pub backend: Arc<dyn VmBackend>,
    /// What it may reach, and which secrets it may use.
    pub policy: Arc<Policy>,
    /// Each of these that is set replaces the limit that the guest was saved with.
    pub limits: Limits,
    /// Whether it reboots, and with which size.
    pub resume: ResumeOptions,
}

impl Sandbox {
    /// Does what [`Sandbox::resume_under`] does, under a policy that denies everything.
    pub async fn resume(installation: &Installation, folder: &Path, jailed: bool) -> Result<Self> {
        Self::resume_under(installation, folder, jailed, Arc::default()).await
    }

    /// Carries on from a folder that [`Sandbox::pause`] wrote, under the same identity and on the
    /// same kind of host. The policy is never taken from the folder, which would let an old grant
    /// outlive its withdrawal. Nor are its mounts, which are unmounted.
    ///
    /// The folder is only read. It may then be deleted, but its files must not be written to.
    pub async fn resume_under(
        installation: &Installation,
        folder: &Path,
        jailed: bool,
        policy: Arc<Policy>,
    ) -> Result<Self> {
        // This back end takes a guest from either kind of host.
        let backend = backend_for(true, jailed);
        let (limits, resume) = (Limits::default(), ResumeOptions::default());
        let options = RestoreOptions { backend, policy, limits, resume };
        let sandbox = Self::resume_with(installation, folder, options).await?;
        sandbox.set_mounts(&[], None).await.map(|()| sandbox)
    }

    /// Does what [`Sandbox::resume_under`] does, and may also change the guest's limits or reboot it.
    ///
    /// It leaves the guest's mounts in place. Programs that use them wait for [`Sandbox::set_mounts`].
    pub async fn resume_with(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        let resumed = if options.resume.reboot {
            Box::pin(Self::reboot(installation, folder, options)).await
        } else {
            Self::load(installation, folder, options, Identity::Preserve).await
        };
        resumed.with_context(|| format!("cannot resume from {}", folder.display()))
    }

    /// Starts a new sandbox, with an identity and a log of its own, from what [`Sandbox::save`]
    /// wrote. Its mounts are as after [`Sandbox::resume_with`].
    pub async fn start_from(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        Self::load(installation, folder, options, Identity::Regenerate).await
    }

    /// Boots a paused guest from its disk.
    ///
    /// A guest's file system has no journal, so a disk that was saved beside memory may not be whole
    /// without it. Such a guest is therefore first restored, and asked to write everything out. Only
    /// if it cannot do that is its disk used as it is.
    async fn reboot(
        installation: &Installation,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Self> {
        let load = |folder, options| Self::load(installation, folder, options, Identity::Preserve);
        if in_place(|| paused::mode_of::<InheritedState>(folder))? == SaveMode::Filesystem {
            return load(folder.to_owned(), options).await;
        }
        let scratch = in_place(|| installation.home.create_run_dir())?;
        let as_saved = RestoreOptions { resume: ResumeOptions::default(), ..options.clone() };
        let restored = match load(folder.to_owned(), as_saved).await {
            Ok(restored) => restored,
            Err(error) => {
                report::error(&error.context("a guest reboots without its unwritten data"));
                return load(folder.to_owned(), options).await;
            }
        };
        let flushed = scratch.path().join("flushed");
        let guard = match restored
            .begin_pause(&flushed, BaseStore::OwnFolder, SaveMode::Filesystem)
            .await
        {
            Err(error) if error.is::<DiskNotFrozen>() => {
                restored.begin_pause(&flushed, BaseStore::OwnFolder, SaveMode::Full).await?
            }
            guard => guard?,
        };
        restored.finish_pause(guard).await;
        load(flushed, options).await
    }

    async fn load(
        installation: &Installation,
        folder: impl AsRef<Path>,
        RestoreOptions { backend, policy, limits, resume }: RestoreOptions,
        identity: Identity,
    ) -> Result<Self> {
        let home = installation.home.clone();
        let folder = folder.as_ref().to_owned();
        let log_policy = policy.clone();
        let checker = backend.clone();
        let read = move || {
            let mut paused = paused::read::<InheritedState>(&home, &folder)?;
            let saved = paused.snapshot().spec;
            checker.check_saved(&saved)?;
            let boots = resume.reboot || paused.mode == SaveMode::Filesystem;
            let keeps_size = resume.cpus.is_none_or(|cpus| cpus == saved.cpus)
                && resume.memory_mib.is_none_or(|memory_mib| memory_mib == saved.memory_mib);
            ensure!(boots || keeps_size, "only a reboot can change a guest's vCPUs or memory");
            if boots {
                // A new agent counts its events and its commands from the start.
                paused.inherited.guest_events = 0;
                paused.inherited.logged = LoggedOutput::default();
            }
            let log = match identity {
                Identity::Regenerate => None,
                Identity::Preserve => paused.inherited.reopen_log(&home, &log_policy)?,
            };
            Ok((paused, log, boots))
        };
        let (paused, log, boots) = spawn_blocking(read).await??;
        let (mut snapshot, inherited) = (paused.snapshot(), &paused.inherited);
        let spec = &mut snapshot.spec;
        spec.limits = limits.or(spec.limits);
        spec.cpus = resume.cpus.unwrap_or(spec.cpus);
        spec.memory_mib = resume.memory_mib.unwrap_or(spec.memory_mib);
        let launch =
            LaunchContext { installation: installation.clone(), spec: spec.clone(), backend };
        let origin = match identity {
            Identity::Regenerate => {
                Origin::Fork { id: SandboxId::random()?, parent: None, inherited }
            }
            Identity::Preserve => Origin::Pause(inherited, log.as_ref()),
        };
        let supervisor = launch.supervisor(policy, origin)?;
        if !boots {
            let vm =
                launch.backend.restore(installation, &snapshot, SaveMode::Full, identity).await;
            return Self::attach(supervisor, vm, launch).await;
        }

        let (cpus, memory_mib) = (launch.spec.cpus, launch.spec.memory_mib);
        let vm = match supervisor.context().log.write(Event::Rebooted { cpus, memory_mib }) {
            Ok(_) => {
                launch
                    .backend
                    .restore(installation, &snapshot, SaveMode::Filesystem, identity)
                    .await
            }
            Err(refusal) => Err(refusal.into()),
        };
        let sandbox = Self::attach(supervisor, vm, launch).await?;
        if sandbox.launch.spec.has_interpreter {
            sandbox.start_built_in(Service::interpreter()).await;
        }
        if sandbox.launch.spec.has_docker {
            sandbox.start_built_in(Service::docker()).await;
        }
        Ok(sandbox)
    }

    /// Starts a built-in service after a reboot. That is on record, since the guest may have changed
    /// the service's files, and for the same reason a failure does not fail the reboot.
    async fn start_built_in(&self, built_in: Service) {
        let guest = self.guest.clone();
        let starting = tokio::spawn(async move { service::start(&built_in, &guest).await });
        let _ = timeout(SERVICE_PATIENCE, starting).await;
    }
}
