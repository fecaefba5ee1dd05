//! The state of one fake guest, and how it is saved.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use bellglass_agent_client::ExitWatch;
use bellglass_core::SaveMode;
use bellglass_storage::snapshot::{DISK, MEMORY, STATE, Snapshotter};
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

/// Decides what goes wrong on a fake host.
pub trait Faults: Send + Sync {
    /// Marks a point at which the daemon may be killed.
    fn reach(&self, step: &'static str);

    /// Marks such a point before a step that may also fail.
    fn attempt(&self, step: &'static str) -> Result<()>;

    /// Says whether a jail that an earlier daemon left can be read now.
    fn can_read_jail(&self) -> bool;

    /// Returns the fault that the host has on purpose, if any.
    fn planted(&self) -> Option<PlantedFault>;
}

/// A fault that a test plants in the host, to show that its model finds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PlantedFault {
    /// A guest says that it has frozen its disk, but has written nothing out.
    FreezeDoesNotFlush,
    /// A jail never gets what the next daemon needs to adopt its guest.
    AdoptionIsNeverAllowed,
}

/// A guest that a daemon of this process is connected to.
pub struct Guest {
    /// The jail that holds its files.
    pub folder: PathBuf,
    pub faults: Arc<dyn Faults>,
    pub exit_watch: ExitWatch,
    exit: watch::Sender<Option<String>>,
    /// The files change only under this lock, so a write is wholly before a snapshot or after it.
    state: Mutex<State>,
    state_changed: Notify,
}

#[derive(Default)]
struct State {
    are_vcpus_stopped: bool,
    is_disk_frozen: bool,
}

impl Guest {
    /// Connects to the guest whose files are in `folder`.
    pub fn new(folder: &Path, faults: Arc<dyn Faults>) -> Arc<Self> {
        let (exit, exit_watch) = ExitWatch::channel();
        let (state, state_changed) = (Mutex::default(), Notify::new());
        Arc::new(Self { folder: folder.to_owned(), faults, exit_watch, exit, state, state_changed })
    }

    /// Raises the marker in the guest's memory to at least `marker`, and returns what it was. As a
    /// real write does, it waits while the vCPUs are stopped or the disk is frozen.
    pub async fn raise_marker(&self, marker: u64) -> Result<u64> {
        loop {
            let changed = self.state_changed.notified();
            {
                let state = self.state();
                if !state.are_vcpus_stopped && !state.is_disk_frozen {
                    let found = read_marker(&self.folder.join(MEMORY))?;
                    write_marker(&self.folder.join(MEMORY), marker.max(found))?;
                    return Ok(found);
                }
            }
            changed.await;
        }
    }

    /// Writes the marker out to the disk, and holds back later writes until [`Guest::thaw_disk`].
    pub fn freeze_disk(&self) -> Result<()> {
        self.faults.attempt("freeze the disk")?;
        let mut state = self.state();
        ensure!(!state.are_vcpus_stopped, "the guest does not answer");
        if self.faults.planted() != Some(PlantedFault::FreezeDoesNotFlush) {
            write_marker(&self.folder.join(DISK), read_marker(&self.folder.join(MEMORY))?)?;
        }
        state.is_disk_frozen = true;
        Ok(())
    }

    /// Lets writes go on.
    pub fn thaw_disk(&self) {
        self.state().is_disk_frozen = false;
        self.state_changed.notify_waiters();
    }

    /// Stops or restarts the vCPUs.
    pub fn set_stopped(&self, are_stopped: bool) {
        self.state().are_vcpus_stopped = are_stopped;
        self.state_changed.notify_waiters();
    }

    /// Ends the guest's VMM, which loses its memory.
    pub fn end(&self) {
        let _state = self.state();
        let _ = fs::remove_file(self.folder.join(MEMORY));
        self.exit.send_replace(Some("the fake VMM has ended".to_owned()));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Saves a fake guest.
pub struct FakeSnapshotter {
    pub guest: Arc<Guest>,
    pub image: File,
}

impl Snapshotter for FakeSnapshotter {
    fn image(&self) -> &File {
        &self.image
    }

    fn base(&self) -> Option<&File> {
        None
    }

    fn snapshot_and_resume(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        let saved = self.snapshot_and_stay_paused(folder, mode);
        saved.and(self.resume_vcpus())
    }

    fn snapshot_and_stay_paused(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        let Guest { folder: jail, faults, .. } = &*self.guest;
        self.pause_vcpus()?;
        faults.attempt("copy the disk")?;
        fs::copy(jail.join(DISK), folder.join(DISK))?;
        if mode == SaveMode::Full {
            faults.attempt("copy the memory")?;
            fs::copy(jail.join(MEMORY), folder.join(MEMORY))?;
            fs::write(folder.join(STATE), "state")?;
        }
        faults.reach("the guest is copied");
        Ok(())
    }

    fn pause_vcpus(&self) -> Result<()> {
        self.guest.faults.reach("stop the vCPUs");
        ensure!(!self.guest.exit_watch.has_exited(), "the fake VMM has ended");
        self.guest.set_stopped(true);
        Ok(())
    }

    fn resume_vcpus(&self) -> Result<()> {
        self.guest.faults.reach("restart the vCPUs");
        self.guest.set_stopped(false);
        Ok(())
    }
}

/// Reads the marker in a guest's file.
pub fn read_marker(path: &Path) -> Result<u64> {
    Ok(fs::read_to_string(path)?.parse()?)
}

/// Replaces the marker in a guest's file.
pub fn write_marker(path: &Path, marker: u64) -> Result<()> {
    replace(path, &marker.to_string())
}

/// Replaces a file in one step, since a real guest does not stop halfway when its daemon is killed.
pub fn replace(path: &Path, text: &str) -> Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, text)?;
    Ok(fs::rename(partial, path)?)
}

/// Reads a file, unless it is missing.
pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => Ok(Some(text?)),
    }
}
