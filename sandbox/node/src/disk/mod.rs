//! Shares the disk of the daemon's home between projects, and keeps a reserve of it free.
//!
//! A project's room is what its cap leaves it, but never more than its part of the free space. So a
//! project that fills the disk runs out of room while the others still have some. Without room, its
//! requests that need space are refused here, and its guests that write are frozen by the [`monitor`].

mod measure;
pub mod monitor;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use bellglass_core::Home;
use bellglass_policy::Size;
use hyper::StatusCode;

pub use self::measure::{size_of_folder, size_of_saved_guest};
use super::database::Project;
use super::error::{ApiError, ApiResult};
use super::handle::SandboxHandle;
use super::lock;
use super::node::Node;
use super::running::RunningSandbox;

/// The reserve is a tenth of the file system, but at most this, unless the operator sets it.
const LARGEST_DEFAULT_RESERVE: u64 = 2 << 30;

/// Of the space that the reserve and the other projects leave, a project may take this many fifths.
const FIFTHS_FOR_A_PROJECT: i128 = 4;

/// How much memory a template's snapshot is assumed to hold. The reserve covers a larger one.
pub const TEMPLATE_MEMORY: u64 = 128 << 20;

pub struct Disk {
    folder: PathBuf,
    reserve: u64,
    /// The bytes that pauses, forks and snapshots under way may still write.
    claimed: AtomicU64,
    /// What each project has stored, beside its sandboxes.
    stored: Mutex<HashMap<String, Stored>>,
}

#[derive(Clone, Copy, Default)]
struct Stored {
    templates_and_snapshots: u64,
    ended_logs: u64,
}

/// For whom space is needed.
#[derive(Clone, Copy)]
pub enum Asker<'a> {
    /// A client's request, which must fit within its project's room.
    Client(&'a Project),
    /// Work that saves a sandbox or brings one back. It may use half of the reserve.
    Daemon,
}

/// Space that is set aside for a job until this is dropped.
pub struct Claim<'a> {
    disk: &'a Disk,
    bytes: u64,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.disk.claimed.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// How many more bytes a project may take. Either is negative once it has taken too many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Room {
    under_cap: i128,
    on_host: i128,
}

impl Room {
    fn of(used: u64, cap: Size, free: u64, reserve: u64) -> Self {
        let (used, spare) = (i128::from(used), i128::from(free) - i128::from(reserve));
        let on_host = (used + spare) * FIFTHS_FOR_A_PROJECT / 5 - used;
        Self { under_cap: i128::from(cap.0) - used, on_host }
    }

    fn bytes(self) -> i128 {
        self.under_cap.min(self.on_host)
    }
}

impl Disk {
    pub fn new(home: &Home, reserve: Option<Size>) -> Result<Self> {
        let folder = home.daemon();
        let space =
            rustix::fs::statvfs(&folder).context("cannot measure the home's file system")?;
        let size = space.f_blocks.saturating_mul(space.f_frsize);
        let reserve = reserve.map_or(LARGEST_DEFAULT_RESERVE.min(size / 10), |reserve| reserve.0);
        ensure!(
            reserve < size,
            "--disk-reserve must be less than the {} of the home's file system",
            Size(size)
        );
        Ok(Self { folder, reserve, claimed: 0.into(), stored: Mutex::default() })
    }

    /// Counts the log of a sandbox that has just ended, until all logs are next measured.
    pub fn count_ended_log(&self, project: &str, bytes: u64) {
        lock(&self.stored).entry(project.to_owned()).or_default().ended_logs += bytes;
    }

    fn free(&self) -> Result<u64> {
        let space = rustix::fs::statvfs(&self.folder).context("cannot measure the free space")?;
        Ok(space.f_bavail.saturating_mul(space.f_frsize))
    }

    /// `sandboxes` is how many bytes the project's running and paused sandboxes take.
    fn room(&self, project: &Project, sandboxes: u64, free: u64) -> Room {
        let stored = lock(&self.stored).get(&project.name).copied().unwrap_or_default();
        let used = sandboxes + stored.templates_and_snapshots + stored.ended_logs;
        Room::of(used, project.max_disk, free, self.reserve)
    }
}

impl Node {
    /// Sets `bytes` aside for a job, or refuses the job.
    ///
    /// That is the most that the job may write, and often far more than it does. So a project needs
    /// only some room, and is held to its cap by what it turns out to have taken.
    pub fn claim_disk(&self, asker: Asker, bytes: u64) -> ApiResult<Claim<'_>> {
        let (disk, free) = (&self.disk, self.disk.free()?);
        let mut floor = disk.reserve / 2;
        if let Asker::Client(project) = asker {
            let own = self.all().into_iter().filter(|entry| entry.project == project.name);
            let sandboxes = own.map(|entry| entry.disk_use.load(Ordering::Relaxed)).sum();
            let room = disk.room(project, sandboxes, free);
            if room.under_cap <= 0 {
                return Err(no_space(&format!(
                    "the project has reached its disk cap of {}",
                    project.max_disk
                )));
            }
            if room.on_host <= 0 {
                return Err(no_space("the project has taken its share of the host's disk"));
            }
            floor = disk.reserve;
        }
        if free < floor + disk.claimed.load(Ordering::Relaxed) + bytes {
            return Err(no_space("the host has too little free disk space for that"));
        }
        disk.claimed.fetch_add(bytes, Ordering::Relaxed);
        Ok(Claim { disk, bytes })
    }

    /// Refuses a build or an upload unless its project has room. What those write is counted only
    /// afterwards, so they stop while the host still has twice its reserve.
    pub fn check_room_to_build(&self, project: &str) -> ApiResult<()> {
        let project = self.database.project(project)?;
        let project = project.ok_or_else(|| ApiError::not_found("the project has been removed"))?;
        self.claim_disk(Asker::Client(&project), self.disk.reserve).map(drop)
    }

    /// The most that saving a running sandbox writes: its disk, and its memory twice, since the VMM's
    /// file is copied out of the jail. An emulated host adds another copy of both.
    pub fn room_to_save(&self, entry: &SandboxHandle, live: &RunningSandbox) -> u64 {
        let whole = u64::from(lock(&entry.facts).memory_mib) << 20;
        // Pages that the guest has never touched are holes in the file.
        let touched =
            live.vmm_pid.and_then(resident_bytes).map(|bytes| bytes + live.restored_bytes);
        let memory = touched.unwrap_or(whole).min(whole);
        let copies = if self.options.emulated { 2 } else { 1 };
        copies * (live.disk_bytes() + memory) + memory
    }
}

fn resident_bytes(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    line.split_whitespace().next()?.parse::<u64>().ok().map(|kib| kib << 10)
}

/// The refusal of whatever needs disk space that its project does not have.
pub fn no_space(why: &str) -> ApiError {
    ApiError::new(
        StatusCode::INSUFFICIENT_STORAGE,
        format!("{why}; kill a sandbox, delete a snapshot or a template, or ask the operator"),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn projects_that_each_take_all_their_room_leave_some_and_the_reserve(
            size in 1u64 << 30..1 << 44,
            caps in prop::collection::vec(1u64..1 << 45, 1..6),
        ) {
            let (reserve, mut free) = (size / 10, size);
            for cap in caps {
                let room = u64::try_from(Room::of(0, Size(cap), free, reserve).bytes()).unwrap();
                prop_assert!((1..=cap).contains(&room));
                free -= room;
                prop_assert_eq!(Room::of(room, Size(cap), free, reserve).bytes(), 0);
                prop_assert!(free > reserve);
            }
        }
    }
}
