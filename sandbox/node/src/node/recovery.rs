//! What a daemon does with all that the last one left.
//!
//! It destroys only what no client can know of. What it cannot read stays where it is, and what has
//! no owner is set aside. Either is reported, and neither keeps the rest from being recovered.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fs, mem};

use anyhow::{Context, Result};
use bellglass_audit::{LogLimits, SandboxId};
use bellglass_core::report;
use bellglass_machine::vm::OrphanedJail;
use bellglass_sandbox::Orphan;
use bellglass_storage::snapshot::paused::PARTIAL;
use tokio::task::spawn_blocking;

use super::{DISCARD_SUFFIX_LEN, Node, PriorState, SANDBOX_SLOT, announce, memory_of};
use crate::error::{ApiError, ApiResult};
use crate::handle::{SandboxHandle, SandboxRecord, SandboxState, Shares};
use crate::{disk, grants, lock, quarantine};

/// What was found in the folder of jails.
#[derive(Default)]
struct Jails {
    /// Each by the id of its sandbox.
    orphans: HashMap<String, Orphan>,
    /// The logs of guests that still run, which must stay open.
    logs_in_use: HashSet<SandboxId>,
    /// Whether a jail could not be read. It may be that of any sandbox that seems to have none.
    has_unreadable: bool,
}

impl Node {
    /// Returns before any guest is asked anything, so that a stuck one holds up only its own clients.
    /// A failure comes before any sandbox has been taken over.
    pub async fn recover(self: &Arc<Self>) -> Result<()> {
        let home = &self.installation.home;
        home.make_folder(&self.paused_folders())?;
        let rows = self.database.sandboxes::<SandboxRecord>()?;
        let open_logs = home.audit_logs()?.left_open()?;
        let mut jails = self.find_jails()?;
        let recorded = HashSet::from_iter(rows.iter().map(|row| row.id.clone()));
        self.sweep_paused_folders(&recorded)?;

        let mut found = Vec::new();
        for row in rows {
            let orphan = jails.orphans.remove(&row.id);
            let facts = match row.facts {
                Ok(facts) => facts,
                Err(error) => {
                    jails.leave(orphan);
                    quarantine::report_left(&format!("the sandbox {}", row.id), &error);
                    continue;
                }
            };
            let entry = SandboxHandle::new(row.id, row.project, &self.options.domain, facts);
            match self.recover_one(&entry, orphan, &mut jails) {
                Ok(Some(life)) => found.push((entry, life)),
                Ok(None) => {}
                Err(error) => quarantine::report_left(&format!("the sandbox {}", entry.id), &error),
            }
        }
        for (id, orphan) in mem::take(&mut jails.orphans) {
            let why = anyhow::anyhow!("the database has no record of the sandbox {id}");
            if orphan.jail.has_vmm() {
                quarantine::report_left(&orphan.jail.folder().display().to_string(), &why);
                jails.leave(Some(orphan));
            } else {
                quarantine::set_aside(home, orphan.jail.folder(), &why);
            }
        }
        for log in open_logs {
            if !jails.logs_in_use.contains(&log) && !jails.has_unreadable {
                self.close_left_log(log).await;
            }
        }
        for (entry, life) in found {
            entry.set_life(&mut *entry.life.lock().await, life);
            self.insert(&entry);
        }
        Ok(())
    }

    /// The state of a sandbox that has a record, unless it has been lost or cannot be found yet.
    fn recover_one(
        &self,
        entry: &SandboxHandle,
        orphan: Option<Orphan>,
        jails: &mut Jails,
    ) -> Result<Option<SandboxState>> {
        let facts = entry.facts();
        let seat = self.admission.occupy(&entry.project, SANDBOX_SLOT, 0);
        let shares = |seat| Shares {
            seat,
            _compute: self.admission.occupy(&entry.project, memory_of(&facts), facts.cpus),
        };
        let folder = self.folder_of(&entry.id);
        if folder.try_exists()? {
            // The daemon died in a pause or a resume. No client has seen the guest since this folder.
            if let Some(orphan) = orphan {
                let _ = orphan.jail.destroy().inspect_err(report::error);
            }
            let log = self
                .installation
                .home
                .audit_logs()?
                .size_on_disk(self.database.newest_log(&entry.id)?);
            entry.disk_use.store(disk::size_of_folder(&folder) + log, Ordering::Relaxed);
            return Ok(Some(match facts.was_drained || facts.was_idle {
                true => SandboxState::Suspended { shares: shares(seat) },
                false => SandboxState::Paused { seat },
            }));
        }
        match orphan {
            Some(orphan) if orphan.jail.has_vmm() => {
                jails.logs_in_use.insert(orphan.log());
                Ok(Some(SandboxState::Orphaned { orphan: orphan.into(), shares: shares(seat) }))
            }
            None if jails.has_unreadable => {
                anyhow::bail!("its jail may be one that cannot be read")
            }
            orphan => {
                self.forget(entry, orphan.as_ref());
                Ok(None)
            }
        }
    }

    fn find_jails(&self) -> Result<Jails> {
        let (home, mut jails) = (&self.installation.home, Jails::default());
        home.make_folder(&home.jails())?;
        for entry in fs::read_dir(home.jails())? {
            let folder = entry?.path();
            if !folder.is_dir() {
                quarantine::set_aside(home, &folder, &anyhow::anyhow!("it is not a jail"));
                continue;
            }
            let read = OrphanedJail::open(folder.clone()).map(Arc::new).map(|jail| {
                let sandbox = self.sandbox_in(&jail);
                (jail, sandbox)
            });
            match read {
                Ok((_, Ok(Some((id, orphan))))) => {
                    // Of two jails of one sandbox, only the later can still have its VMM.
                    let (kept, earlier) = match jails.orphans.remove(&id) {
                        Some(other) if other.jail.has_vmm() => (other, Some(orphan)),
                        other => (orphan, other),
                    };
                    if let Some(earlier) = earlier {
                        let _ = earlier.jail.destroy().inspect_err(report::error);
                    }
                    jails.orphans.insert(id, kept);
                }
                // A pool's VM, a build's, or one whose start no client has heard of.
                Ok((jail, Ok(None))) => _ = jail.destroy().inspect_err(report::error),
                Ok((jail, Err(error))) if !jail.has_vmm() => {
                    quarantine::set_aside(home, &folder, &error);
                }
                Ok((jail, Err(error))) => {
                    jail.freeze();
                    jails.has_unreadable = true;
                    quarantine::report_left(&folder.display().to_string(), &error);
                }
                Err(error) => {
                    jails.has_unreadable = true;
                    quarantine::report_left(&folder.display().to_string(), &error);
                }
            }
        }
        Ok(jails)
    }

    /// The sandbox in a jail, with its id.
    fn sandbox_in(&self, jail: &Arc<OrphanedJail>) -> Result<Option<(String, Orphan)>> {
        let Some(orphan) = Orphan::of(jail)? else { return Ok(None) };
        let id = self.database.sandbox_of_log(orphan.log())?;
        Ok(Some((id.unwrap_or_else(|| orphan.log().to_string()), orphan)))
    }

    /// Deletes what an unfinished pause or deletion left, and sets aside all else that has no record.
    fn sweep_paused_folders(&self, recorded: &HashSet<String>) -> Result<()> {
        let is_being_deleted = |name: &str| {
            name.split_once('.').is_some_and(|(id, suffix)| {
                id.parse::<SandboxId>().is_ok()
                    && suffix.len() == 2 * DISCARD_SUFFIX_LEN
                    && suffix.bytes().all(|byte| byte.is_ascii_hexdigit())
            })
        };
        for entry in fs::read_dir(self.paused_folders())? {
            let entry = entry?;
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if name.starts_with(PARTIAL) || is_being_deleted(&name) {
                let removed = fs::remove_dir_all(&path);
                let removed = removed.with_context(|| format!("cannot remove {}", path.display()));
                let _ = removed.inspect_err(report::error);
            } else if !recorded.contains(&name) {
                let why = anyhow::anyhow!("the database has no record of it");
                quarantine::set_aside(&self.installation.home, &path, &why);
            }
        }
        Ok(())
    }

    /// Closes a log that an earlier daemon left open. One that cannot be closed now, as on a full
    /// disk, is left for the next daemon.
    pub(super) async fn close_left_log(&self, log: SandboxId) {
        let close = async {
            let store = self.installation.home.audit_logs()?;
            let sandbox = self.database.sandbox_of_log(log)?.unwrap_or_else(|| log.to_string());
            // The daemon died between a pause's folder and its record, or soon after a resume.
            if self.folder_of(&sandbox).try_exists()? {
                let log =
                    spawn_blocking(move || store.take_over(log, LogLimits::unbounded())).await??;
                return Ok(log.map_or(Ok(()), |log| log.pause())?);
            }
            spawn_blocking(move || store.end_if_abandoned(log)).await?
        };
        match close.await {
            Ok(()) => self.otlp.follow(log),
            Err(error) => report::error(&error.context(format!("cannot close the log {log}"))),
        }
    }

    /// Drops the record of a sandbox whose VMM has ended with no daemon there. Its memory is lost,
    /// but its disk is set aside, unless its timeout would have destroyed that by now.
    fn forget(&self, entry: &SandboxHandle, orphan: Option<&Orphan>) {
        let facts = entry.facts();
        if let Some(Orphan { jail, .. }) = orphan {
            let is_wanted = facts.pauses_at_deadline || !facts.time_left().is_zero();
            let why = anyhow::anyhow!("it is the disk of {}, whose VMM has ended", entry.id);
            let home = &self.installation.home;
            if !is_wanted || quarantine::set_aside_as(home, &jail.disk(), &entry.id, &why) {
                let _ = jail.destroy().inspect_err(report::error);
            }
        }
        lock(&self.entries).remove(&entry.id);
        let removed = self.database.forget_creation_of(&entry.project, &entry.id);
        let _ = removed.and(self.database.remove_sandbox(&entry.id)).inspect_err(report::error);
        announce("ended", entry, "daemon died");
    }

    /// Tries to adopt an orphan. After a failure it is still one, unless its VMM has ended.
    pub(super) async fn adopt(
        &self,
        entry: &SandboxHandle,
        life: &mut SandboxState,
    ) -> ApiResult<()> {
        let SandboxState::Orphaned { orphan, .. } = &*life else { return Ok(()) };
        let adoption = async {
            let project = self.project_of(entry)?;
            let policy = grants::on_unasked_return(self, &project, &entry.facts()).await?;
            orphan.adopt(&self.installation, policy.into()).await
        };
        match adoption.await {
            Ok(sandbox) => {
                if let SandboxState::Orphaned { shares, .. } =
                    mem::replace(life, SandboxState::Gone)
                {
                    self.set_running(entry, life, (sandbox, PriorState::Used), shares);
                }
                announce("adopted", entry, "daemon died");
                Ok(())
            }
            Err(_) if !orphan.jail.has_vmm() => {
                self.close_left_log(orphan.log()).await;
                self.forget(entry, Some(orphan));
                entry.set_life(life, SandboxState::Gone);
                Err(ApiError::gone())
            }
            Err(error) => {
                orphan.jail.freeze();
                Err(ApiError::internal(&error.context(format!("cannot adopt {}", entry.id))))
            }
        }
    }
}

impl Jails {
    /// Leaves a guest frozen where it is, with its log open, for a daemon that can adopt it.
    fn leave(&mut self, orphan: Option<Orphan>) {
        if let Some(orphan) = orphan.filter(|orphan| orphan.jail.has_vmm()) {
            orphan.jail.freeze();
            self.logs_in_use.insert(orphan.log());
        }
    }
}
