//! New sandboxes: from a pool, a template or a snapshot, or as forks.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::Timestamp;
use hyper::StatusCode;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::{Fleet, Past, TokenHolders, announce, not_running};
use crate::serve::database::{Creation, Project};
use crate::serve::disk::{self, Asker};
use crate::serve::entry::{Entry, Facts, Life, Shares};
use crate::serve::problem::{Outcome, Problem};
use crate::serve::{lock, report};
use crate::{Policy, Sandbox, SandboxConfig};

/// What a new sandbox starts from.
pub enum Seed {
    Template(Box<SandboxConfig>),
    /// What [`Sandbox::save`] wrote.
    Snapshot {
        folder: PathBuf,
        policy: Arc<Policy>,
    },
}

impl Fleet {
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
        seed: Seed,
        facts: Facts,
        timeout: Duration,
        creation: Option<&Creation>,
    ) -> Outcome<Arc<Entry>> {
        let _open = self.stay_open()?;
        let shares = self.reserve(project, &facts)?;
        let began = Instant::now();
        let guest = match seed {
            Seed::Template(config) => {
                self.claim_disk(Asker::Client(project), 0)?;
                (self.start(project, &config).await?, Past::Blank)
            }
            Seed::Snapshot { folder, policy } => {
                let _turn = self.admission.queue(&project.name).await?;
                let bytes = disk::size_of_saved_guest(&folder);
                let _space = self.claim_disk(Asker::Client(project), bytes)?;
                let options = self.restore_options(project, policy);
                let start = Sandbox::start_from(&self.installation, &folder, options);
                (start.await.map_err(|error| Problem::internal(&error))?, Past::Saved(bytes))
            }
        };
        report::count("starts_total", "", 1.0);
        report::count("start_seconds_total", "", began.elapsed().as_secs_f64());
        self.admit(project, guest, shares, (facts, timeout), creation)
    }

    /// A spare needs no turn in the queue.
    async fn start(&self, project: &Project, config: &SandboxConfig) -> Outcome<Sandbox> {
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
        started.inspect(|_| draw.has_started()).map_err(|error| Problem::internal(&error))
    }

    /// Makes all `count` children, or none.
    pub async fn fork(
        self: &Arc<Self>,
        (project, key): (&Project, &str),
        parent: &Entry,
        count: usize,
        timeout: Duration,
    ) -> Outcome<Vec<Arc<Entry>>> {
        let (_open, life) = (self.stay_open()?, parent.life.lock().await);
        let (Life::Running { sandbox, .. }, Some(live)) = (&*life, parent.live()) else {
            return Err(not_running(&life));
        };
        live.refuse_if_frozen()?;
        if sandbox.oversight().has_held_value() {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                "the sandbox has held a secret's real value, and cannot be forked",
            ));
        }
        let facts =
            Facts { token_holders: TokenHolders::only(key), ..Facts::clone(&parent.facts()) };
        let shares =
            (0..count).map(|_| self.reserve(project, &facts)).collect::<Outcome<Vec<_>>>()?;
        let _turn = self.admission.queue(&project.name).await?;
        let bytes = self.room_to_save(parent, &live) + count as u64 * live.disk_bytes();
        let _space = self.claim_disk(Asker::Client(project), bytes)?;
        let children = sandbox.fork(count).await.map_err(|error| Problem::internal(&error))?;

        let mut admitted = Vec::new();
        for (child, shares) in children.into_iter().zip(shares) {
            match self.admit(project, (child, Past::Used), shares, (facts.clone(), timeout), None) {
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
        (sandbox, past): (Sandbox, Past),
        shares: Shares,
        (mut facts, timeout): (Facts, Duration),
        creation: Option<&Creation>,
    ) -> Outcome<Arc<Entry>> {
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
        let entry = Entry::new(id, name.clone(), &self.options.domain, facts);
        let mut life = entry.life.try_lock().expect("nobody else knows of it");
        self.set_running(&entry, &mut life, (sandbox, past), shares);
        drop(life);
        self.insert(&entry);
        announce("started", &entry, "request");
        Ok(entry)
    }
}
