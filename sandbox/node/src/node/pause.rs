//! Pausing a sandbox: at a client's request, at a deadline, for being idle, or for a shutdown.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bellglass_core::report;
use bellglass_machine::FreezeReason;
use bellglass_sandbox::NotPaused;

use super::{Node, announce, not_running};
use crate::disk::{self, Asker};
use crate::error::{ApiError, ApiResult};
use crate::handle::{SandboxHandle, SandboxRecord, SandboxState};
use crate::lock;
use crate::running::RunningSandbox;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PauseCause {
    Request,
    Timeout,
    MaxLifetime,
    Idle,
    Drain,
}

impl PauseCause {
    fn name(self) -> &'static str {
        match self {
            Self::Request => "request",
            Self::Timeout => "timeout",
            Self::MaxLifetime => "max lifetime",
            Self::Idle => "idle",
            Self::Drain => "drain",
        }
    }

    /// Whether the sandbox's clients go on seeing it as running.
    fn suspends(self) -> bool {
        matches!(self, Self::Idle | Self::Drain)
    }

    /// Notes how a daemon is to treat the sandbox once it has a paused folder.
    fn mark(self, facts: &mut SandboxRecord) {
        facts.was_drained = self == Self::Drain;
        facts.was_idle = self == Self::Idle;
    }
}

impl Node {
    pub async fn pause(self: &Arc<Self>, entry: &Arc<SandboxHandle>) -> ApiResult<()> {
        let mut life = entry.life.lock().await;
        self.pause_locked(entry, &mut life, PauseCause::Request).await
    }

    /// Pauses a sandbox that may not run on. If that fails, its guest is frozen and loses nothing.
    pub async fn pause_or_freeze(
        self: &Arc<Self>,
        entry: &Arc<SandboxHandle>,
        life: &mut SandboxState,
        cause: PauseCause,
    ) -> ApiResult<()> {
        let paused = self.pause_locked(entry, life, cause).await;
        if paused.is_err()
            && let Some(live) = entry.live()
            && !live.freezer.is_frozen_for(FreezeReason::PauseFailed)
        {
            announce("frozen", entry, "pause failed");
            let _ = live.freezer.freeze(FreezeReason::PauseFailed).await.inspect_err(report::error);
        }
        paused
    }

    /// Pauses or suspends a sandbox. If that fails, it stays as it was.
    pub async fn pause_locked(
        self: &Arc<Self>,
        entry: &Arc<SandboxHandle>,
        life: &mut SandboxState,
        cause: PauseCause,
    ) -> ApiResult<()> {
        if matches!(life, SandboxState::Orphaned { .. }) {
            self.adopt(entry, life).await?;
        }
        match (&*life, entry.live()) {
            (SandboxState::Running { .. }, Some(live)) => {
                let saved = self.save(entry, life, &live, cause).await;
                if let Err(problem) = &saved {
                    report::event(
                        "pause_failed",
                        serde_json::json!({
                            "sandbox": entry.id, "cause": cause.name(), "error": problem.message(),
                        }),
                    );
                }
                saved
            }
            (SandboxState::Suspended { .. }, _) if !cause.suspends() => {
                self.update_durably(entry, |facts| cause.mark(facts)).await?;
                if let SandboxState::Suspended { shares } = mem::replace(life, SandboxState::Gone) {
                    entry.set_life(life, SandboxState::Paused { seat: shares.seat });
                }
                announce("paused", entry, cause.name());
                Ok(())
            }
            _ => Err(not_running(life)),
        }
    }

    /// Writes a running sandbox to its folder, and ends its VMM.
    async fn save(
        &self,
        entry: &SandboxHandle,
        life: &mut SandboxState,
        live: &Arc<RunningSandbox>,
        cause: PauseCause,
    ) -> ApiResult<()> {
        let _turn = tokio::select! {
            turn = self.admission.queue_pause(&entry.project) => turn,
            _ = live.guest.exit_watch.wait() => return Err(ApiError::gone()),
        };
        let asker = match cause {
            PauseCause::Request => Asker::Client(&self.project_of(entry)?),
            _ => Asker::Daemon,
        };
        let _space = self.claim_disk(asker, self.room_to_save(entry, live))?;
        // The folder of its last pause may still be there, if it has only just been resumed.
        live.has_older_folder.store(false, Ordering::Relaxed);
        self.discard_folder(&entry.id)?.await;
        // This comes first, so that no crash leaves a paused sandbox that would be resumed unasked.
        self.update_durably(entry, |facts| cause.mark(facts)).await?;

        if cause == PauseCause::Idle {
            if live.idle_since().elapsed() < self.options.idle_limit {
                return Ok(());
            }
            // A request that comes from here on waits for the pause, and then wakes the sandbox.
            lock(&entry.live).take();
        }
        let SandboxState::Running { sandbox, shares } = mem::replace(life, SandboxState::Gone)
        else {
            unreachable!("the caller has locked a running sandbox's life");
        };
        let folder = self.folder_of(&entry.id);
        if let Err(NotPaused { sandbox, cause }) = sandbox.pause(&folder).await {
            *lock(&entry.live) = Some(live.clone());
            *life = SandboxState::Running { sandbox, shares };
            return Err(ApiError::internal(&cause));
        }

        lock(&entry.live).take();
        live.end();
        let bytes = disk::size_of_folder(&folder) + live.context().log.len();
        entry.disk_use.store(bytes, Ordering::Relaxed);
        let next = match cause.suspends() {
            true => SandboxState::Suspended { shares },
            false => SandboxState::Paused { seat: shares.seat },
        };
        entry.set_life(life, next);
        announce("paused", entry, cause.name());
        // Its folder and its older record are enough to resume it.
        let noted = self.update(entry, |facts| facts.has_run_for = facts.lifetime());
        let _ = noted.inspect_err(report::error);
        Ok(())
    }
}
