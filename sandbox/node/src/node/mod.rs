//! Every sandbox of the daemon's, and each change of its state.
//!
//! A sandbox is paused if its folder exists, which arrives and leaves by one rename. So after a crash
//! the disk alone says which of the database's sandboxes can still be resumed.

mod create;
mod drain;
mod end;
mod pause;
mod recovery;
mod resume;
mod tokens;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use bellglass_core::report;
use bellglass_policy::Policy;
use bellglass_sandbox::{RestoreOptions, Sandbox};
use bellglass_setup::Installation;
use hyper::StatusCode;
use serde_json::json;
use tokio::sync::{RwLock, Semaphore};
use tokio::task::spawn_blocking;

pub use self::create::SandboxSource;
pub use self::pause::PauseCause;
pub use self::tokens::TokenHolders;
use super::admission::{Admission, QuotaReservation, Usage};
use super::database::{Database, Project};
use super::disk::Disk;
use super::error::{ApiError, ApiResult};
use super::grants::PolicyCache;
use super::handle::{SandboxHandle, SandboxRecord, SandboxState, Shares};
use super::otlp::Otlp;
use super::pool::Pools;
use super::retention::Retention;
use super::running::RunningSandbox;
use super::templates::Templates;
use super::web::Web;
use super::{Options, deadline, envd, lock, memory, token, usage};

const SANDBOX_SLOT: Usage = Usage { sandboxes: 1, memory_mib: 0 };

/// How many suspended sandboxes a new daemon resumes at once unasked. A request does not wait for them.
const UNASKED_RESUMES: usize = 2;

/// How many random bytes end the name of a paused folder that is being deleted.
const DISCARD_SUFFIX_LEN: usize = 4;

type Turn = tokio::sync::Mutex<()>;

pub struct Node {
    pub installation: Installation,
    pub database: Database,
    pub admission: Admission,
    pub disk: Disk,
    pub policies: PolicyCache,
    pub options: Options,
    pub pools: Pools,
    pub templates: Templates,
    pub web: Web,
    pub otlp: Otlp,
    retention: Retention,
    entries: Mutex<HashMap<String, Arc<SandboxHandle>>>,
    /// The creations under way, by their project and idempotency key.
    attempts: Mutex<HashMap<(String, String), Weak<Turn>>>,
    /// The number of the last revocation of a key that every sandbox has been checked against.
    last_revocation: AtomicU32,
    unasked_resumes: Semaphore,
    is_draining: AtomicBool,
    /// Whatever starts a guest holds it for reading.
    starting: RwLock<()>,
}

/// What a guest had done before it came to this daemon.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PriorState {
    /// It is a new clone of a template, with no commands.
    Blank,
    /// It comes from a saved folder that takes so many bytes.
    Saved(u64),
    /// It is a fork, or has been adopted.
    Used,
}

impl Node {
    pub fn new(
        installation: Installation,
        database: Database,
        options: Options,
    ) -> Result<Arc<Self>> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let max_memory_mib = options.max_memory_mib.map_or_else(memory::for_sandboxes, Ok)?;
        Ok(Arc::new(Self {
            admission: Admission::new(cores, max_memory_mib),
            disk: Disk::new(&installation.home, options.disk_reserve)?,
            policies: PolicyCache::default(),
            otlp: Otlp::new(&options.otlp, &installation.home)?,
            retention: Retention::start(&installation.home)?,
            pools: Pools::open(&installation, &options)?,
            installation,
            database,
            options,
            templates: Templates::default(),
            web: Web::default(),
            entries: Mutex::default(),
            attempts: Mutex::default(),
            last_revocation: 0.into(),
            unasked_resumes: Semaphore::new(UNASKED_RESUMES),
            is_draining: false.into(),
            starting: RwLock::default(),
        }))
    }

    pub fn find(&self, id: &str) -> Option<Arc<SandboxHandle>> {
        lock(&self.entries).get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<SandboxHandle>> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    /// Changes its facts, in the database first. That outlasts the daemon, but not yet a power cut,
    /// which ends a running sandbox anyway.
    pub fn update(
        &self,
        entry: &SandboxHandle,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        let mut facts = lock(&entry.facts);
        let mut changed = SandboxRecord::clone(&facts);
        change(&mut changed);
        self.database.put_sandbox(&entry.id, &entry.project, &changed)?;
        *facts = Arc::new(changed);
        entry.changed.notify_one();
        Ok(())
    }

    /// Changes the facts of a sandbox that is or will be on the disk, and so outlasts a power cut.
    async fn update_durably(
        &self,
        entry: &SandboxHandle,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        self.update(entry, change)?;
        self.database.sync().await
    }

    /// Whatever starts a guest holds this, and a drain waits for it.
    pub fn shutdown_guard(&self) -> ApiResult<impl Sized + use<'_>> {
        let guard = self.starting.try_read().ok().filter(|_| !self.is_draining());
        guard.ok_or_else(|| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the daemon is shutting down")
        })
    }

    /// Makes a sandbox known, and starts the task that enforces its deadlines.
    fn insert(self: &Arc<Self>, entry: &Arc<SandboxHandle>) {
        lock(&self.entries).insert(entry.id.clone(), entry.clone());
        tokio::spawn(deadline::enforce(self.clone(), entry.clone()));
    }

    /// Puts a guest that has started into service. `life` is the locked [`SandboxHandle::life`].
    fn set_running(
        &self,
        entry: &SandboxHandle,
        life: &mut SandboxState,
        guest: (Sandbox, PriorState),
        shares: Shares,
    ) {
        let (sandbox, past) = guest;
        let (cpus, memory_mib) = {
            let facts = lock(&entry.facts);
            (facts.cpus, facts.memory_mib)
        };
        let restored_bytes = match past {
            PriorState::Blank => super::disk::TEMPLATE_MEMORY,
            PriorState::Saved(bytes) => bytes,
            PriorState::Used => u64::from(memory_mib) << 20,
        };
        let live = RunningSandbox::new(&sandbox, restored_bytes);
        *lock(&entry.live) = Some(live.clone());
        tokio::spawn(usage::keep_sampling(live.clone(), sandbox.vmm_pid(), cpus));
        if past == PriorState::Blank {
            let _ = live.processes.inherited.set(());
        } else {
            tokio::spawn(async move { envd::inherit(&live).await });
        }
        self.otlp.follow(sandbox.id());
        entry.set_life(life, SandboxState::Running { sandbox: sandbox.into(), shares });
    }

    /// Takes what a new running sandbox needs of its project's caps and of the host's.
    fn reserve(&self, project: &Project, facts: &SandboxRecord) -> ApiResult<Shares> {
        self.retention.check(&project.name).map_err(ApiError::over_cap)?;
        let seat = self.admission.reserve(project, SANDBOX_SLOT)?;
        Ok(Shares { seat, _compute: self.reserve_compute(project, facts)? })
    }

    fn reserve_compute(
        &self,
        project: &Project,
        facts: &SandboxRecord,
    ) -> ApiResult<QuotaReservation> {
        self.admission.reserve_with_cpus(project, memory_of(facts), facts.cpus)
    }

    fn restore_options(&self, project: &Project, policy: Arc<Policy>) -> RestoreOptions {
        let Options { jailed, emulated, .. } = self.options;
        RestoreOptions { jailed, policy, limits: project.limits, allows_emulation: emulated }
    }

    fn project_of(&self, entry: &SandboxHandle) -> Result<Project> {
        self.database.project(&entry.project)?.context("the sandbox's project is gone")
    }

    fn paused_folders(&self) -> PathBuf {
        self.installation.home.daemon().join("paused")
    }

    fn folder_of(&self, id: &str) -> PathBuf {
        self.paused_folders().join(id)
    }

    /// Deletes a sandbox's paused folder, if it has one. That needs no free space, and it has failed
    /// only if the folder is still there. The future ends when the folder cannot come back.
    fn discard_folder(&self, id: &str) -> Result<impl Future<Output = ()> + use<>> {
        let bin = self.folder_of(&format!("{id}.{}", token::<DISCARD_SUFFIX_LEN>()?));
        let renamed = match fs::rename(self.folder_of(id), &bin) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            renamed => Some(renamed.context("cannot delete a paused sandbox's folder")?),
        };
        let parent = self.paused_folders();
        let deletion = renamed.map(|()| {
            spawn_blocking(move || {
                fs::File::open(parent)?.sync_all()?;
                fs::remove_dir_all(bin)
            })
        });
        Ok(async move {
            if let Some(deletion) = deletion
                && let Ok(Err(error)) = deletion.await
            {
                report::error(&anyhow::Error::from(error).context("cannot delete a paused folder"));
            }
        })
    }
}

fn memory_of(facts: &SandboxRecord) -> Usage {
    Usage { sandboxes: 0, memory_mib: facts.memory_mib.into() }
}

pub fn announce(event: &str, entry: &SandboxHandle, cause: &str) {
    report::event(event, json!({ "sandbox": entry.id, "project": entry.project, "cause": cause }));
    report::count("changes_total", &format!("event=\"{event}\",cause=\"{cause}\""), 1.0);
}

pub fn not_running(life: &SandboxState) -> ApiError {
    match life {
        SandboxState::Paused { .. } => {
            ApiError::new(StatusCode::CONFLICT, "the sandbox is paused; connect to it first")
        }
        SandboxState::Gone => ApiError::not_found("the sandbox was not found"),
        _ => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the sandbox is not ready; try again"),
    }
}
