//! What a daemon does with all that the last one left: it adopts the living, resumes the drained, and
//! clears up after the dead.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};
use bellglass_audit::{SandboxId, Store, Terms};
use serde_json::json;
use tokio::sync::OwnedRwLockWriteGuard;

use super::{Fleet, Past, SEAT, announce, memory_of};
use crate::sandbox::Orphan;
use crate::serve::entry::{Entry, Facts, Life};
use crate::serve::{grants, lock, report};

/// An entry that its clients must wait for.
type Returning = (Arc<Entry>, OwnedRwLockWriteGuard<()>);

impl Fleet {
    /// Returns before any guest is asked anything, so that a stuck one holds up only its own clients.
    pub fn recover(self: &Arc<Self>) -> Result<()> {
        let home = &self.installation.home;
        home.make_folder(&self.folder_of(""))?;
        let (store, mut drained) = (home.audit_logs()?, Vec::new());
        let mut orphans = self.orphans()?;
        let mut open_logs = store.left_open()?;

        for (id, project, facts) in self.database.sandboxes()? {
            let facts: Facts = serde_json::from_str(&facts)
                .with_context(|| format!("the record of {id} is damaged"))?;
            let (entry, orphan) =
                (Entry::new(id.clone(), project, &self.options.domain, facts), orphans.remove(&id));
            lock(&self.entries).insert(id, entry.clone());
            let hold =
                || (entry.clone(), entry.returning.clone().try_write_owned().expect("it is new"));
            if self.folder_of(&entry.id).try_exists()? {
                let seat = self.admission.occupy(&entry.project, SEAT);
                *entry.life.try_lock().expect("it is new") = Life::Paused { seat };
                drained.extend(entry.facts().was_drained.then(hold));
            } else if let Some((log, orphan)) = orphan {
                open_logs.retain(|open| *open != log);
                tokio::spawn(self.clone().adopt(hold(), log, orphan));
            } else {
                self.forget(&entry);
            }
        }
        drop(orphans);
        open_logs.into_iter().for_each(|log| self.close_log(&store, log));
        // A folder with no record is what a kill had not yet removed.
        for folder in fs::read_dir(self.folder_of(""))? {
            let folder = folder?;
            if folder.file_name().to_str().and_then(|id| self.find(id)).is_none() {
                fs::remove_dir_all(folder.path())?;
            }
        }
        tokio::spawn(self.clone().carry_on(drained));
        Ok(())
    }

    /// Each with its log, by its sandbox.
    fn orphans(&self) -> Result<HashMap<String, (SandboxId, Orphan)>> {
        let mut found = HashMap::new();
        for (log, orphan) in Orphan::all(&self.installation.home)? {
            found.extend(self.database.sandbox_of_log(log)?.map(|id| (id, (log, orphan))));
        }
        Ok(found)
    }

    /// One that cannot be closed now, as on a full disk, is left for the next daemon.
    fn close_log(&self, store: &Store, log: SandboxId) {
        let close = || {
            // The daemon died between a pause's folder and its record, or halfway through a resume.
            if self.find(&log.to_string()).is_some() && self.folder_of(&log.to_string()).exists() {
                let log = store.take_over(log, Terms::unbounded())?;
                return Ok(log.map_or(Ok(()), |log| log.pause())?);
            }
            store.end_if_abandoned(log)
        };
        match close() {
            Ok(()) => self.otlp.follow(log),
            Err(error) => report::error(&error.context(format!("cannot close the log {log}"))),
        }
    }

    fn forget(&self, entry: &Entry) {
        lock(&self.entries).remove(&entry.id);
        let _ = self.database.remove_sandbox(&entry.id).inspect_err(report::error);
        announce("ended", entry, "daemon died");
    }

    async fn adopt(
        self: Arc<Self>,
        (entry, _returning): Returning,
        log: SandboxId,
        orphan: Orphan,
    ) {
        let facts = entry.facts();
        let shares = [SEAT, memory_of(&facts)].map(|it| self.admission.occupy(&entry.project, it));
        let adoption = async {
            let project = self.database.project(&entry.project)?.context("its project is gone")?;
            // A policy that cannot be read just now is no reason to lose the sandbox.
            let policy = grants::on_return(&self, &project, &facts.narrowing);
            let policy = policy.inspect_err(report::error).unwrap_or_default();
            orphan.adopt(&self.installation, policy.into()).await
        };
        match adoption.await {
            Ok(sandbox) => {
                let mut life = entry.life.lock().await;
                *life = self.set_running(&entry, sandbox, shares.into(), Past::Used);
                announce("adopted", &entry, "daemon died");
            }
            Err(error) => {
                report::error(&error.context(format!("cannot adopt {}", entry.id)));
                if let Ok(store) = self.installation.home.audit_logs()
                    && store.left_open().is_ok_and(|open| open.contains(&log))
                {
                    self.close_log(&store, log);
                }
                self.forget(&entry);
            }
        }
    }

    /// Resumes those that the last daemon paused, one by one so that none waits in the queue for long.
    async fn carry_on(self: Arc<Self>, drained: Vec<Returning>) {
        for (entry, _returning) in drained {
            let resumed = async {
                let facts = entry.facts();
                let left = facts.time_left();
                match self.database.project(&entry.project)? {
                    _ if facts.pauses_at_deadline && left.is_zero() => Ok(()),
                    Some(project) if !left.is_zero() => {
                        self.connect(&project, &entry, left).await.map(drop)
                    }
                    _ => self.kill(&entry).await,
                }
            };
            match resumed.await {
                Err(_) if self.is_draining() => return,
                Err(problem) => report::event(
                    "error",
                    json!({ "sandbox": entry.id, "error": problem.message() }),
                ),
                Ok(()) => {}
            }
            // It is listed as paused, and so is kept like any other that is.
            if entry.live().is_none() && self.find(&entry.id).is_some() {
                let _ = self
                    .update_durably(&entry, |facts| facts.was_drained = false)
                    .inspect_err(report::error);
            }
        }
    }
}
