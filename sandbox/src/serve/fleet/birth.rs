//! New sandboxes: from a pool, a template or a snapshot, or as forks.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::Timestamp;
use hyper::StatusCode;
use tokio::sync::OwnedMutexGuard;
use tokio::time::Instant;

use super::{Fleet, Past, SEAT, announce, memory_of, not_running};
use crate::serve::admission::Share;
use crate::serve::database::Project;
use crate::serve::entry::{Entry, Facts, Life, from_now};
use crate::serve::problem::{Outcome, Problem};
use crate::serve::{lock, report, token};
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
    pub async fn attempt(
        &self,
        project: &Project,
        key: Option<&str>,
    ) -> Option<OwnedMutexGuard<()>> {
        let turn = {
            let mut attempts = lock(&self.attempts);
            attempts.retain(|_, turn| turn.strong_count() > 0);
            let known = attempts.entry((project.name.clone(), key?.to_owned())).or_default();
            let turn = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&turn);
            turn
        };
        Some(turn.lock_owned().await)
    }

    pub async fn create(
        self: &Arc<Self>,
        project: &Project,
        seed: Seed,
        facts: Facts,
        timeout: Duration,
    ) -> Outcome<Arc<Entry>> {
        let _open = self.stay_open()?;
        let shares = self.reserve(project, &facts)?;
        let began = Instant::now();
        let (sandbox, past) = match seed {
            Seed::Template(config) => (self.start(project, &config).await?, Past::Blank),
            Seed::Snapshot { folder, policy } => {
                let _turn = self.admission.queue(&project.name).await?;
                let start =
                    Sandbox::start_from(&self.installation, &folder, self.options.jailed, policy);
                (start.await.map_err(|error| Problem::internal(&error))?, Past::Used)
            }
        };
        report::count("starts_total", "", 1.0);
        report::count("start_seconds_total", "", began.elapsed().as_secs_f64());
        self.admit(project, (sandbox, past), shares, facts, timeout)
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

    pub async fn fork(
        self: &Arc<Self>,
        project: &Project,
        parent: &Entry,
        count: usize,
        timeout: Duration,
    ) -> Outcome<Vec<Arc<Entry>>> {
        let (_open, life) = (self.stay_open()?, parent.life.lock().await);
        let Life::Running { sandbox, .. } = &*life else { return Err(not_running(&life)) };
        if sandbox.oversight().has_held_value() {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                "the sandbox has held a secret's real value, and cannot be forked",
            ));
        }
        let facts = Facts { idempotency_key: None, ..parent.facts() };
        let shares =
            (0..count).map(|_| self.reserve(project, &facts)).collect::<Outcome<Vec<_>>>()?;
        let _turn = self.admission.queue(&project.name).await?;
        let children = sandbox.fork(count).await.map_err(|error| Problem::internal(&error))?;
        let admit = |(child, shares)| {
            self.admit(project, (child, Past::Used), shares, facts.clone(), timeout)
        };
        children.into_iter().zip(shares).map(admit).collect()
    }

    /// Its place among the project's sandboxes, and its memory.
    fn reserve(&self, project: &Project, facts: &Facts) -> Outcome<(Share, Share)> {
        Ok((
            self.admission.reserve(project, SEAT)?,
            self.admission.reserve(project, memory_of(facts))?,
        ))
    }

    fn admit(
        self: &Arc<Self>,
        project: &Project,
        (sandbox, past): (Sandbox, Past),
        shares: (Share, Share),
        facts: Facts,
        timeout: Duration,
    ) -> Outcome<Arc<Entry>> {
        let facts = Facts {
            access_token: token::<32>()?,
            traffic_token: token::<32>()?,
            started_at: Timestamp::now(),
            ends_at: from_now(timeout),
            has_run_for: Duration::ZERO,
            running_since: Timestamp::now(),
            ..facts
        };
        let entry =
            Entry::new(sandbox.id().to_string(), project.name.clone(), &self.options.domain, facts);
        self.note_log(&entry, &sandbox).and_then(|()| self.update(&entry, |_| {}))?;
        let mut life = entry.life.try_lock().expect("nobody else knows of it");
        *life = self.set_running(&entry, sandbox, shares, past);
        lock(&self.entries).insert(entry.id.clone(), entry.clone());
        announce("started", &entry, "request");
        drop(life);
        Ok(entry)
    }
}
