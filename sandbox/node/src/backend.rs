//! Carries out the steps that a sandbox's owner asks for, on real VMs, folders and rows.
//!
//! `bellglass-lifecycle` decides their order, and its [`Backend`] trait describes each. A failure
//! of the host's is logged here, as it becomes a [`ServiceError`].

use std::fs::{self, File};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bellglass_audit::Timestamp;
use bellglass_core::{ResumeOptions, SaveMode, report};
use bellglass_lifecycle::{Backend, BoxFuture, Event, Guard, PauseCause, ResumeCause};
use bellglass_machine::FreezeReason;
use bellglass_mounts::Mount;
use bellglass_policy::Policy;
use bellglass_sandbox::{Orphan, RestoreOptions, Sandbox, SnapshotGuard};
use bellglass_telemetry::metrics::METRICS;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::database::{Creation, Project};
use crate::disk::{self, Asker};
use crate::error::{ServiceError, ServiceResult};
use crate::grants::LogSettings;
use crate::node::Node;
use crate::record::SandboxRecord;
use crate::running::{History, OwnedGuest, RunningSandbox};
use crate::templates::catalog::{check_maximums, check_shape, own_build};
use crate::util::random_hex;
use crate::{announce, bases, idle, leftovers, mounts, quarantine};

/// How many random bytes end the name of a paused folder that is being deleted.
pub const DISCARD_SUFFIX_LEN: usize = 4;

/// The node, as the owner of one sandbox sees it.
#[derive(Clone)]
pub struct NodeBackend {
    node: Arc<Node>,
    pub id: String,
    pub project: String,
    /// How many bytes of the host's disk the sandbox took when it was last measured.
    pub disk_use: Arc<AtomicU64>,
    /// The idempotent request that is making the sandbox, which is stored with its first record.
    creation: Option<Creation>,
}

/// What a resume has been granted.
pub struct ResumePlan {
    options: RestoreOptions,
    mounts: Vec<Mount>,
    /// Whom the files of those appear to belong to.
    user: Option<String>,
    saved_bytes: u64,
    vm_number: u64,
    _turn_and_space: Guard,
}

impl NodeBackend {
    /// Makes the back end of the sandbox `id`, whose use of the disk then counts for `project`.
    pub fn new(node: &Arc<Node>, id: String, project: String, creation: Option<Creation>) -> Self {
        let disk_use = node.disk.track_sandbox(&project);
        Self { node: node.clone(), id, project, disk_use, creation }
    }

    /// Runs short blocking work on the store thread.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> ServiceResult<T> + Send + 'static,
    ) -> ServiceResult<T> {
        let this = self.clone();
        self.node.blocking(move |_| work(&this)).await
    }

    /// Runs blocking work that may take long on a thread of its own.
    async fn slowly<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        spawn_blocking(move || work(&this)).await?
    }

    /// Reads the sandbox's project. It blocks.
    fn read_project(&self) -> Result<Project> {
        self.node.database.project(&self.project)?.context("the sandbox's project is gone")
    }

    /// Returns the project, and the policy that the sandbox comes back with.
    async fn policy_on_return(
        &self,
        record: &Arc<SandboxRecord>,
        is_asked_for: bool,
    ) -> Result<(Project, Policy)> {
        let this = self.clone();
        let project = self.node.try_blocking(move |_| this.read_project()).await?;
        self.node.policies.refresh(&project).await;
        let record = record.clone();
        let choose = move |node: &Arc<Node>| {
            let policy = if is_asked_for {
                node.policies.on_return(&project, &record.network)?
            } else {
                node.policies.on_unasked_return(
                    &project,
                    &record.network,
                    record.log_settings.as_ref(),
                )?
            };
            Ok((project, policy))
        };
        self.node.try_blocking(choose).await
    }

    fn store_new(&self, sandbox: &Sandbox, record: &SandboxRecord) -> Result<()> {
        let database = &self.node.database;
        database.note_log(sandbox.id(), &self.id, &self.project)?;
        database.put_sandbox(&self.id, &self.project, record)?;
        if let Some(creation) = &self.creation {
            database.put_creation(&self.project, creation, &self.id)?;
        }
        // This comes last, so that an adoptable VM always has a record.
        sandbox.allow_adoption(record.vm_number)
    }

    /// Renames the paused folder away, which needs no free space, and starts to delete it.
    fn begin_deletion(&self) -> Result<BoxFuture<()>> {
        let suffix = random_hex::<DISCARD_SUFFIX_LEN>()?;
        let discarded = self.node.paused_folder(&format!("{}.{suffix}", self.id));
        match fs::rename(self.node.paused_folder(&self.id), &discarded) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Box::pin(async {})),
            renamed => renamed.context("cannot delete a paused sandbox's folder")?,
        }
        let parent = self.node.paused_folders();
        let deletion = spawn_blocking(move || {
            let synced = File::open(parent).and_then(|parent| parent.sync_all());
            let deleted = synced.and_then(|()| fs::remove_dir_all(discarded));
            let _ = deleted.context("cannot delete a paused folder").inspect_err(report::error);
        });
        Ok(Box::pin(async move { drop(deletion.await) }))
    }
}

/// Takes a guest back from its owner. A job that has broken its promise and kept the guest only
/// delays the clearing up, since the VM is then ended under it.
fn into_sandbox(vm: Arc<OwnedGuest>) -> Option<Sandbox> {
    match Arc::try_unwrap(vm) {
        Ok(vm) => Some(vm.sandbox),
        Err(shared) => {
            shared.sandbox.killer().kill();
            None
        }
    }
}

impl Backend for NodeBackend {
    type Record = SandboxRecord;
    type Vm = OwnedGuest;
    type Live = Arc<RunningSandbox>;
    type Orphan = Orphan;
    type Saved = SnapshotGuard;
    type ResumePlan = ResumePlan;
    type Error = ServiceError;

    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn max_lifetime(&self) -> Duration {
        self.node.options.max_lifetime
    }

    fn announce(&self, event: Event<ServiceError>) {
        announce::event(&self.id, &self.project, event);
    }

    fn is_draining(&self) -> bool {
        self.node.is_draining()
    }

    fn shutdown_guard(&self) -> ServiceResult<Guard> {
        self.node.shutdown_guard()
    }

    async fn register(
        &self,
        vm: &Arc<OwnedGuest>,
        record: &Arc<SandboxRecord>,
    ) -> ServiceResult<()> {
        let vm = vm.clone();
        let record = record.clone();
        self.blocking(move |this| {
            if let Err(error) = this.store_new(&vm.sandbox, &record) {
                // The next daemon clears away what cannot be removed now.
                let _ = this.node.database.forget_creation_of(&this.project, &this.id);
                let _ = this.node.database.remove_sandbox(&this.id);
                return Err(error.into());
            }
            this.node.otlp.follow(vm.sandbox.id());
            Ok(())
        })
        .await
    }

    async fn write_record(&self, record: &Arc<SandboxRecord>) -> ServiceResult<()> {
        let record = record.clone();
        self.blocking(move |this| {
            Ok(this.node.database.put_sandbox(&this.id, &this.project, &*record)?)
        })
        .await
    }

    async fn sync_record(&self) -> ServiceResult<()> {
        Ok(self.node.database.sync().await?)
    }

    async fn remove_record(&self) {
        self.disk_use.store(0, Ordering::Relaxed);
        let _ = self.blocking(|this| Ok(this.node.database.remove_sandbox(&this.id)?)).await;
    }

    async fn discard_folder(&self) -> ServiceResult<BoxFuture<()>> {
        self.blocking(|this| Ok(this.begin_deletion()?)).await
    }

    /// Retention is counted from a log's last record, so a log without one would never be deleted.
    async fn end_paused_log(&self) {
        let ended = self.slowly(|this| {
            let store = this.node.installation.home.audit_logs()?;
            let log = this.node.database.newest_log(&this.id)?;
            this.node.disk.count_ended_log(&this.project, store.size_on_disk(log));
            store.end_if_paused(log)?;
            this.node.otlp.follow(log);
            Ok(())
        });
        let _ = ended.await.inspect_err(report::error);
    }

    fn begin_service(&self, vm: &OwnedGuest) {
        let commands = vm.live.commands.clone();
        // The conversion logs a failure, and the first request for a command tries again.
        tokio::spawn(async move { commands.inherit().await.map_err(ServiceError::from) });
    }

    fn live(&self, vm: &OwnedGuest) -> Arc<RunningSandbox> {
        vm.live.clone()
    }

    fn has_exited(&self, vm: &OwnedGuest) -> bool {
        vm.live.guest.exit_watch.has_exited()
    }

    async fn wait_for_exit(&self, vm: &OwnedGuest) {
        vm.live.guest.exit_watch.wait().await;
    }

    fn wait_until_idle(&self, vm: &OwnedGuest) -> BoxFuture<()> {
        let (live, limit) = (vm.live.clone(), self.node.options.idle_limit);
        Box::pin(async move { idle::wait(&live, limit).await })
    }

    fn is_idle(&self, vm: &OwnedGuest) -> bool {
        vm.live.idle_since().elapsed() >= self.node.options.idle_limit
    }

    fn note_use(&self, vm: &OwnedGuest) {
        vm.live.note_use();
    }

    fn is_frozen(&self, vm: &OwnedGuest) -> bool {
        vm.live.freezer.is_frozen_for(FreezeReason::PauseFailed)
    }

    async fn freeze(&self, vm: &OwnedGuest) {
        let _ = vm.live.freezer.freeze(FreezeReason::PauseFailed).await.inspect_err(report::error);
    }

    async fn thaw(&self, vm: &OwnedGuest) -> ServiceResult<()> {
        Ok(vm.live.freezer.thaw(FreezeReason::PauseFailed).await?)
    }

    async fn prepare_pause(
        &self,
        vm: &OwnedGuest,
        cause: PauseCause,
        mode: SaveMode,
    ) -> ServiceResult<Guard> {
        let turn = tokio::select! {
            turn = self.node.admission.queue_pause(&self.project) => turn,
            () = self.wait_for_exit(vm) => return Err(ServiceError::Gone),
        };
        let live = vm.live.clone();
        let space = self.blocking(move |this| {
            let bytes = live.room_to_save(this.node.options.backend.profile(), mode);
            match cause {
                PauseCause::Request => {
                    this.node.disk.claim(Asker::Client(&this.read_project()?), bytes)
                }
                _ => this.node.disk.claim(Asker::Daemon, bytes),
            }
        });
        let space = space.await?;
        Ok(Box::new((turn, space)))
    }

    async fn save(&self, vm: &OwnedGuest, mode: SaveMode) -> ServiceResult<SnapshotGuard> {
        let began = Instant::now();
        let store = bases::store_for(&vm.sandbox, &self.project);
        let saved = vm.sandbox.begin_pause(&self.node.paused_folder(&self.id), store, mode).await;
        let saved = saved.map_err(|error| ServiceError::not_saved(&error))?;
        METRICS.pause_duration.observe(began.elapsed().as_secs_f64());
        Ok(saved)
    }

    async fn release_saved(&self, vm: Arc<OwnedGuest>, saved: SnapshotGuard) {
        let live = vm.live.clone();
        if let Some(sandbox) = into_sandbox(vm) {
            sandbox.finish_pause(saved).await;
        }
        live.guest.end();
        let measure = self.blocking(move |this| {
            let folder = disk::size_of_folder(&this.node.paused_folder(&this.id));
            this.disk_use.store(folder + live.context().log.len(), Ordering::Relaxed);
            Ok(())
        });
        let _ = measure.await;
    }

    async fn reserve_compute(
        &self,
        record: &SandboxRecord,
        options: ResumeOptions,
    ) -> ServiceResult<Guard> {
        let project = self.blocking(|this| Ok(this.read_project()?)).await?;
        let cpus = options.cpus.unwrap_or(record.cpus);
        let memory_mib = options.memory_mib.unwrap_or(record.memory_mib);
        if (cpus, memory_mib) != (record.cpus, record.memory_mib) {
            if !options.reboot && record.schedule.pause_mode == SaveMode::Full {
                return Err(ServiceError::invalid(format!(
                    "the sandbox was paused with {} vCPUs and {} MiB of memory, and only a reboot \
                     can change that",
                    record.cpus, record.memory_mib
                )));
            }
            check_shape(&project, Some(cpus), Some(memory_mib))?;
            let (owner, template) = (project.clone(), record.template.clone());
            let within_maximums =
                self.node.blocking(move |node| match own_build(node, &owner, &template)? {
                    Some(build) => check_maximums(&build.shape, options.cpus, options.memory_mib),
                    None => Ok(()),
                });
            within_maximums.await?;
        }
        self.node.reserve_compute(&project, cpus, memory_mib)
    }

    async fn background_turn(&self) -> Guard {
        Box::new(self.node.background_resumes.clone().acquire_owned().await)
    }

    async fn plan_resume(
        &self,
        record: &Arc<SandboxRecord>,
        cause: ResumeCause,
        resume: ResumeOptions,
    ) -> ServiceResult<ResumePlan> {
        let is_asked_for = matches!(cause, ResumeCause::Request | ResumeCause::Traffic);
        let (project, policy) = self.policy_on_return(record, is_asked_for).await?;
        let turn = self.node.admission.queue(&self.project).await?;
        // A resume copies the disk, and frees more than that. So a project's cap never stops one.
        let claim = self.blocking(move |this| {
            let bytes = disk::size_of_saved_guest(&this.node.paused_folder(&this.id));
            // A reboot saves the guest once more on its way.
            let copies = if resume.reboot { 3 } else { 1 };
            Ok((bytes, this.node.disk.claim(Asker::Daemon, copies * bytes)?))
        });
        let (saved_bytes, space) = claim.await?;
        Ok(ResumePlan {
            options: RestoreOptions {
                resume,
                ..self.node.restore_options(&project, policy.into())
            },
            mounts: mounts::for_start(&self.node, &self.project, record).await?,
            user: record.user.clone(),
            saved_bytes,
            // The time sets it apart from the VM of a resume that crashed before its record was written.
            vm_number: Timestamp::now().0.max(record.vm_number + 1),
            _turn_and_space: Box::new((turn, space)),
        })
    }

    async fn restore(&self, plan: ResumePlan) -> ServiceResult<OwnedGuest> {
        let began = Instant::now();
        let folder = self.node.paused_folder(&self.id);
        let sandbox = Sandbox::resume_with(&self.node.installation, &folder, plan.options).await;
        let sandbox = sandbox.map_err(|error| ServiceError::internal(&error))?;
        let vm_number = plan.vm_number;
        let mounted = sandbox.set_mounts(&plan.mounts, plan.user.as_deref()).await;
        mounted.map_err(|error| mounts::not_mounted(&error))?;
        let note = self.blocking(move |this| {
            let log = sandbox.id();
            this.node.database.note_log(log, &this.id, &this.project)?;
            sandbox.allow_adoption(vm_number)?;
            this.node.otlp.follow(log);
            if log.to_string() != this.id {
                tracing::warn!(event = "new_log", sandbox = this.id, %log);
            }
            Ok(sandbox)
        });
        let sandbox = note.await?;
        METRICS.resume_duration.observe(began.elapsed().as_secs_f64());
        Ok(OwnedGuest { vm_number, ..OwnedGuest::new(sandbox, History::Saved(plan.saved_bytes)) })
    }

    fn note_restored(&self, vm: &OwnedGuest, record: &mut SandboxRecord) {
        record.log_settings = Some(LogSettings::of(&vm.live.context().policy()));
        record.vm_number = vm.vm_number;
        record.cpus = vm.sandbox.spec().cpus;
        record.memory_mib = vm.sandbox.spec().memory_mib;
    }

    async fn adopt(
        &self,
        orphan: &Orphan,
        record: &Arc<SandboxRecord>,
    ) -> ServiceResult<OwnedGuest> {
        let adoption = async {
            let (_, policy) = self.policy_on_return(record, false).await?;
            orphan.adopt(&self.node.installation, &self.node.options.backend, policy.into()).await
        };
        match adoption.await {
            Ok(sandbox) => {
                let node = self.node.clone();
                let log = sandbox.id();
                spawn_blocking(move || node.otlp.follow(log));
                mounts::after_adoption(&self.node, &self.project, record, &sandbox).await;
                Ok(OwnedGuest::new(sandbox, History::Used))
            }
            Err(_) if !orphan.jail.has_vmm() => Err(ServiceError::Gone),
            Err(error) => {
                orphan.jail.freeze();
                Err(ServiceError::internal(&error.context(format!("cannot adopt {}", self.id))))
            }
        }
    }

    fn is_alive(&self, orphan: &Orphan) -> bool {
        orphan.jail.has_vmm()
    }

    async fn forget_lost(&self, orphan: &Arc<Orphan>, record: &Arc<SandboxRecord>) {
        let orphan = orphan.clone();
        let record = record.clone();
        let forgotten = self.slowly(move |this| {
            leftovers::close_log(&this.node, orphan.log());
            leftovers::forget(
                &this.node,
                &this.id,
                &this.project,
                &record.schedule,
                Some(&orphan.jail),
            );
            Ok(())
        });
        let _ = forgotten.await.inspect_err(report::error);
    }

    async fn destroy_orphan(&self, orphan: &Orphan) -> ServiceResult<()> {
        let jail = orphan.jail.clone();
        let log = orphan.log();
        let destroyed = self.slowly(move |this| {
            jail.destroy()?;
            leftovers::close_log(&this.node, log);
            Ok(())
        });
        Ok(destroyed.await?)
    }

    async fn salvage_disk(&self, vm: &OwnedGuest) {
        let Some(disk) = vm.sandbox.disk_of_killed_vmm() else { return };
        let set_aside = self.blocking(move |this| {
            let why = anyhow!("it is the disk of {}, whose VMM was killed", this.id);
            Ok(quarantine::set_aside_as(&this.node.installation.home, &disk, &this.id, &why))
        });
        let _ = set_aside.await;
    }

    fn kill_vm(&self, vm: &OwnedGuest) {
        vm.sandbox.killer().kill();
    }

    async fn stop(&self, vm: Arc<OwnedGuest>) {
        let live = vm.live.clone();
        live.guest.end();
        if let Some(sandbox) = into_sandbox(vm) {
            sandbox.stop().await;
        }
        self.node.disk.count_ended_log(&self.project, live.context().log.len());
    }
}
