//! The file that says how much of one log the collector has. While it exists, the log cannot expire.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellglass_audit::SandboxId;
use bellglass_audit_views::Phase;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The version of a bookmark's format. Version 1 is the array `[offset, phase]`.
const VERSION: u64 = 2;

/// Past this many, a new gap is merged with the last, and the records between them are sent twice.
const MAX_GAPS: usize = 64;

/// How much of one log the collector has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    /// How many bytes of the log, counted through all its segments, have been offered.
    pub offset: u64,
    pub phase: Phase,
    /// The parts before `offset` whose requests the collector refused. The next daemon sends them.
    pub gaps: Vec<Range<u64>>,
    /// How many records the collector rejected as such. They are never sent again.
    pub rejected: u64,
}

/// Returns where a log's bookmark is.
pub fn path(folder: &Path, log: SandboxId) -> PathBuf {
    folder.join(log.to_string())
}

/// Lists the logs that have a bookmark.
pub fn logs(folder: &Path) -> Vec<SandboxId> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

impl Bookmark {
    /// Reads a log's bookmark. One that is new or damaged stands at the log's start.
    pub fn load(folder: &Path, log: SandboxId) -> Result<Self> {
        let bytes = fs::read(path(folder, log)).unwrap_or_default();
        let saved: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let version = saved["version"].as_u64().unwrap_or(1);
        ensure!(
            version <= VERSION,
            "its bookmark has version {version}, but this build reads up to {VERSION}"
        );
        if version == 1 {
            let (offset, phase) = serde_json::from_value(saved).unwrap_or_default();
            return Ok(Self { offset, phase, ..Self::default() });
        }
        Ok(serde_json::from_value(saved).unwrap_or_default())
    }

    /// Replaces a log's bookmark, in one step.
    pub fn save(&self, folder: &Path, log: SandboxId) -> Result<()> {
        let (next, mut saved) = (folder.join("next"), json!(self));
        saved["version"] = VERSION.into();
        fs::write(&next, saved.to_string())
            .and_then(|()| fs::rename(next, path(folder, log)))
            .context("cannot move its bookmark")
    }

    /// Notes a part of the log that the collector has refused.
    pub fn add_gap(&mut self, gap: Range<u64>) {
        let is_full = self.gaps.len() >= MAX_GAPS;
        match self.gaps.last_mut() {
            Some(last) if is_full || last.end == gap.start => {
                *last = last.start.min(gap.start)..last.end.max(gap.end);
            }
            _ => self.gaps.push(gap),
        }
    }

    /// Says whether the collector has every record of a log that has ended.
    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Ended && self.gaps.is_empty() && self.rejected == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_is_read_and_a_later_one_is_refused() {
        let (folder, log) = (tempfile::tempdir().unwrap(), SandboxId::random().unwrap());
        let load = |text: &str| {
            fs::write(path(folder.path(), log), text).unwrap();
            Bookmark::load(folder.path(), log)
        };
        let mut bookmark = Bookmark { offset: 70, phase: Phase::Paused, ..Bookmark::default() };
        assert_eq!(load(r#"[70,"paused"]"#).unwrap(), bookmark);
        for damaged in ["", "[70", r#"{"version":2}"#] {
            assert_eq!(load(damaged).unwrap(), Bookmark::default());
        }
        assert!(load(r#"{"version":3}"#).unwrap_err().to_string().contains("has version 3"));

        [0..5, 5..9, 20..30].into_iter().for_each(|gap| bookmark.add_gap(gap));
        assert_eq!(bookmark.gaps, [0..9, 20..30]);
        bookmark.save(folder.path(), log).unwrap();
        assert_eq!(Bookmark::load(folder.path(), log).unwrap(), bookmark);
    }
}
