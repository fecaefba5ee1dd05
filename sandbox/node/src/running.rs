//! What a sandbox has only while it runs: its guest, its commands, its watches and its last use.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bellglass_audit::lock;
use bellglass_commands::{AccountsCache, Commands, LiveGuest, Watches};
use bellglass_core::SaveMode;
use bellglass_machine::cpu_limit::cpu_seconds;
use bellglass_machine::{FreezeReason, Freezer, HostProfile};
use bellglass_policy::Policy;
use bellglass_sandbox::{Sandbox, SandboxContext};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::disk;
use crate::error::{ServiceError, ServiceResult};
use crate::samples::{Samples, Sampling};

/// How much memory a template's snapshot is assumed to hold. The disk's reserve covers a larger one.
const TEMPLATE_MEMORY: u64 = 128 << 20;

const LISTINGS_AT_ONCE: usize = 2;
const INPUTS_AT_ONCE: usize = 8;

/// What a guest had done before it came to this daemon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum History {
    /// It is a new clone of a template, with no commands.
    Blank,
    /// It comes from a saved folder that takes so many bytes.
    Saved(u64),
    /// It is a fork, or has been adopted.
    Used,
}

/// A guest as its owner holds it. Dropping it destroys the guest.
pub struct OwnedGuest {
    pub sandbox: Sandbox,
    pub live: Arc<RunningSandbox>,
    /// The number that a resume has given its VM, for the sandbox's record.
    pub vm_number: u64,
}

/// The part of a running sandbox that requests share. It does not keep the guest alive.
pub struct RunningSandbox {
    /// The audited way to the guest's agent.
    pub guest: LiveGuest,
    /// The commands that clients have started.
    pub commands: Arc<Commands>,
    /// The watches that clients have opened.
    pub watches: Watches,
    /// The turns to make a long answer, each of which holds much memory.
    pub listings: Semaphore,
    /// The turns to send a command input, for the same reason.
    pub inputs: Semaphore,
    pub(crate) accounts: AccountsCache,
    pub(crate) samples: Samples,
    pub(crate) sampling: Mutex<Sampling>,
    pub(crate) freezer: Freezer,
    pub(crate) vmm_pid: Option<u32>,
    /// The version of its project's policy file that its own policy was last compared with.
    pub(crate) reviewed_policy: Mutex<Weak<Policy>>,
    disk: Weak<File>,
    memory_bytes: u64,
    /// At least as many bytes as the memory file that the guest was restored from holds.
    restored_bytes: u64,
    activity: Mutex<Activity>,
}

struct Activity {
    requests_under_way: usize,
    /// When the last request inside the sandbox ended.
    last_request: Instant,
    /// When it was last used in any other way, which did not reach the guest.
    last_other_use: Instant,
}

/// A request's hold on a running sandbox, which is not idle while one exists.
pub struct InUse(Arc<RunningSandbox>);

impl OwnedGuest {
    /// Prepares a guest that has just started for service.
    pub fn new(mut sandbox: Sandbox, history: History) -> Self {
        let guest = LiveGuest::new(sandbox.guest().clone());
        let memory_bytes = u64::from(sandbox.spec().memory_mib) << 20;
        let live = Arc::new(RunningSandbox {
            commands: Commands::new(guest.clone(), history == History::Blank),
            guest,
            watches: Watches::default(),
            listings: Semaphore::new(LISTINGS_AT_ONCE),
            inputs: Semaphore::new(INPUTS_AT_ONCE),
            accounts: AccountsCache::knowing(&sandbox.take_passwd().unwrap_or_default()),
            samples: Samples::default(),
            sampling: Mutex::default(),
            freezer: sandbox.freezer().clone(),
            vmm_pid: sandbox.vmm_pid(),
            reviewed_policy: Mutex::default(),
            disk: sandbox.disk(),
            memory_bytes,
            restored_bytes: match history {
                History::Blank => TEMPLATE_MEMORY,
                History::Saved(bytes) => bytes,
                History::Used => memory_bytes,
            },
            activity: Mutex::new(Activity {
                requests_under_way: 0,
                last_request: Instant::now(),
                last_other_use: Instant::now(),
            }),
        });
        Self { sandbox, live, vm_number: 0 }
    }
}

impl RunningSandbox {
    /// Returns the sandbox's log, egress and secrets.
    pub fn context(&self) -> &Arc<SandboxContext> {
        self.guest.context()
    }

    /// Classifies a failure to use the guest. One that comes of its end is no fault of the host's.
    pub fn classify(&self, error: anyhow::Error) -> ServiceError {
        self.guest.classify(error).into()
    }

    /// Returns how much of the host's disk the guest's own disk takes. It blocks.
    pub(crate) fn disk_bytes(&self) -> u64 {
        let disk = self.disk.upgrade().and_then(|disk| disk.metadata().ok());
        disk.map_or(0, |disk| disk.blocks() * 512)
    }

    /// Returns the CPU time that the VMM has used, if it is a process of this machine's. That includes
    /// all of the guest's, and reading it does not wake the guest.
    pub(crate) fn vmm_cpu_time(&self) -> Option<Duration> {
        let stat = File::open(format!("/proc/{}/stat", self.vmm_pid?)).ok()?;
        Duration::try_from_secs_f64(cpu_seconds(&stat).ok()?).ok()
    }

    /// Returns the most that saving the guest writes: its disk, and its memory twice, since the
    /// VMM's file may have to be copied out of the jail. Some hosts make another copy of both. It blocks.
    pub(crate) fn room_to_save(&self, host: HostProfile, mode: SaveMode) -> u64 {
        let copies = host.copies_while_saving;
        if mode == SaveMode::Filesystem {
            // Flushing may add to the disk what the guest has only in its memory.
            return copies * self.disk_bytes() + self.memory_bytes / 2;
        }
        // Pages that the guest has never touched are holes in the file.
        let touched =
            self.vmm_pid.and_then(resident_bytes).map(|bytes| bytes + self.restored_bytes);
        let memory = touched.unwrap_or(self.memory_bytes).min(self.memory_bytes);
        copies * (self.disk_bytes() + memory) + memory
    }

    /// Refuses a request for a frozen guest, since it would wait without end.
    pub(crate) fn refuse_if_frozen(&self) -> ServiceResult<()> {
        Err(match self.freezer.reason() {
            None | Some(FreezeReason::Saved) => return Ok(()),
            Some(FreezeReason::DiskSpace) => {
                disk::no_space("the sandbox is frozen until its project has disk space again")
            }
            Some(FreezeReason::AuditLog) => ServiceError::unavailable(
                "the sandbox is frozen until the host can write its audit log again",
            ),
            Some(FreezeReason::PauseFailed) => ServiceError::unavailable(
                "the sandbox is frozen until it can be paused; connect to it to go on",
            ),
        })
    }

    pub(crate) fn enter(self: &Arc<Self>) -> InUse {
        lock(&self.activity).requests_under_way += 1;
        InUse(self.clone())
    }

    /// Starts the idle limit anew.
    pub(crate) fn note_use(&self) {
        lock(&self.activity).last_other_use = Instant::now();
    }

    /// Returns when the sandbox was last used in any way.
    pub(crate) fn idle_since(&self) -> Instant {
        let last_request = self.last_request_inside();
        last_request.max(lock(&self.activity).last_other_use)
    }

    /// Returns when a request last reached the guest, which is now while one is under way.
    pub(crate) fn last_request_inside(&self) -> Instant {
        let activity = lock(&self.activity);
        if activity.requests_under_way == 0 { activity.last_request } else { Instant::now() }
    }
}

fn resident_bytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok().map(|kib| kib << 10)
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut activity = lock(&self.0.activity);
        activity.requests_under_way -= 1;
        activity.last_request = Instant::now();
    }
}

impl Deref for InUse {
    type Target = Arc<RunningSandbox>;

    fn deref(&self) -> &Arc<RunningSandbox> {
        &self.0
    }
}
