//! Gets a guest's memory and disk out of its emulated host, as a store. All of it blocks.
//!
//! The server has the recording drive mounted only while it answers [`Request::Snapshot`]. At other
//! times the drive's file is ours.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use bellglass_core::SaveMode;
use bellglass_setup::disk;
use bellglass_storage::snapshot::{self, STORE, Snapshotter};
use tokio::runtime::Handle;

use crate::host::tunnel::{Request, Tunnel};

/// Takes the snapshots of a guest on an emulated host.
pub struct RemoteSnapshotter {
    pub tunnel: Arc<Tunnel>,
    pub runtime: Handle,
    pub image: File,
    /// The store of the template's snapshot, if the guest runs from the memory in that.
    pub base: Option<File>,
    /// All holes, between snapshots.
    pub recording: File,
    /// The packed disk to format it with.
    pub blank: PathBuf,
}

impl Snapshotter for RemoteSnapshotter {
    fn image(&self) -> &File {
        &self.image
    }

    fn base(&self) -> Option<&File> {
        self.base.as_ref()
    }

    fn snapshot_and_resume(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        self.copy(folder, mode, false)
    }

    fn snapshot_and_stay_paused(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        self.copy(folder, mode, true)
    }

    fn pause_vcpus(&self) -> Result<()> {
        self.ask(Request::Pause)
    }

    fn resume_vcpus(&self) -> Result<()> {
        self.ask(Request::Resume)
    }
}

impl RemoteSnapshotter {
    fn copy(&self, folder: &Path, mode: SaveMode, hold: bool) -> Result<()> {
        let len = self.recording.metadata()?.len();
        let copied = disk::format_from(&self.blank, &self.recording)
            .and_then(|()| self.ask(Request::Snapshot { hold, mode }))
            .and_then(|()| snapshot::copy(&self.recording, len, &folder.join(STORE)));
        // Formatting writes no zeros, and no snapshot may hold the remains of an earlier one.
        let emptied = self.recording.set_len(0).and_then(|()| self.recording.set_len(len));
        copied.and(emptied.context("cannot empty the emulated host's drive"))
    }

    fn ask(&self, request: Request) -> Result<()> {
        self.runtime.block_on(self.tunnel.ask(request)).map(drop)
    }
}
