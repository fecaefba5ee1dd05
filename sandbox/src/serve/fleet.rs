//! Every sandbox of the daemon's, and each change of its state.
//!
//! A sandbox is paused if its folder exists, which arrives and leaves by one rename. So after a crash
//! the disk alone says which of the database's sandboxes can still be resumed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fs, mem, thread};

use anyhow::{Context, Result};
use bellglass_audit::Timestamp;
use hyper::StatusCode;
use serde_json::json;
use tokio::sync::{OwnedMutexGuard, RwLock};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::Instant;

use super::admission::{Admission, Share, Usage};
use super::database::{Database, Project};
use super::entry::{Entry, Facts, Life, from_now};
use super::live::Live;
use super::otlp::Otlp;
use super::pool::Pools;
use super::problem::{Outcome, Problem};
use super::templates::Templates;
use super::web::Web;
use super::{Options, deadline, grants, lock, report, token};
use crate::{Installation, NotPaused, Policy, Sandbox, SandboxConfig};

const SEAT: Usage = Usage { sandboxes: 1, memory_mib: 0 };

type Turn = tokio::sync::Mutex<()>;

/// What a new sandbox starts from.
pub enum Seed {
    Template(Box<SandboxConfig>),
    /// What [`Sandbox::save`] wrote.
    Snapshot {
        folder: PathBuf,
        policy: Arc<Policy>,
    },
}

pub struct Fleet {
    pub installation: Installation,
    pub database: Database,
    pub admission: Admission,
    pub options: Options,
    pub pools: Pools,
    pub templates: Templates,
    pub web: Web,
    pub otlp: Otlp,
    entries: Mutex<HashMap<String, Arc<Entry>>>,
    /// The creations under way, by their project and idempotency key.
    attempts: Mutex<HashMap<(String, String), Weak<Turn>>>,
    is_draining: AtomicBool,
    /// Whatever starts a guest holds it for reading.
    starting: RwLock<()>,
}

impl Fleet {
    /// Takes over the paused sandboxes of the last daemon, and forgets those that died with it.
    pub fn recover(
        installation: Installation,
        database: Database,
        options: Options,
    ) -> Result<Arc<Self>> {
        let admission = Admission::new(thread::available_parallelism().map_or(1, usize::from));
        let (entries, attempts, is_draining, starting) = Default::default();
        let fleet = Arc::new(Self {
            otlp: Otlp::new(&options.otlp, &installation.home)?,
            pools: Pools,
            templates: Templates::default(),
            web: Web::default(),
            installation,
            database,
            admission,
            options,
            entries,
            attempts,
            is_draining,
            starting,
        });
        let home = &fleet.installation.home;
        // That also ends the logs of the dead.
        home.audit_logs()?;
        home.make_folder(&fleet.folder_of(""))?;
        let mut drained = Vec::new();
        for (id, project, facts) in fleet.database.sandboxes()? {
            if !fleet.folder_of(&id).try_exists()? {
                fleet.database.remove_sandbox(&id)?;
                report::event(
                    "ended",
                    json!({ "sandbox": id, "project": project, "cause": "daemon died" }),
                );
                continue;
            }
            let facts: Facts = serde_json::from_str(&facts)
                .with_context(|| format!("the record of {id} is damaged"))?;
            let (was_drained, seat) = (facts.was_drained, fleet.admission.occupy(&project, SEAT));
            let entry = Entry {
                id,
                project,
                facts: facts.into(),
                life: Life::Paused { seat }.into(),
                live: None.into(),
            };
            let entry = Arc::new(entry);
            lock(&fleet.entries).insert(entry.id.clone(), entry.clone());
            drained.extend(was_drained.then_some(entry));
        }
        // A folder with no record is what a kill had not yet removed.
        for folder in fs::read_dir(fleet.folder_of(""))? {
            let folder = folder?;
            if folder.file_name().to_str().and_then(|id| fleet.find(id)).is_none() {
                fs::remove_dir_all(folder.path())?;
            }
        }
        tokio::spawn(fleet.clone().carry_on(drained));
        Ok(fleet)
    }

    pub fn find(&self, id: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Entry>> {
        lock(&self.entries).values().cloned().collect()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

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
        let (_turn, began) = (self.admission.queue(&project.name).await?, Instant::now());
        let sandbox = match seed {
            Seed::Template(config) => Sandbox::start(&self.installation, &config).await,
            Seed::Snapshot { folder, policy } => {
                Sandbox::start_from(&self.installation, &folder, self.options.jailed, policy).await
            }
        };
        let sandbox = sandbox.map_err(|error| Problem::internal(&error))?;
        report::count("starts_total", "", 1.0);
        report::count("start_seconds_total", "", began.elapsed().as_secs_f64());
        self.admit(project, sandbox, shares, facts, timeout)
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
        let admit = |(child, shares)| self.admit(project, child, shares, facts.clone(), timeout);
        children.into_iter().zip(shares).map(admit).collect()
    }

    pub async fn pause(&self, entry: &Entry) -> Outcome<()> {
        let mut life = entry.life.lock().await;
        if matches!(*life, Life::Paused { .. }) {
            // Its client now counts on its being kept.
            self.update(entry, |facts| facts.was_drained = false)?;
        }
        self.put_to_rest(entry, &mut life, "request").await
    }

    /// Resumes it if it is paused, and says whether it was. It then runs for at least `timeout`.
    pub async fn connect(
        self: &Arc<Self>,
        project: &Project,
        entry: &Arc<Entry>,
        timeout: Duration,
    ) -> Outcome<bool> {
        let (_open, mut life) = (self.stay_open()?, entry.life.lock().await);
        match &*life {
            Life::Gone => return Err(not_running(&life)),
            Life::Running { .. } => {
                self.update(entry, |facts| facts.ends_at = facts.ends_at.max(from_now(timeout)))?;
                return Ok(false);
            }
            Life::Paused { .. } => {}
        }
        let (facts, folder) = (entry.facts(), self.folder_of(&entry.id));
        let memory = self.admission.reserve(project, memory_of(&facts))?;
        let _turn = self.admission.queue(&project.name).await?;
        let resume = async {
            let policy = grants::on_return(self, project, &facts.narrowing)?;
            let sandbox = Sandbox::resume_under(
                &self.installation,
                &folder,
                self.options.jailed,
                policy.into(),
            )
            .await?;
            self.update(entry, |facts| {
                (facts.ends_at, facts.was_drained) = (from_now(timeout), false)
            })?;
            // From here on it must never again be resumed from that older state.
            self.discard_folder(&entry.id).map(|()| sandbox)
        };
        let sandbox = resume.await.map_err(|error| Problem::internal(&error))?;
        if let Life::Paused { seat } = mem::replace(&mut *life, Life::Gone) {
            *life = self.set_running(entry, sandbox, (seat, memory), "resumed");
        }
        Ok(true)
    }

    pub async fn kill(&self, entry: &Entry) -> Outcome<()> {
        let mut life = entry.life.lock().await;
        if matches!(*life, Life::Gone) {
            return Err(not_running(&life));
        }
        self.remove(entry, &mut life, "request").await
    }

    /// Changes its facts, in the database first.
    pub fn update(&self, entry: &Entry, change: impl FnOnce(&mut Facts)) -> Result<()> {
        let mut facts = lock(&entry.facts);
        let mut changed = facts.clone();
        change(&mut changed);
        self.database.put_sandbox(&entry.id, &entry.project, &serde_json::to_string(&changed)?)?;
        *facts = changed;
        entry.live().inspect(|live| live.rescheduled.notify_one());
        Ok(())
    }

    /// Starts no more guests, and pauses those that run for the next daemon to resume.
    pub async fn drain(self: &Arc<Self>) {
        self.is_draining.store(true, Ordering::Relaxed);
        // The starts under way may be slow, and must not keep the rest from being saved.
        self.pause_all().await;
        let _none_starting = self.starting.write().await;
        self.pause_all().await;
    }

    async fn pause_all(self: &Arc<Self>) {
        let mut pauses = JoinSet::new();
        for entry in self.all() {
            let fleet = self.clone();
            pauses.spawn(async move {
                let mut life = entry.life.lock().await;
                if matches!(*life, Life::Running { .. })
                    && fleet.put_to_rest(&entry, &mut life, "drain").await.is_err()
                {
                    drop(fleet.remove(&entry, &mut life, "drain").await);
                }
            });
        }
        pauses.join_all().await;
    }

    /// Pauses it. If that fails, it runs on.
    pub async fn put_to_rest(&self, entry: &Entry, life: &mut Life, cause: &str) -> Outcome<()> {
        let (sandbox, seat, memory) = match mem::replace(life, Life::Gone) {
            Life::Running { sandbox, seat, memory } => (sandbox, seat, memory),
            other => {
                *life = other;
                return Err(not_running(life));
            }
        };
        if let Err(NotPaused { sandbox, cause }) = sandbox.pause(&self.folder_of(&entry.id)).await {
            *life = Life::Running { sandbox, seat, memory };
            return Err(Problem::internal(&cause));
        }
        *life = Life::Paused { seat };
        let ran =
            lock(&entry.live).take().inspect(|live| live.end()).map(|live| live.began.elapsed());
        announce("paused", entry, cause);
        let noted = self.update(entry, |facts| {
            facts.has_run_for += ran.unwrap_or_default();
            facts.was_drained = cause == "drain";
        });
        // Its folder and its older record are enough to resume it.
        drop(noted.map_err(Problem::from));
        Ok(())
    }

    /// Fails only for a paused one, which then stays.
    pub async fn remove(&self, entry: &Entry, life: &mut Life, cause: &str) -> Outcome<()> {
        if matches!(life, Life::Paused { .. }) {
            self.discard_folder(&entry.id)?;
        }
        lock(&self.entries).remove(&entry.id);
        lock(&entry.live).take().inspect(|live| live.end());
        if let Life::Running { sandbox, seat: _seat, memory: _memory } =
            mem::replace(life, Life::Gone)
        {
            sandbox.stop().await;
        }
        // A record with no folder is cleared away by the next daemon.
        drop(self.database.remove_sandbox(&entry.id).map_err(Problem::from));
        announce("ended", entry, cause);
        Ok(())
    }

    /// Resumes those that the last daemon paused, one by one so that none waits in the queue for long.
    async fn carry_on(self: Arc<Self>, drained: Vec<Arc<Entry>>) {
        for entry in drained {
            let resumed = async {
                let facts = entry.facts();
                let left = Duration::from_nanos(facts.ends_at.0.saturating_sub(Timestamp::now().0));
                match self.database.project(&entry.project)? {
                    // A client has paused or resumed it meanwhile.
                    _ if !facts.was_drained || facts.pauses_at_deadline && left.is_zero() => Ok(()),
                    Some(project) if !left.is_zero() => {
                        self.connect(&project, &entry, left).await.map(drop)
                    }
                    _ => self.kill(&entry).await,
                }
            };
            match resumed.await {
                Err(_) if self.is_draining() => return,
                Err(problem) if self.find(&entry.id).is_some() => {
                    // It is listed as paused, and so is kept like any other that is.
                    report::event(
                        "error",
                        json!({ "sandbox": entry.id, "error": problem.to_json()["message"] }),
                    );
                    drop(
                        self.update(&entry, |facts| facts.was_drained = false)
                            .map_err(Problem::from),
                    );
                }
                _ => {}
            }
        }
    }

    /// Whatever starts a guest holds this, and a drain waits for it.
    pub fn stay_open(&self) -> Outcome<impl Sized + use<'_>> {
        let guard = self.starting.try_read().ok().filter(|_| !self.is_draining());
        guard.ok_or_else(|| {
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the daemon is shutting down")
        })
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
        sandbox: Sandbox,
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
            ..facts
        };
        let (id, project) = (sandbox.id().to_string(), project.name.clone());
        let entry = Arc::new(Entry {
            id,
            project,
            facts: facts.into(),
            life: Life::Gone.into(),
            live: None.into(),
        });
        self.update(&entry, |_| {})?;
        let mut life = entry.life.try_lock().expect("nobody else knows of it");
        *life = self.set_running(&entry, sandbox, shares, "started");
        lock(&self.entries).insert(entry.id.clone(), entry.clone());
        drop(life);
        Ok(entry)
    }

    fn set_running(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        sandbox: Sandbox,
        (seat, memory): (Share, Share),
        event: &str,
    ) -> Life {
        let live = Live::new(sandbox.guest().clone());
        *lock(&entry.live) = Some(live.clone());
        tokio::spawn(deadline::enforce(self.clone(), entry.clone(), live));
        announce(event, entry, "request");
        drop(
            self.database.note_log(sandbox.id(), &entry.id, &entry.project).map_err(Problem::from),
        );
        self.otlp.follow(sandbox.id());
        if sandbox.id().to_string() != entry.id {
            report::event("new_log", json!({ "sandbox": entry.id, "log": sandbox.id() }));
        }
        Life::Running { sandbox: sandbox.into(), seat, memory }
    }

    fn folder_of(&self, id: &str) -> PathBuf {
        self.installation.home.daemon().join("paused").join(id)
    }

    /// It needs no free space, and has failed only if the folder is still there.
    fn discard_folder(&self, id: &str) -> Result<()> {
        let bin = self.folder_of(&format!("{id}.{}", token::<4>()?));
        fs::rename(self.folder_of(id), &bin)?;
        let synced = fs::File::open(self.folder_of("")).and_then(|parent| parent.sync_all());
        drop(synced.context("cannot sync the folder of paused sandboxes").map_err(Problem::from));
        spawn_blocking(|| fs::remove_dir_all(bin));
        Ok(())
    }
}

fn memory_of(facts: &Facts) -> Usage {
    Usage { sandboxes: 0, memory_mib: facts.memory_mib.into() }
}

fn announce(event: &str, entry: &Entry, cause: &str) {
    report::event(event, json!({ "sandbox": entry.id, "project": entry.project, "cause": cause }));
    report::count("changes_total", &format!("event=\"{event}\",cause=\"{cause}\""), 1.0);
}

pub fn not_running(life: &Life) -> Problem {
    match life {
        Life::Paused { .. } => {
            Problem::new(StatusCode::CONFLICT, "the sandbox is paused; connect to it first")
        }
        _ => Problem::not_found("the sandbox was not found"),
    }
}
