//! Every sandbox of the daemon's, and each change of its state: its [`birth`], its [`rest`] or end,
//! and its [`recovery`] by the next daemon.
//!
//! A sandbox is paused if its folder exists, which arrives and leaves by one rename. So after a crash
//! the disk alone says which of the database's sandboxes can still be resumed.

mod birth;
mod recovery;
mod rest;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use anyhow::Result;
use hyper::StatusCode;
use serde_json::json;
use tokio::sync::RwLock;

pub use self::birth::Seed;
use super::admission::{Admission, Share, Usage};
use super::database::Database;
use super::entry::{Entry, Facts, Life};
use super::live::Live;
use super::otlp::Otlp;
use super::pool::Pools;
use super::problem::{Outcome, Problem};
use super::templates::Templates;
use super::web::Web;
use super::{Options, deadline, envd, lock, report, usage};
use crate::{Installation, Sandbox};

const SEAT: Usage = Usage { sandboxes: 1, memory_mib: 0 };

type Turn = tokio::sync::Mutex<()>;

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

/// Whether a guest may have commands from before it came to us.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Past {
    Blank,
    Used,
}

impl Fleet {
    pub fn new(
        installation: Installation,
        database: Database,
        options: Options,
    ) -> Result<Arc<Self>> {
        let (entries, attempts, is_draining, starting, templates, web) = Default::default();
        Ok(Arc::new(Self {
            admission: Admission::new(thread::available_parallelism().map_or(1, usize::from)),
            otlp: Otlp::new(&options.otlp, &installation.home)?,
            pools: Pools::open(&installation, &options)?,
            installation,
            database,
            options,
            templates,
            web,
            entries,
            attempts,
            is_draining,
            starting,
        }))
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

    /// Changes its facts, in the database first.
    pub fn update(&self, entry: &Entry, change: impl FnOnce(&mut Facts)) -> Result<()> {
        // A power cut ends a running sandbox anyway.
        self.database.unsynced(|| self.update_durably(entry, change))
    }

    fn update_durably(&self, entry: &Entry, change: impl FnOnce(&mut Facts)) -> Result<()> {
        let mut facts = lock(&entry.facts);
        let mut changed = facts.clone();
        change(&mut changed);
        self.database.put_sandbox(&entry.id, &entry.project, &serde_json::to_string(&changed)?)?;
        *facts = changed;
        entry.live().inspect(|live| live.rescheduled.notify_one());
        Ok(())
    }

    /// Whatever starts a guest holds this, and a drain waits for it.
    pub fn stay_open(&self) -> Outcome<impl Sized + use<'_>> {
        let guard = self.starting.try_read().ok().filter(|_| !self.is_draining());
        guard.ok_or_else(|| {
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the daemon is shutting down")
        })
    }

    fn set_running(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        sandbox: Sandbox,
        (seat, memory): (Share, Share),
        past: Past,
    ) -> Life {
        let live = Live::new(sandbox.guest().clone());
        *lock(&entry.live) = Some(live.clone());
        tokio::spawn(deadline::enforce(self.clone(), entry.clone(), live.clone()));
        tokio::spawn(usage::keep_sampling(live.clone(), sandbox.vmm_pid(), entry.facts().cpus));
        match past {
            Past::Blank => drop(live.processes.inherited.set(())),
            Past::Used => drop(tokio::spawn(async move { envd::inherit(&live).await })),
        }
        self.otlp.follow(sandbox.id());
        Life::Running { sandbox: sandbox.into(), seat, memory }
    }

    fn note_log(&self, entry: &Entry, sandbox: &Sandbox) -> Result<()> {
        self.database.unsynced(|| self.database.note_log(sandbox.id(), &entry.id, &entry.project))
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
