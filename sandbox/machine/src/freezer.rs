//! Stops a running guest's vCPUs for as long as there is a reason to, and loses nothing by it.
//!
//! Freezing needs no free space and no answer from the guest. So it is what the host does to a
//! sandbox that may not run on, but that can be neither paused nor killed.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::refresh::{self, Identity};
use bellglass_storage::snapshot::Snapshotter;
use tokio::task::spawn_blocking;

/// Why a guest may not run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FreezeReason {
    /// The guest went on writing to its disk when there was no room for it.
    DiskSpace,
    /// The sandbox's audit log cannot be written.
    AuditLog,
    /// The sandbox is due to be paused, and the pause has failed.
    PauseFailed,
    /// The guest has been saved for a later resume, and must not run past that instant.
    Saved,
}

/// Freezes and thaws one guest. Clones act on the same guest, and none keeps it alive.
#[derive(Clone)]
pub struct Freezer {
    reasons: Arc<Mutex<BTreeSet<FreezeReason>>>,
    /// Its lock is held for a whole snapshot, so no thaw can come in the middle of one.
    snapshotter: Weak<Mutex<dyn Snapshotter + Send>>,
    agent: AgentClient,
}

impl Freezer {
    /// Makes the freezer of a guest that is running.
    pub fn new(snapshotter: Weak<Mutex<dyn Snapshotter + Send>>, agent: AgentClient) -> Self {
        Self { reasons: Arc::default(), snapshotter, agent }
    }

    /// Returns why the guest is frozen, if it is.
    pub fn reason(&self) -> Option<FreezeReason> {
        self.reasons().first().copied()
    }

    /// Says whether `reason` is among the reasons.
    pub fn is_frozen_for(&self, reason: FreezeReason) -> bool {
        self.reasons().contains(&reason)
    }

    /// Adds a reason, which counts at once. The future ends when the vCPUs have stopped.
    pub fn freeze(&self, reason: FreezeReason) -> impl Future<Output = Result<()>> + use<> {
        self.reasons().insert(reason);
        self.clone().apply()
    }

    /// Withdraws one reason at once. The guest runs on if that was the last.
    pub fn thaw(&self, reason: FreezeReason) -> impl Future<Output = Result<()>> + use<> {
        let freezer = self.reasons().remove(&reason).then(|| self.clone());
        async move {
            let Some(freezer) = freezer else { return Ok(()) };
            freezer.clone().apply().await?;
            if freezer.reason().is_none() {
                // The guest's wall clock has stood still. A slow agent holds up nobody but itself.
                let set_clock = refresh::request(Identity::Preserve)?;
                tokio::spawn(async move { freezer.agent.ask(&set_clock).await });
            }
            Ok(())
        }
    }

    /// Notes that the guest has been saved and is stopped. The caller holds the snapshotter's lock.
    pub fn note_saved(&self) {
        self.reasons().insert(FreezeReason::Saved);
    }

    /// Stops the guest again after a snapshot has let it run on, if it is to be frozen.
    pub fn refreeze(&self, snapshotter: &dyn Snapshotter) -> Result<()> {
        if self.reason().is_some() { snapshotter.pause_vcpus() } else { Ok(()) }
    }

    /// Brings the vCPUs into line with the reasons.
    async fn apply(self) -> Result<()> {
        spawn_blocking(move || {
            let Some(snapshotter) = self.snapshotter.upgrade() else { return Ok(()) };
            let snapshotter = snapshotter.lock().unwrap_or_else(PoisonError::into_inner);
            if self.reason().is_some() {
                snapshotter.pause_vcpus()
            } else {
                snapshotter.resume_vcpus()
            }
        })
        .await?
    }

    fn reasons(&self) -> MutexGuard<'_, BTreeSet<FreezeReason>> {
        self.reasons.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
