//! Suspending every running sandbox when the daemon is told to stop, for the next daemon to resume.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bellglass_core::report;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Node, PauseCause};
use crate::handle::SandboxState;

/// How often a drain tries to pause a sandbox before it leaves that one for adoption.
const ATTEMPTS: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Node {
    /// Starts no more guests, and pauses those that run. Returns how many could not be paused, and
    /// are left frozen for the next daemon to adopt. The caller must not drop those.
    ///
    /// A guest on an emulated host ends with this process, so its pause is tried again until it
    /// works, or until `give_up` is ready.
    pub async fn drain(self: &Arc<Self>, give_up: impl Future<Output = ()>) -> usize {
        self.is_draining.store(true, Ordering::Relaxed);
        self.pools.close().await;
        // The starts under way may be slow, and must not keep the rest from being saved.
        self.suspend_all().await;
        let _none_starting = self.starting.write().await;
        let mut left = self.suspend_all().await;

        tokio::pin!(give_up);
        let mut attempts = 2;
        while left > 0 && (attempts < ATTEMPTS || self.options.emulated) {
            if attempts == ATTEMPTS {
                let why = "sandboxes on an emulated host cannot be paused, and would be lost. Free \
                           some disk space, or signal the daemon again to lose them";
                report::event("drain_blocked", json!({ "sandboxes": left, "error": why }));
            }
            tokio::select! {
                () = &mut give_up => break,
                () = sleep(RETRY_DELAY) => {}
            }
            left = self.suspend_all().await;
            attempts = attempts.saturating_add(1);
        }

        for live in self.all().iter().filter_map(|entry| entry.live()) {
            let log = &live.context().log;
            log.detach();
            let _ = log.sync().await.map_err(anyhow::Error::from).inspect_err(report::error);
        }
        left
    }

    /// Tries once to suspend each running sandbox, a few at a time. Returns how many still run.
    async fn suspend_all(self: &Arc<Self>) -> usize {
        let mut pauses = JoinSet::new();
        for entry in self.all() {
            let node = self.clone();
            pauses.spawn(async move {
                let mut life = entry.life.lock().await;
                if matches!(*life, SandboxState::Running { .. }) {
                    let _ = node.pause_or_freeze(&entry, &mut life, PauseCause::Drain).await;
                }
                matches!(*life, SandboxState::Running { .. } | SandboxState::Orphaned { .. })
            });
        }
        pauses.join_all().await.into_iter().filter(|still_runs| *still_runs).count()
    }
}
