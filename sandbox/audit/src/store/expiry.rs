//! Deletes the logs whose time is up, unless a collector is still to get them.

use std::fs::{self, File};
use std::io;

use super::Store;
use crate::folders::{names_in, unless_missing};
use crate::layout::{KEPT, day_of};
use crate::syncer::Syncer;
use crate::{SandboxId, Timestamp, segments};

/// The name of a file among the bookmarks, which is there while the daemon has a collector.
pub const COLLECTOR_MARK: &str = "collector";

/// The counts of what became of the logs whose time was up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expiry {
    pub deleted: usize,
    /// How many were kept because a collector lacks some of their records.
    pub unsent: usize,
}

impl Store {
    /// Deletes up to `most` of the logs whose time is up at `now`. This blocks.
    pub fn delete_expired(&self, now: Timestamp, most: usize) -> io::Result<Expiry> {
        let folder = self.layout.expiry_folder();
        let today = day_of(now);
        let mut expiry = Expiry::default();
        for day in names_in::<u64>(&folder)?.into_iter().filter(|day| *day <= today) {
            let day_folder = folder.join(day.to_string());
            for marker in unless_missing(fs::read_dir(&day_folder))?.into_iter().flatten() {
                if expiry.deleted == most {
                    return Ok(expiry);
                }
                let marker = marker?;
                let Some(id) = marker.file_name().to_str().and_then(|name| name.parse().ok())
                else {
                    continue;
                };
                if self.has_bookmark(id)? {
                    expiry.unsent += 1;
                    continue;
                }
                let log = self.path(id);
                unless_missing(fs::remove_file(&log))?;
                unless_missing(fs::remove_dir_all(segments::folder(&log)))?;
                unless_missing(fs::remove_file(marker.path()))?;
                expiry.deleted += 1;
            }
            // The day's folder stays until it is empty.
            let _ = fs::remove_dir(day_folder);
        }
        Ok(expiry)
    }

    /// Gives a daemon's new log an empty bookmark if the daemon has a collector. That happens
    /// before the first record, so that the log is sent even if its sandbox never starts.
    pub(super) fn bookmark_if_collected(&self, id: SandboxId, syncer: &Syncer) -> io::Result<()> {
        if let Some(folder) = &self.bookmarks
            && self.layout.markers == KEPT
            && folder.join(COLLECTOR_MARK).try_exists()?
        {
            File::create(folder.join(id.to_string()))?;
            syncer.note_folder(folder.clone());
        }
        Ok(())
    }

    fn has_bookmark(&self, id: SandboxId) -> io::Result<bool> {
        match &self.bookmarks {
            Some(folder) => folder.join(id.to_string()).try_exists(),
            None => Ok(false),
        }
    }
}
