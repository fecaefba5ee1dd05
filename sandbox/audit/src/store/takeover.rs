//! Carries on with a log that has no writer: one that was paused, or whose writer has died.
//!
//! Only the log's last segment is verified. That may still take seconds, so every function here
//! must be called off the async thread.

use std::fs::{self, File};
use std::io::{self, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::Store;
use crate::folders::unless_missing;
use crate::verify::verify_from;
use crate::writer::Segment;
use crate::{
    EndReason, Event, Log, LogLimits, Position, Reader, Report, SandboxId, Text, Verdict, segments,
};

/// A log that this process has locked, and whose last segment it has verified.
struct Locked {
    first: File,
    last: File,
    /// The number of the segment `last`.
    number: u32,
    report: Report,
    /// A segment after `last` that a crash left without a whole record.
    unstarted: Option<PathBuf>,
}

impl Store {
    /// Reopens a log that was paused at `pausing`. Returns `None` if the log is not here, or has
    /// been resumed already.
    pub fn resume(
        &self,
        id: SandboxId,
        pausing: &Position,
        limits: LogLimits,
    ) -> Result<Option<Log>> {
        let Some(locked) = self.lock_if_paused(id)? else { return Ok(None) };
        if locked.report.last_pausing.as_ref() != Some(pausing) {
            return Ok(None);
        }
        File::create(self.layout.marker(id))?;
        self.reopen(id, locked, limits).map(Some)
    }

    /// Ends a log as abandoned if its writer has died.
    pub fn end_if_abandoned(&self, id: SandboxId) -> Result<()> {
        let Some(log) = self.take_over(id, LogLimits::unbounded())? else { return Ok(()) };
        end_durably(&log, EndReason::Abandoned)
    }

    /// Ends the log of a paused sandbox that will never be resumed. Any other log is left as it is.
    pub fn end_if_paused(&self, id: SandboxId) -> Result<()> {
        let Some(locked) = self.lock_if_paused(id)? else { return Ok(()) };
        File::create(self.layout.marker(id))?;
        let log = self.reopen(id, locked, LogLimits::unbounded())?;
        end_durably(&log, EndReason::Stopped)
    }

    /// Reopens a log whose writer has died. Returns `None` if it was closed or has been tampered
    /// with.
    pub fn take_over(&self, id: SandboxId, limits: LogLimits) -> Result<Option<Log>> {
        let unmark = || {
            fs::remove_file(self.layout.marker(id))?;
            Ok(None)
        };
        if !self.path(id).try_exists()? {
            return unmark();
        }
        let Some(locked) = self.lock_and_verify(id)? else { return Ok(None) };
        let report = &locked.report;
        let signed_through = report.signed_through;
        let mut file = &locked.last;
        let mut torn = None;
        match report.verdict {
            // The writer was killed before its first record, and so before its sandbox started.
            Verdict::Unfinished { .. } | Verdict::Torn { .. } if report.records == 0 => {
                fs::remove_file(self.path(id))?;
                return unmark();
            }
            // What has been tampered with gets no signature, and is kept as evidence.
            Verdict::Tampered { .. } | Verdict::Unfinished { paused: true } => {
                return unmark();
            }
            Verdict::Intact => {
                self.layout.mark_ended(id, report.keep_days);
                return Ok(None);
            }
            Verdict::Torn { bytes } => {
                let whole_len = file.metadata()?.len() - bytes as u64;
                let mut rest = vec![0; bytes];
                file.read_exact_at(&mut rest, whole_len)?;
                file.set_len(whole_len)?;
                torn = Some(Text(rest));
            }
            Verdict::Unfinished { paused: false } => {
                let mut last = [0];
                file.read_exact_at(&mut last, file.metadata()?.len() - 1)?;
                if last != *b"\n" {
                    file.write_all(b"\n")?;
                }
            }
        }
        let log = self.reopen(id, locked, limits)?;
        if let Err(refusal) = log.write(Event::Recovered { signed_through, torn }) {
            // If the disk is full, the log must stay as it is for the next attempt, and not be
            // ended.
            log.writer().is_detached = true;
            return Err(refusal.into());
        }
        Ok(Some(log))
    }

    fn lock_if_paused(&self, id: SandboxId) -> Result<Option<Locked>> {
        let paused = Verdict::Unfinished { paused: true };
        Ok(self.lock_and_verify(id)?.filter(|locked| locked.report.verdict == paused))
    }

    /// Locks a log and verifies its last segment. Returns `None` if the log is gone, in use, or
    /// another key's.
    fn lock_and_verify(&self, id: SandboxId) -> Result<Option<Locked>> {
        let log = self.path(id);
        let Some(first) = unless_missing(File::open(&log))?.filter(lock_unless_written) else {
            return Ok(None);
        };
        let mut later = segments::later(&log)?;
        let mut unstarted = None;
        if let Some(path) = later.last().map(|number| segments::path(&log, *number))
            && !has_whole_line(&path)?
        {
            later.pop();
            unstarted = Some(path);
        }
        let number = later.last().copied().unwrap_or(segments::FIRST);
        let path = segments::path(&log, number);
        if unstarted.is_some() && !has_whole_line(&path)? {
            return Ok(None);
        }
        let last = File::options().read(true).append(true).open(path)?;
        let start = later.last().map(|number| (id, *number));
        match verify_from(BufReader::with_capacity(1 << 16, &last), &self.key.public(), start) {
            Ok(report) => Ok(Some(Locked { first, last, number, report, unstarted })),
            Err(error) if error.is::<io::Error>() => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Makes a writer that goes on after the last record of a locked log.
    fn reopen(&self, id: SandboxId, locked: Locked, limits: LogLimits) -> Result<Log> {
        let Locked { first, last, number, report, unstarted } = locked;
        if let Some(path) = unstarted {
            fs::remove_file(path)?;
        }
        let len = last.metadata()?.len();
        let is_rolled = report.missing_segment.is_some();
        let segment = Segment { file: Arc::new(last), number, len, is_rolled };
        let limits = LogLimits { keep_days: report.keep_days, ..limits };
        let mut writer = self.writer(id, Arc::new(first), segment, None, limits);
        writer.len = segments::size(&self.path(id))?;
        writer.position = Position { seq: report.records, hash: report.last_hash };
        writer.pausing = report.last_pausing;
        Ok(Log::new(writer))
    }
}

fn end_durably(log: &Log, reason: EndReason) -> Result<()> {
    log.end(reason, None)?;
    Ok(log.sync_blocking()?)
}

fn has_whole_line(segment: &Path) -> io::Result<bool> {
    Ok(Reader::new(BufReader::new(File::open(segment)?)).next_line()?.is_some())
}

/// Locks a log, and returns `false` if a writer has it. It tries for a second, because a reader
/// takes a shared lock for a moment to learn whether there is a writer.
fn lock_unless_written(log: &File) -> bool {
    for _ in 0..1000 {
        if log.try_lock().is_ok() {
            return true;
        }
        if log.try_lock_shared().is_err() || log.unlock().is_err() {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    false
}
