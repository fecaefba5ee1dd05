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

use super::{Store, unless_missing};
use crate::verify::verify_from;
use crate::writer::Segment;
use crate::{
    EndReason, Event, Log, Position, Reader, Report, SandboxId, Terms, Text, Verdict, segments,
};

/// A log that this process has locked, and whose last segment it has verified.
struct Locked {
    first: File,
    last: File,
    number: u32,
    report: Report,
    /// A segment after `last` that a crash left without a whole record.
    unstarted: Option<PathBuf>,
}

impl Store {
    /// Carries on with the log of the pause that began at `pausing`, unless it is not here, or has
    /// been carried on already.
    pub fn resume(&self, id: SandboxId, pausing: &Position, terms: Terms) -> Result<Option<Log>> {
        let Some(locked) = self.lock_if_paused(id)? else { return Ok(None) };
        if locked.report.last_pausing.as_ref() != Some(pausing) {
            return Ok(None);
        }
        File::create(self.mark(id))?;
        self.carry_on(id, locked, terms).map(Some)
    }

    pub fn end_if_abandoned(&self, id: SandboxId) -> Result<()> {
        let log = self.take_over(id, Terms::unbounded())?;
        log.map_or(Ok(()), |log| end_durably(&log, EndReason::Abandoned))
    }

    /// For a paused sandbox that will never be resumed. Any other log is left as it is.
    pub fn end_if_paused(&self, id: SandboxId) -> Result<()> {
        let Some(locked) = self.lock_if_paused(id)? else { return Ok(()) };
        File::create(self.mark(id))?;
        end_durably(&self.carry_on(id, locked, Terms::unbounded())?, EndReason::Stopped)
    }

    /// Carries on with a log whose writer has died, unless it was closed or has been tampered with.
    pub fn take_over(&self, id: SandboxId, terms: Terms) -> Result<Option<Log>> {
        let unmark = || Ok(fs::remove_file(self.mark(id)).map(|()| None)?);
        if !self.path(id).try_exists()? {
            return unmark();
        }
        let Some(locked) = self.lock(id)? else { return Ok(None) };
        let (report, mut file) = (&locked.report, &locked.last);
        let (signed_through, mut torn) = (report.signed_through, None);
        match report.verdict {
            // It was killed before its first record, and so before its sandbox.
            Verdict::Unfinished { .. } | Verdict::Torn { .. } if report.records == 0 => {
                fs::remove_file(self.path(id))?;
                return unmark();
            }
            // What has been tampered with gets no signature, and is kept as evidence.
            Verdict::Tampered { .. } | Verdict::Unfinished { paused: true } => {
                return unmark();
            }
            Verdict::Intact => {
                self.note_end(id, report.keep_days);
                return Ok(None);
            }
            Verdict::Torn { bytes } => {
                let (mut rest, whole) = (vec![0; bytes], file.metadata()?.len() - bytes as u64);
                file.read_exact_at(&mut rest, whole)?;
                file.set_len(whole)?;
                torn = Some(Text(rest));
            }
            Verdict::Unfinished { paused: false } => {
                let mut last = [0];
                file.read_exact_at(&mut last, file.metadata()?.len() - 1)?;
                file.write_all(if last == *b"\n" { b"" } else { b"\n" })?;
            }
        }
        let log = self.carry_on(id, locked, terms)?;
        // If the disk is full, the log must stay as it is for the next attempt, and not be ended.
        log.write(Event::Recovered { signed_through, torn })
            .inspect_err(|_| log.writer().is_detached = true)?;
        Ok(Some(log))
    }

    fn lock_if_paused(&self, id: SandboxId) -> Result<Option<Locked>> {
        let paused = Verdict::Unfinished { paused: true };
        Ok(self.lock(id)?.filter(|locked| locked.report.verdict == paused))
    }

    /// Locks and checks a log, unless it is gone, in use, or another key's.
    fn lock(&self, id: SandboxId) -> Result<Option<Locked>> {
        let log = self.path(id);
        let Some(first) = unless_missing(File::open(&log))?.filter(lock_unless_written) else {
            return Ok(None);
        };
        let (mut later, mut unstarted) = (segments::later(&log)?, None);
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

    fn carry_on(&self, id: SandboxId, locked: Locked, terms: Terms) -> Result<Log> {
        let Locked { first, last, number, report, unstarted } = locked;
        if let Some(path) = unstarted {
            fs::remove_file(path)?;
        }
        let (len, is_rolled) = (last.metadata()?.len(), report.missing_segment.is_some());
        let segment = Segment { file: Arc::new(last), number, len, is_rolled };
        let terms = Terms { keep_days: report.keep_days, ..terms };
        let mut writer = self.writer(id, Arc::new(first), segment, None, terms);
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

/// A reader takes a shared lock for a moment, to learn whether there is a writer.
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
