//! One sandbox as the daemon knows it, running or paused.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bellglass_audit::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::RwLock;

use super::admission::Share;
use super::grants::Narrowing;
use super::live::Live;
use super::{Domain, lock};
use crate::Sandbox;

pub struct Entry {
    pub id: String,
    pub project: String,
    /// Below which its ports have their hosts.
    pub domain: String,
    pub facts: Mutex<Facts>,
    /// Is held for the whole of a pause, a resume, a fork or a kill.
    pub life: tokio::sync::Mutex<Life>,
    /// Apart from `life`, so that asking about a sandbox never waits for it.
    pub live: Mutex<Option<Arc<Live>>>,
    /// Is held for writing while a new daemon adopts it, or resumes it after a drain.
    pub returning: Arc<RwLock<()>>,
}

pub enum Life {
    Running { sandbox: Box<Sandbox>, seat: Share, memory: Share },
    Paused { seat: Share },
    Gone,
}

/// What the database keeps of it, as JSON. A later field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    pub template: String,
    pub cpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u64,
    /// Whom commands run as, and where, unless they say.
    pub user: Option<String>,
    pub folder: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub narrowing: Narrowing,
    pub pauses_at_deadline: bool,
    pub access_token: String,
    pub traffic_token: String,
    pub idempotency_key: Option<String>,
    pub started_at: Timestamp,
    pub ends_at: Timestamp,
    /// Before its last pause.
    pub has_run_for: Duration,
    /// Its start or its last resume, which may have been under an earlier daemon.
    pub running_since: Timestamp,
    /// A daemon paused it on its way out, and the next is to resume it.
    pub was_drained: bool,
}

impl Facts {
    /// Of one that is running.
    pub fn lifetime(&self) -> Duration {
        self.has_run_for
            + Duration::from_nanos(Timestamp::now().0.saturating_sub(self.running_since.0))
    }

    pub fn time_left(&self) -> Duration {
        Duration::from_nanos(self.ends_at.0.saturating_sub(Timestamp::now().0))
    }
}

impl Entry {
    pub fn new(id: String, project: String, domain: &Domain, facts: Facts) -> Arc<Self> {
        let (live, returning) = Default::default();
        Arc::new(Self {
            id,
            project,
            domain: domain.authority(),
            facts: facts.into(),
            life: Life::Gone.into(),
            live,
            returning,
        })
    }

    /// To its clients, one that is returning has never stopped.
    pub fn is_running(&self) -> bool {
        self.live().is_some() || self.returning.try_read().is_err()
    }

    /// Whatever acts on it waits here first.
    pub async fn settled(&self) {
        drop(self.returning.read().await);
    }

    pub fn facts(&self) -> Facts {
        lock(&self.facts).clone()
    }

    pub fn live(&self) -> Option<Arc<Live>> {
        lock(&self.live).clone()
    }
}

pub fn from_now(duration: Duration) -> Timestamp {
    Timestamp(Timestamp::now().0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
}
