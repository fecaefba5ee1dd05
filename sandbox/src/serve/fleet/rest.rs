//! Pausing, resuming and ending sandboxes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fs, mem};

use anyhow::{Context, Result};
use bellglass_audit::Timestamp;
use serde_json::json;
use tokio::task::{JoinSet, spawn_blocking};

use super::{Fleet, Past, announce, memory_of, not_running};
use crate::serve::database::Project;
use crate::serve::entry::{Entry, Life, from_now};
use crate::serve::problem::{Outcome, Problem};
use crate::serve::{grants, lock, report, token};
use crate::{NotPaused, Sandbox};

impl Fleet {
    pub async fn pause(&self, entry: &Entry) -> Outcome<()> {
        let mut life = entry.life.lock().await;
        if matches!(*life, Life::Paused { .. }) && entry.facts().was_drained {
            // Its client now counts on its being kept.
            self.update_durably(entry, |facts| facts.was_drained = false)?;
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
            self.note_log(entry, &sandbox)?;
            self.update(entry, |facts| {
                (facts.ends_at, facts.was_drained) = (from_now(timeout), false);
                facts.running_since = Timestamp::now();
            })?;
            // From here on it must never again be resumed from that older state.
            self.discard_folder(&entry.id).map(|()| sandbox)
        };
        let sandbox = resume.await.map_err(|error| Problem::internal(&error))?;
        if let Life::Paused { seat } = mem::replace(&mut *life, Life::Gone) {
            announce("resumed", entry, "request");
            if sandbox.id().to_string() != entry.id {
                report::event("new_log", json!({ "sandbox": entry.id, "log": sandbox.id() }));
            }
            *life = self.set_running(entry, sandbox, (seat, memory), Past::Used);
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

    /// Starts no more guests, and pauses those that run for the next daemon to resume.
    pub async fn drain(self: &Arc<Self>) {
        self.is_draining.store(true, Ordering::Relaxed);
        self.pools.close().await;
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
                entry.settled().await;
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
        lock(&entry.live).take().inspect(|live| live.end());
        announce("paused", entry, cause);
        let noted = self.update_durably(entry, |facts| {
            facts.has_run_for = facts.lifetime();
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
            drop(self.end_paused_log(entry).await.map_err(Problem::from));
        }
        lock(&self.entries).remove(&entry.id);
        lock(&entry.live).take().inspect(|live| live.end());
        if let Life::Running { sandbox, seat: _seat, memory: _memory } =
            mem::replace(life, Life::Gone)
        {
            sandbox.stop().await;
        }
        // A record with no folder is cleared away by the next daemon.
        drop(
            self.database
                .unsynced(|| self.database.remove_sandbox(&entry.id))
                .map_err(Problem::from),
        );
        announce("ended", entry, cause);
        Ok(())
    }

    /// Without an end, it would never expire.
    async fn end_paused_log(&self, entry: &Entry) -> Result<()> {
        let store = self.installation.home.audit_logs()?;
        let log = self.database.newest_log(&entry.id)?;
        spawn_blocking(move || store.end_if_paused(log)).await??;
        self.otlp.follow(log);
        Ok(())
    }

    pub(super) fn folder_of(&self, id: &str) -> PathBuf {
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
