//! One sandbox as the daemon knows it, running or paused.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bellglass_audit::Timestamp;
use bellglass_sandbox::{Orphan, Sandbox};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::admission::QuotaReservation;
use super::error::ApiError;
use super::grants::{LogSettings, NetworkOverrides};
use super::node::TokenHolders;
use super::running::RunningSandbox;
use super::{Domain, lock};

pub struct SandboxHandle {
    pub id: String,
    pub project: String,
    /// Below which its ports have their hosts.
    pub domain: String,
    /// Requests share them, and a change replaces them.
    pub facts: Mutex<Arc<SandboxRecord>>,
    /// Is held for the whole of a pause, a resume, a fork or a kill.
    pub life: tokio::sync::Mutex<SandboxState>,
    /// Apart from `life`, so that asking about a sandbox never waits for it.
    pub live: Mutex<Option<Arc<RunningSandbox>>>,
    /// Whether `life` is [`SandboxState::Paused`], for the same reason.
    is_paused: AtomicBool,
    /// Wakes the task that enforces its deadlines, when its state or its facts have changed.
    pub changed: Notify,
    /// Tells of each time that its tokens are replaced.
    pub token_changes: watch::Sender<()>,
    /// How many bytes of the host's disk it took when it was last measured.
    pub disk_use: AtomicU64,
    /// When and why waking it last failed. The requests that were waiting then get the same answer.
    pub wake_failure: Mutex<Option<(Instant, ApiError)>>,
}

pub enum SandboxState {
    Running {
        sandbox: Box<Sandbox>,
        shares: Shares,
    },
    /// The daemon has paused it, for being idle or at a shutdown. To its clients it is running, and
    /// it keeps its shares, so that waking it is never refused.
    Suspended {
        shares: Shares,
    },
    /// Its guest has outlived an earlier daemon, and this one has not yet adopted it.
    Orphaned {
        orphan: Box<Orphan>,
        shares: Shares,
    },
    Paused {
        seat: QuotaReservation,
    },
    Gone,
}

/// What a running sandbox takes of its project's caps and of the host.
pub struct Shares {
    /// Its place among the project's sandboxes, which a paused one keeps.
    pub seat: QuotaReservation,
    /// Its memory and its vCPUs.
    pub _compute: QuotaReservation,
}

/// What the database keeps of it, as JSON. A later field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxRecord {
    pub template: String,
    pub cpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u64,
    /// Whom commands run as, and where, unless they say.
    pub user: Option<String>,
    pub folder: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub narrowing: NetworkOverrides,
    /// What its policy last said of its log, for a time when that policy cannot be read.
    pub log_settings: Option<LogSettings>,
    pub pauses_at_deadline: bool,
    pub access_token: String,
    pub traffic_token: String,
    #[serde(default)]
    pub token_holders: TokenHolders,
    pub started_at: Timestamp,
    pub ends_at: Timestamp,
    /// How long it ran from a client's last create or resume until it was last suspended.
    pub has_run_for: Duration,
    /// Its start or its last resume, which may have been under an earlier daemon.
    pub running_since: Timestamp,
    /// If it has a paused folder, a daemon is to resume it unasked.
    pub was_drained: bool,
    /// If it has a paused folder, the next request for it is to resume it.
    #[serde(default)]
    pub was_idle: bool,
}

impl SandboxRecord {
    /// How long a running sandbox has run since a client created or resumed it.
    pub fn lifetime(&self) -> Duration {
        self.has_run_for
            + Duration::from_nanos(Timestamp::now().0.saturating_sub(self.running_since.0))
    }

    pub fn time_left(&self) -> Duration {
        Duration::from_nanos(self.ends_at.0.saturating_sub(Timestamp::now().0))
    }

    /// Starts the count of its lifetime anew, and has it run for `timeout`.
    pub fn begin_run(&mut self, timeout: Duration) {
        // In this order, a timeout as long as the maximum lifetime falls due first.
        self.ends_at = from_now(timeout);
        self.running_since = Timestamp::now();
        self.has_run_for = Duration::ZERO;
    }
}

impl SandboxHandle {
    pub fn new(id: String, project: String, domain: &Domain, facts: SandboxRecord) -> Arc<Self> {
        Arc::new(Self {
            id,
            project,
            domain: domain.authority(),
            facts: Arc::new(facts).into(),
            life: SandboxState::Gone.into(),
            live: Mutex::default(),
            is_paused: false.into(),
            changed: Notify::new(),
            token_changes: watch::Sender::default(),
            disk_use: 0.into(),
            wake_failure: Mutex::default(),
        })
    }

    /// Whether its clients see it as running, which they do unless it is [`SandboxState::Paused`].
    pub fn is_running(&self) -> bool {
        !self.is_paused.load(Ordering::Relaxed)
    }

    /// Changes its state. `life` is the locked [`SandboxHandle::life`].
    pub fn set_life(&self, life: &mut SandboxState, next: SandboxState) {
        self.is_paused.store(matches!(next, SandboxState::Paused { .. }), Ordering::Relaxed);
        *life = next;
        self.changed.notify_one();
    }

    pub fn facts(&self) -> Arc<SandboxRecord> {
        lock(&self.facts).clone()
    }

    pub fn live(&self) -> Option<Arc<RunningSandbox>> {
        lock(&self.live).clone()
    }
}

pub fn from_now(duration: Duration) -> Timestamp {
    Timestamp(Timestamp::now().0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
}
