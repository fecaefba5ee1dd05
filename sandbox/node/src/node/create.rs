//! New sandboxes: from a pool, a template or a snapshot, or as forks.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::Timestamp;
use bellglass_core::report;
use bellglass_machine::SandboxConfig;
use bellglass_policy::Policy;
use bellglass_sandbox::Sandbox;
use hyper::StatusCode;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::{Node, PriorState, TokenHolders, announce, not_running};
use crate::database::{Creation, Project};
use crate::disk::{self, Asker};
use crate::error::{ApiError, ApiResult};
use crate::handle::{SandboxHandle, SandboxRecord, SandboxState, Shares};
use crate::lock;

/// What a new sandbox starts from.
pub enum SandboxSource {
    Template(Box<SandboxConfig>),
    /// What [`Sandbox::save`] wrote.
    Snapshot {
        folder: PathBuf,
        policy: Arc<Policy>,
    },
}

impl Node {
    /// Waits until no other creation with this key is under way.
    pub async fn attempt(&self, project: &Project, key: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let mut attempts = lock(&self.attempts);
            attempts.retain(|_, turn| turn.strong_count() > 0);
            let known = attempts.entry((project.name.clone(), key.to_owned())).or_default();
            let turn = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }

    pub async fn create(
        self: &Arc<Self>,
        project: &Project,
        seed: SandboxSource,
        facts: SandboxRecord,
        timeout: Duration,
        creation: Option<&Creation>,
    ) -> ApiResult<Arc<SandboxHandle>> {
        let _open = self.shutdown_guard()?;
        let shares = self.reserve(project, &facts)?;
        let began = Instant::now();
        let guest = match seed {
            SandboxSource::Template(config) => {
                self.claim_disk(Asker::Client(project), 0)?;
                (self.start(project, &config).await?, PriorState::Blank)
            }
            SandboxSource::Snapshot { folder, policy } => {
                let _turn = self.admission.queue(&project.name).await?;
                let bytes = disk::size_of_saved_guest(&folder);
                let _space = self.claim_disk(Asker::Client(project), bytes)?;
                let options = self.restore_options(project, policy);
                let start = Sandbox::start_from(&self.installation, &folder, options);
                (start.await.map_err(|error| ApiError::internal(&error))?, PriorState::Saved(bytes))
            }
        };
        report::count("starts_total", "", 1.0);
        report::count("start_seconds_total", "", began.elapsed().as_secs_f64());
        self.admit(project, guest, shares, (facts, timeout), creation)
    }

    /// A spare needs no turn in the queue.
    async fn start(&self, project: &Project, config: &SandboxConfig) -> ApiResult<Sandbox> {
        let draw = self.pools.draw(&project.name, config);
        if let Some(spare) = draw.spare() {
            match spare.claim(config.policy.clone()).await {
                Ok(sandbox) => return Ok(sandbox),
                // If the spare is not to blame, the start below meets the same cause.
                Err(error) => report::error(&error.context("a spare failed")),
            }
        }
        let _turn = self.admission.queue(&project.name).await?;
        let started = Sandbox::start(&self.installation, config).await;
        started.inspect(|_| draw.has_started()).map_err(|error| ApiError::internal(&error))
    }

    /// Makes all `count` children, or none.
    pub async fn fork(
        self: &Arc<Self>,
        (project, key): (&Project, &str),
        parent: &SandboxHandle,
        count: usize,
        timeout: Duration,
    ) -> ApiResult<Vec<Arc<SandboxHandle>>> {
        let (_open, life) = (self.shutdown_guard()?, parent.life.lock().await);
        let (SandboxState::Running { sandbox, .. }, Some(live)) = (&*life, parent.live()) else {
            return Err(not_running(&life));
        };
        live.refuse_if_frozen()?;
        if sandbox.context().has_held_value() {
            return Err(ApiError::new(
                StatusCode::CONFLICT,
                "the sandbox has held a secret's real value, and cannot be forked",
            ));
        }
        let facts = SandboxRecord {
            token_holders: TokenHolders::only(key),
            ..SandboxRecord::clone(&parent.facts())
        };
        let shares =
            (0..count).map(|_| self.reserve(project, &facts)).collect::<ApiResult<Vec<_>>>()?;
        let _turn = self.admission.queue(&project.name).await?;
        let bytes = self.room_to_save(parent, &live) + count as u64 * live.disk_bytes();
        let _space = self.claim_disk(Asker::Client(project), bytes)?;
        let children = sandbox.fork(count).await.map_err(|error| ApiError::internal(&error))?;

        let mut admitted = Vec::new();
        for (child, shares) in children.into_iter().zip(shares) {
            match self.admit(
                project,
                (child, PriorState::Used),
                shares,
                (facts.clone(), timeout),
                None,
            ) {
                Ok(entry) => admitted.push(entry),
                Err(problem) => {
                    for entry in admitted {
                        self.remove(&entry, &mut *entry.life.lock().await, "fork failed").await?;
                    }
                    return Err(problem);
                }
            }
        }
        Ok(admitted)
    }

    /// Records a sandbox that has just started, and puts it into service.
    fn admit(
        self: &Arc<Self>,
        project: &Project,
        (sandbox, past): (Sandbox, PriorState),
        shares: Shares,
        (mut facts, timeout): (SandboxRecord, Duration),
        creation: Option<&Creation>,
    ) -> ApiResult<Arc<SandboxHandle>> {
        facts.renew_tokens(facts.token_holders.clone())?;
        facts.started_at = Timestamp::now();
        facts.begin_run(timeout);
        let (id, name) = (sandbox.id().to_string(), &project.name);
        let record = || {
            self.database.note_log(sandbox.id(), &id, name)?;
            self.database.put_sandbox(&id, name, &facts)?;
            if let Some(creation) = creation {
                self.database.put_creation(name, creation, &id)?;
            }
            // This comes last, so that an adoptable VM always has a record.
            sandbox.allow_adoption()
        };
        record().inspect_err(|_| {
            // The next daemon clears away what cannot be removed now.
            let _ = self.database.forget_creation_of(name, &id);
            let _ = self.database.remove_sandbox(&id);
        })?;
        let entry = SandboxHandle::new(id, name.clone(), &self.options.domain, facts);
        let mut life = entry.life.try_lock().expect("nobody else knows of it");
        self.set_running(&entry, &mut life, (sandbox, past), shares);
        drop(life);
        self.insert(&entry);
        announce("started", &entry, "request");
        Ok(entry)
    }
}
