//! Gets a guest's memory and disk out of its emulated host, as a store. All of it blocks.
//!
//! The far end has the recording drive mounted only while it answers [`Question::Record`]. At other
//! times the drive's file is ours.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

use crate::disk;
use crate::host::tunnel::{Question, Tunnel};
use crate::snapshot::{self, Record, STORE};

pub struct RemoteRecorder {
    pub tunnel: Arc<Tunnel>,
    pub runtime: Handle,
    pub image: File,
    /// All holes, between snapshots.
    pub recording: File,
    /// The packed disk to format it with.
    pub blank: PathBuf,
}

impl Record for RemoteRecorder {
    fn image(&self) -> &File {
        &self.image
    }

    fn copy_and_run_on(&self, folder: &Path) -> Result<()> {
        self.copy(folder, false)
    }

    fn copy_and_stay(&self, folder: &Path) -> Result<()> {
        self.copy(folder, true)
    }

    fn hold(&self) -> Result<()> {
        self.ask(Question::Hold)
    }

    fn run_on(&self) -> Result<()> {
        self.ask(Question::RunOn)
    }
}

impl RemoteRecorder {
    fn copy(&self, folder: &Path, hold: bool) -> Result<()> {
        let len = self.recording.metadata()?.len();
        let copied = disk::format_from(&self.blank, &self.recording)
            .and_then(|()| self.ask(Question::Record { hold }))
            .and_then(|()| snapshot::copy(&self.recording, len, &folder.join(STORE)));
        // Formatting writes no zeros, and no snapshot may hold the remains of an earlier one.
        let emptied = self.recording.set_len(0).and_then(|()| self.recording.set_len(len));
        copied.and(emptied.context("cannot empty the emulated host's drive"))
    }

    fn ask(&self, question: Question) -> Result<()> {
        self.runtime.block_on(self.tunnel.ask(question)).map(drop)
    }
}
