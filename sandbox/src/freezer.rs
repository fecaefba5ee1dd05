//! Stops a running guest's vCPUs for as long as there is a reason to, and loses nothing by it.
//!
//! Freezing needs no free space and no answer from the guest. So it is what the host does to a
//! sandbox that may not run on, but that can be neither paused nor killed.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use anyhow::Result;
use tokio::task::spawn_blocking;

use crate::Guest;
use crate::refresh::{self, Persona};
use crate::snapshot::Record;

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

/// Clones act on the same guest, and none keeps it alive.
#[derive(Clone)]
pub struct Freezer {
    reasons: Arc<Mutex<BTreeSet<FreezeReason>>>,
    /// Its lock is held for a whole snapshot, so no thaw can come in the middle of one.
    recorder: Weak<Mutex<dyn Record + Send>>,
    guest: Guest,
}

impl Freezer {
    pub fn new(recorder: Weak<Mutex<dyn Record + Send>>, guest: Guest) -> Self {
        Self { reasons: Arc::default(), recorder, guest }
    }

    /// Why the guest is frozen, if it is.
    pub fn reason(&self) -> Option<FreezeReason> {
        self.reasons().first().copied()
    }

    pub fn is_frozen_for(&self, reason: FreezeReason) -> bool {
        self.reasons().contains(&reason)
    }

    /// The reason counts at once, and the future ends when the vCPUs have stopped.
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
                let set_clock = refresh::request(Persona::Kept)?;
                tokio::spawn(async move { freezer.guest.ask(&set_clock).await });
            }
            Ok(())
        }
    }

    /// Notes that the guest has been saved and is stopped. The caller holds the recorder's lock.
    pub fn note_saved(&self) {
        self.reasons().insert(FreezeReason::Saved);
    }

    /// Stops the guest again after a snapshot has let it run on, if it is to be frozen.
    pub fn refreeze(&self, recorder: &dyn Record) -> Result<()> {
        if self.reason().is_some() { recorder.hold() } else { Ok(()) }
    }

    /// Brings the vCPUs into line with the reasons.
    async fn apply(self) -> Result<()> {
        spawn_blocking(move || {
            let Some(recorder) = self.recorder.upgrade() else { return Ok(()) };
            let recorder = recorder.lock().unwrap_or_else(PoisonError::into_inner);
            if self.reason().is_some() { recorder.hold() } else { recorder.run_on() }
        })
        .await?
    }

    fn reasons(&self) -> MutexGuard<'_, BTreeSet<FreezeReason>> {
        self.reasons.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
