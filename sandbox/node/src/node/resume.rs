//! Bringing a sandbox back: resuming a paused one for a client, and waking one unnoticed.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_core::report;
use bellglass_machine::FreezeReason;
use bellglass_policy::Policy;
use bellglass_sandbox::Sandbox;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Node, PriorState, announce, not_running};
use crate::database::Project;
use crate::disk::{self, Asker};
use crate::error::{ApiError, ApiResult};
use crate::grants::{self, LogSettings};
use crate::handle::{SandboxHandle, SandboxRecord, SandboxState, Shares, from_now};
use crate::lock;
use crate::running::RunningSandbox;

/// How long a resumed sandbox keeps its paused folder, if no request goes inside it sooner.
const OLDER_FOLDER_LIFE: Duration = Duration::from_secs(2);

impl Node {
    /// Resumes it if it is paused, and says whether it was. It then runs for at least `timeout`.
    pub async fn connect(
        self: &Arc<Self>,
        project: &Project,
        entry: &Arc<SandboxHandle>,
        timeout: Duration,
    ) -> ApiResult<bool> {
        let (_open, mut life) = (self.shutdown_guard()?, entry.life.lock().await);
        if !matches!(*life, SandboxState::Paused { .. }) {
            let ends_at = entry.facts().ends_at.max(from_now(timeout));
            self.move_timeout(entry, &life, ends_at).await?;
            return self.bring_back(entry, &mut life).await.map(|()| false);
        }
        let facts = entry.facts();
        let compute = self.reserve_compute(project, &facts)?;
        self.policies.refresh(project).await;
        let policy = grants::on_return(self, project, &facts.narrowing)?;
        let guest = self.restore(project, entry, policy, |facts| facts.begin_run(timeout)).await?;
        if let SandboxState::Paused { seat } = mem::replace(&mut *life, SandboxState::Gone) {
            self.set_resumed(entry, &mut life, guest, Shares { seat, _compute: compute });
            announce("resumed", entry, "request");
        }
        Ok(true)
    }

    /// Gives a sandbox that is not paused a new timeout. It is not woken for that.
    pub async fn set_timeout(&self, entry: &SandboxHandle, timeout: Duration) -> ApiResult<()> {
        let life = entry.life.lock().await;
        self.move_timeout(entry, &life, from_now(timeout)).await
    }

    /// Returns once a sandbox that its clients see as running really runs. Any other stays as it is.
    pub async fn wake(self: &Arc<Self>, entry: &Arc<SandboxHandle>) -> ApiResult<()> {
        if entry.live().is_some() || !entry.is_running() {
            return Ok(());
        }
        let (node, entry, asked_at) = (self.clone(), entry.clone(), Instant::now());
        // It runs to its end, whether or not its client is still there.
        let waking = tokio::spawn(async move {
            let mut life = entry.life.lock().await;
            if let Some((failed_at, problem)) = &*lock(&entry.wake_failure)
                && *failed_at > asked_at
            {
                return Err(problem.clone());
            }
            let woken = node.bring_back(&entry, &mut life).await;
            *lock(&entry.wake_failure) = woken.clone().err().map(|why| (Instant::now(), why));
            woken
        });
        waking.await.map_err(anyhow::Error::from)?
    }

    /// As [`Node::wake`], where no client is waiting. Only a few such resumes run at a time.
    pub async fn wake_in_turn(self: &Arc<Self>, entry: &Arc<SandboxHandle>) -> ApiResult<()> {
        let needs_resume = matches!(*entry.life.lock().await, SandboxState::Suspended { .. });
        let _turn = if needs_resume { self.unasked_resumes.acquire().await.ok() } else { None };
        self.wake(entry).await
    }

    /// Deletes the folder that a running sandbox was resumed from, if that is still there. This
    /// must come before a client can change anything, or a crash would undo the change.
    pub fn discard_older_folder(&self, entry: &SandboxHandle, live: &RunningSandbox) -> Result<()> {
        if live.has_older_folder.load(Ordering::Relaxed) {
            tokio::spawn(self.discard_folder(&entry.id)?);
            live.has_older_folder.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    async fn move_timeout(
        &self,
        entry: &SandboxHandle,
        life: &SandboxState,
        ends_at: Timestamp,
    ) -> ApiResult<()> {
        if matches!(life, SandboxState::Paused { .. } | SandboxState::Gone) {
            return Err(not_running(life));
        }
        let frozen = entry.live().filter(|it| it.freezer.is_frozen_for(FreezeReason::PauseFailed));
        self.update(entry, |facts| {
            // Had its pause worked, its client would now resume it.
            if frozen.is_some() {
                facts.begin_run(Duration::ZERO);
            }
            facts.ends_at = ends_at;
        })?;
        if let Some(live) = frozen.filter(|_| !self.is_draining()) {
            live.freezer.thaw(FreezeReason::PauseFailed).await?;
            announce("thawed", entry, "request");
        } else if matches!(life, SandboxState::Suspended { .. }) {
            self.database.sync().await?;
        }
        Ok(())
    }

    /// Adopts an orphan or resumes a suspended sandbox, and leaves any other as it is.
    async fn bring_back(
        self: &Arc<Self>,
        entry: &Arc<SandboxHandle>,
        life: &mut SandboxState,
    ) -> ApiResult<()> {
        match life {
            SandboxState::Orphaned { .. } => return self.adopt(entry, life).await,
            SandboxState::Suspended { .. } => {}
            _ => return Ok(()),
        }
        let (_open, project) = (self.shutdown_guard()?, self.project_of(entry)?);
        let facts = entry.facts();
        let policy = grants::on_unasked_return(self, &project, &facts).await?;
        let carry_on = |facts: &mut SandboxRecord| facts.running_since = Timestamp::now();
        let guest = self.restore(&project, entry, policy, carry_on).await?;
        if let SandboxState::Suspended { shares } = mem::replace(life, SandboxState::Gone) {
            self.set_resumed(entry, life, guest, shares);
            announce("resumed", entry, if facts.was_idle { "idle" } else { "drain" });
        }
        Ok(())
    }

    /// Starts the guest from its paused folder, which stays, and applies `change` to its facts.
    async fn restore(
        &self,
        project: &Project,
        entry: &SandboxHandle,
        policy: Policy,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> ApiResult<(Sandbox, PriorState)> {
        let folder = self.folder_of(&entry.id);
        let _turn = self.admission.queue(&project.name).await?;
        // A resume copies the disk, and frees more than that. So a project's cap never stops one.
        let bytes = disk::size_of_saved_guest(&folder);
        let _space = self.claim_disk(Asker::Daemon, bytes)?;
        let log_settings = LogSettings::of(&policy);
        let options = self.restore_options(project, policy.into());
        let sandbox = Sandbox::resume_with(&self.installation, &folder, options).await;
        let sandbox = sandbox.map_err(|error| ApiError::internal(&error))?;
        self.database.note_log(sandbox.id(), &entry.id, &entry.project)?;
        self.update(entry, |facts| {
            change(facts);
            facts.log_settings = Some(log_settings);
            // If we die while the folder is still there, the next daemon resumes it again.
            (facts.was_drained, facts.was_idle) = (true, false);
        })?;
        sandbox.allow_adoption()?;
        if sandbox.id().to_string() != entry.id {
            report::event("new_log", json!({ "sandbox": entry.id, "log": sandbox.id() }));
        }
        Ok((sandbox, PriorState::Saved(bytes)))
    }

    /// Puts a restored guest into service. Its folder stays for a moment, so that a daemon that dies
    /// before its client has the answer leaves a sandbox that can be resumed.
    fn set_resumed(
        self: &Arc<Self>,
        entry: &Arc<SandboxHandle>,
        life: &mut SandboxState,
        guest: (Sandbox, PriorState),
        shares: Shares,
    ) {
        self.set_running(entry, life, guest, shares);
        let Some(live) = entry.live() else { return };
        live.has_older_folder.store(true, Ordering::Relaxed);
        let (node, entry) = (self.clone(), entry.clone());
        tokio::spawn(async move {
            tokio::select! {
                () = live.ended() => {}
                () = sleep(OLDER_FOLDER_LIFE) => {
                    let _ = node.discard_older_folder(&entry, &live).inspect_err(report::error);
                }
            }
        });
    }
}
