//! What a sandbox has only while it runs: its guest, its commands, its watches and its last use.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, Weak};

use bellglass_machine::{FreezeReason, Freezer, Killer};
use bellglass_policy::Policy;
use bellglass_sandbox::{Guest, Sandbox, SandboxContext};
use hyper::StatusCode;
use tokio::sync::{OnceCell, Semaphore, watch};
use tokio::time::Instant;

use super::envd::{Accounts, Processes, Watchers};
use super::error::{ApiError, ApiResult};
use super::usage::Samples;
use super::{disk, lock};

pub struct RunningSandbox {
    pub guest: Guest,
    pub freezer: Freezer,
    pub killer: Killer,
    pub vmm_pid: Option<u32>,
    disk: Weak<File>,
    /// At least as many bytes as the memory file that the guest was restored from holds.
    pub restored_bytes: u64,
    /// Whether the paused folder that it was resumed from is still there.
    pub has_older_folder: AtomicBool,
    /// The version of its project's policy file that its own policy was last compared with.
    pub reviewed_policy: Mutex<Weak<Policy>>,
    pub processes: Processes,
    pub watchers: Watchers,
    pub samples: Samples,
    pub accounts: OnceCell<Accounts>,
    /// These two bound the calls at once that each hold much memory.
    pub listings: Semaphore,
    pub inputs: Semaphore,
    /// How many requests inside the sandbox are under way, and when the last one ended.
    usage: Mutex<(usize, Instant)>,
    /// When it was last used in any other way, which did not reach the guest.
    other_use: Mutex<Instant>,
    is_over: watch::Sender<bool>,
}

/// While one exists, its sandbox is not idle.
pub struct InUse(pub Arc<RunningSandbox>);

impl RunningSandbox {
    pub fn new(sandbox: &Sandbox, restored_bytes: u64) -> Arc<Self> {
        Arc::new(Self {
            guest: sandbox.guest().clone(),
            freezer: sandbox.freezer().clone(),
            killer: sandbox.killer(),
            vmm_pid: sandbox.vmm_pid(),
            disk: sandbox.disk(),
            restored_bytes,
            has_older_folder: false.into(),
            reviewed_policy: Mutex::default(),
            processes: Processes::default(),
            watchers: Watchers::default(),
            samples: Samples::default(),
            accounts: OnceCell::new(),
            listings: Semaphore::new(2),
            inputs: Semaphore::new(8),
            usage: Mutex::new((0, Instant::now())),
            other_use: Mutex::new(Instant::now()),
            is_over: watch::Sender::default(),
        })
    }

    /// How much of the host's disk the guest's own disk takes.
    pub fn disk_bytes(&self) -> u64 {
        let disk = self.disk.upgrade().and_then(|disk| disk.metadata().ok());
        disk.map_or(0, |disk| disk.blocks() * 512)
    }

    /// A request for a frozen guest is refused, since it would wait without end.
    pub fn refuse_if_frozen(&self) -> ApiResult<()> {
        let unavailable = |why| Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why));
        match self.freezer.reason() {
            None | Some(FreezeReason::Saved) => Ok(()),
            Some(FreezeReason::DiskSpace) => {
                Err(disk::no_space("the sandbox is frozen until its project has disk space again"))
            }
            Some(FreezeReason::AuditLog) => {
                unavailable("the sandbox is frozen until the host can write its audit log again")
            }
            Some(FreezeReason::PauseFailed) => {
                unavailable("the sandbox is frozen until it can be paused; connect to it to go on")
            }
        }
    }

    pub fn context(&self) -> &Arc<SandboxContext> {
        self.guest.context()
    }

    pub fn enter(self: &Arc<Self>) -> InUse {
        lock(&self.usage).0 += 1;
        InUse(self.clone())
    }

    /// Starts the idle limit anew.
    pub fn note_use(&self) {
        *lock(&self.other_use) = Instant::now();
    }

    /// Returns when the sandbox was last used in any way.
    pub fn idle_since(&self) -> Instant {
        self.last_request_inside().max(*lock(&self.other_use))
    }

    /// Returns when a request last reached the guest.
    pub fn last_request_inside(&self) -> Instant {
        let (users, last_use) = *lock(&self.usage);
        if users == 0 { last_use } else { Instant::now() }
    }

    /// It has been paused or killed.
    pub fn end(&self) {
        self.is_over.send_replace(true);
    }

    pub async fn ended(&self) {
        let _ = self.is_over.subscribe().wait_for(|is_over| *is_over).await;
    }

    /// An error that comes of the guest's end is no fault of the host's.
    pub fn problem(&self, error: anyhow::Error) -> ApiError {
        if *self.is_over.borrow() || self.guest.exit_watch.has_exited() {
            ApiError::gone()
        } else {
            error.into()
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut usage = lock(&self.0.usage);
        *usage = (usage.0 - 1, Instant::now());
    }
}

impl std::ops::Deref for InUse {
    type Target = Arc<RunningSandbox>;

    fn deref(&self) -> &Arc<RunningSandbox> {
        &self.0
    }
}
