//! One sandbox as a front sees it: who owns it, its record, and whether it runs.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bellglass_lifecycle::{Handle, Phase, Recovered, Shares};

use crate::backend::NodeBackend;
use crate::error::ServiceResult;
use crate::record::SandboxRecord;
use crate::running::OwnedGuest;

/// A reference to a sandbox, running or paused. Asking it something never waits, and changes are
/// made through the [`SandboxService`](crate::SandboxService).
pub struct SandboxHandle {
    /// The sandbox's id, which is also that of its first audit log.
    pub id: String,
    /// The name of its project.
    pub project: String,
    /// How many bytes of the host's disk it took when it was last measured.
    pub(crate) disk_use: Arc<AtomicU64>,
    pub(crate) owner: Handle<NodeBackend>,
}

impl SandboxHandle {
    /// Stores a sandbox whose guest has just started, and starts its owner.
    pub(crate) async fn admit(
        backend: NodeBackend,
        guest: OwnedGuest,
        record: SandboxRecord,
        shares: Shares,
    ) -> ServiceResult<Arc<Self>> {
        let owner = bellglass_lifecycle::admit(backend.clone(), guest, record, shares).await?;
        Ok(Self::new(backend, owner))
    }

    /// Starts the owner of a sandbox that an earlier daemon left.
    pub(crate) fn recover(
        backend: NodeBackend,
        found: Recovered<NodeBackend>,
        record: SandboxRecord,
        shares: Shares,
    ) -> Arc<Self> {
        let owner = bellglass_lifecycle::recover(backend.clone(), found, record, shares);
        Self::new(backend, owner)
    }

    fn new(backend: NodeBackend, owner: Handle<NodeBackend>) -> Arc<Self> {
        Arc::new(Self {
            id: backend.id,
            project: backend.project,
            disk_use: backend.disk_use,
            owner,
        })
    }

    /// Returns the sandbox's record as it is now.
    pub fn record(&self) -> Arc<SandboxRecord> {
        self.owner.record()
    }

    /// Says whether its clients see it as running, which they do unless it is paused.
    pub fn is_running(&self) -> bool {
        self.owner.phase() != Phase::Paused
    }

    /// Says whether its guest is in a VM of this daemon's, and so needs no waking.
    pub fn is_awake(&self) -> bool {
        self.owner.live().is_some()
    }

    /// Starts the idle limit anew, since a client has shown interest.
    pub fn note_use(&self) {
        if let Some(live) = self.owner.live() {
            live.note_use();
        }
    }

    /// Waits until the tokens in `record` no longer work, because a key has been revoked.
    pub async fn tokens_replaced(&self, record: &SandboxRecord) {
        self.owner.wait_for_record(|now| now.access_token != record.access_token).await;
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.owner.phase() == Phase::Stopped
    }
}
