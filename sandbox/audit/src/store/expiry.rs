//! Deletes the logs whose time is up, unless a collector is still to get them.

use std::fs::{self, File};
use std::io;

use super::{KEPT, Store, make_folder, names_in, unless_missing};
use crate::syncer::Syncer;
use crate::{SandboxId, Timestamp, segments};

const NANOS_IN_A_DAY: u64 = 86_400_000_000_000;

/// The name of a file among the bookmarks, which is there while the daemon has a collector.
pub const COLLECTOR_MARK: &str = "collector";

/// What became of the logs whose time is up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Expiry {
    pub deleted: usize,
    /// How many were kept because a collector lacks some of their records.
    pub unsent: usize,
}

impl Store {
    /// Deletes up to `most` of the logs whose time is up at `now`. Blocks.
    pub fn delete_expired(&self, now: Timestamp, most: usize) -> io::Result<Expiry> {
        let (folder, mut expiry) = (self.folder.join("expiry"), Expiry::default());
        let today = now.0 / NANOS_IN_A_DAY;
        for day in names_in::<u64>(&folder)?.into_iter().filter(|day| *day <= today) {
            let marks = folder.join(day.to_string());
            for mark in unless_missing(fs::read_dir(&marks))?.into_iter().flatten() {
                if expiry.deleted == most {
                    return Ok(expiry);
                }
                let mark = mark?;
                let Some(id) = mark.file_name().to_str().and_then(|name| name.parse().ok()) else {
                    continue;
                };
                if self.has_bookmark(id)? {
                    expiry.unsent += 1;
                    continue;
                }
                let log = self.path(id);
                unless_missing(fs::remove_file(&log))?;
                unless_missing(fs::remove_dir_all(segments::folder(&log)))?;
                unless_missing(fs::remove_file(mark.path()))?;
                expiry.deleted += 1;
            }
            // The day's folder stays until it is empty.
            let _ = fs::remove_dir(marks);
        }
        Ok(expiry)
    }

    /// Sets the day on which a log that has ended expires. If this fails, the next command finds
    /// the log's mark and does it again.
    pub(crate) fn note_end(&self, id: SandboxId, keep_days: Option<u32>) {
        let _ = keep_days.map_or_else(
            || fs::remove_file(self.mark(id)),
            |days| {
                let day = Timestamp::now().0 / NANOS_IN_A_DAY + u64::from(days) + 1;
                let marks = self.folder.join("expiry").join(day.to_string());
                make_folder(&marks)?;
                fs::rename(self.mark(id), marks.join(id.to_string()))
            },
        );
    }

    /// Gives a daemon's new log an empty bookmark if the daemon has a collector. That happens
    /// before the first record, so that the log is sent even if its sandbox never starts.
    pub(super) fn bookmark_if_collected(&self, id: SandboxId, syncer: &Syncer) -> io::Result<()> {
        if let Some(folder) = &self.bookmarks
            && self.marks == KEPT
            && folder.join(COLLECTOR_MARK).try_exists()?
        {
            File::create(folder.join(id.to_string()))?;
            syncer.note_folder(folder.clone());
        }
        Ok(())
    }

    fn has_bookmark(&self, id: SandboxId) -> io::Result<bool> {
        self.bookmarks.as_ref().map_or(Ok(false), |folder| folder.join(id.to_string()).try_exists())
    }
}
