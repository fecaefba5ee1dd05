//! Appends records to a log's files: it masks and chains them, rolls on to the next segment, and
//! tracks whether the log is open, refusing records or closed.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use tokio::time::Instant;

use crate::mask::Masker;
use crate::syncer::Syncer;
use crate::{
    EndReason, Event, Position, Record, Redact, Refused, SandboxId, Store, Terms, Text, Timestamp,
    line,
};

/// A checkpoint follows this many unsigned records.
const CHECKPOINT_RECORDS: u64 = 1000;

/// A log that was refused for want of room recovers only once this much is free. Otherwise the
/// short record of the refusal would fit, and the next longer one would be refused again.
const RECOVERY_ROOM: u64 = 256 << 10;

pub struct Writer {
    pub id: SandboxId,
    pub terms: Terms,
    /// A log that discards its records has no files, and nor has one that is closed.
    pub files: Option<Files>,
    pub syncer: Arc<Syncer>,
    pub position: Position,
    /// The last `sandbox.pausing` record, which each new segment repeats.
    pub pausing: Option<Position>,
    /// The size of all segments together.
    pub len: u64,
    pub unsigned: u64,
    pub redact: Option<Redact>,
    pub redact_names: Option<Redact>,
    /// When all that was written will have been paid for, at the rate.
    pub paid_at: Instant,
    pub is_sync_due: bool,
    pub is_detached: bool,
    masker: Masker,
    state: State,
}

enum State {
    Open,
    Refusing { since: Timestamp, refusal: Refused },
    Paused,
    Ended,
}

pub struct Files {
    pub store: Store,
    /// The first segment, which is locked for as long as the log has this writer.
    pub first: Arc<File>,
    pub segment: Segment,
    /// A file that gets every line too. It is never divided into segments.
    pub copy: Option<Arc<File>>,
    /// Whether a failed write may have left bytes after the last whole record.
    pub has_partial_write: bool,
}

/// The segment that is being written.
pub struct Segment {
    pub file: Arc<File>,
    pub number: u32,
    pub len: u64,
    /// Whether it has its closing record, so that the next record goes in a new segment.
    pub is_rolled: bool,
}

impl Writer {
    pub fn new(id: SandboxId, files: Option<Files>, terms: Terms) -> Self {
        Self {
            id,
            terms,
            files,
            syncer: Arc::default(),
            position: Position::default(),
            pausing: None,
            len: 0,
            unsigned: 0,
            redact: None,
            redact_names: None,
            paid_at: Instant::now(),
            is_sync_due: false,
            is_detached: false,
            masker: Masker::default(),
            state: State::Open,
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Paused | State::Ended)
    }

    /// Why the log takes no records, unless it does.
    pub fn refusal(&self) -> Option<Refused> {
        match &self.state {
            State::Open => None,
            State::Refusing { refusal, .. } => Some(refusal.clone()),
            State::Paused => Some(Refused("the sandbox is paused".to_owned())),
            State::Ended => Some(Refused("the sandbox has ended".to_owned())),
        }
    }

    /// Makes an open log refuse records from now on, and gives `refusal` back.
    pub fn refuse(&mut self, refusal: Refused) -> Refused {
        if matches!(self.state, State::Open) {
            self.state = State::Refusing { since: Timestamp::now(), refusal: refusal.clone() };
        }
        refusal
    }

    pub fn write(&mut self, events: impl IntoIterator<Item = Event>) -> Result<Position, Refused> {
        if let Some(refusal) = self.refusal() {
            return Err(refusal);
        }
        self.append(events).map_err(|refusal| self.refuse(refusal))
    }

    pub fn recover(&mut self) -> Result<(), Refused> {
        if let (State::Refusing { .. }, Some(files)) = (&self.state, &mut self.files) {
            files.check_room(self.len)?;
        }
        self.record_refusal()
    }

    pub fn pause(&mut self) -> Result<(), Refused> {
        if matches!(self.state, State::Paused) {
            return Ok(());
        }
        self.record_refusal()?;
        self.write([Event::Paused])?;
        if let Some(files) = &self.files {
            files.store.note_pause(self.id);
        }
        self.close(State::Paused);
        Ok(())
    }

    pub fn end(&mut self, reason: EndReason, detail: Option<Text>) -> Result<(), Refused> {
        if self.is_closed() {
            return Ok(());
        }
        let failed = |Refused(why): &Refused| Event::Ended {
            reason: EndReason::LogFailed,
            detail: Some(why.as_str().into()),
        };
        let mut refusal = self.refusal();
        let mut written =
            self.append([refusal.as_ref().map_or(Event::Ended { reason, detail }, failed)]);
        // The log itself must get its end even if its copy cannot.
        if let Err(cause) = &written
            && self.files.as_mut().is_some_and(|files| files.copy.take().is_some())
        {
            let end = failed(refusal.get_or_insert_with(|| cause.clone()));
            written = self.append([end]);
        }
        match (&self.files, &written) {
            (Some(files), Ok(_)) => files.store.note_end(self.id, self.terms.keep_days),
            (Some(files), Err(_)) => files.store.note_failed_end(self.id),
            (None, _) => {}
        }
        self.close(State::Ended);
        refusal.map_or(written.map(drop), Err)
    }

    pub fn detach(&mut self) -> Result<(), Refused> {
        self.is_detached = true;
        self.record_refusal()?;
        let held_back = self.masker.cut_streams();
        self.write(held_back)?;
        if self.unsigned > 0 {
            self.write([Event::Checkpoint])?;
        }
        Ok(())
    }

    /// Lets go of the files. Closing them would not unlock them while a sync still has them open.
    pub fn unlock(&mut self) {
        if let Some(Files { first, copy, .. }) = self.files.take() {
            for file in copy.into_iter().chain([first]) {
                let _ = file.unlock();
            }
        }
    }

    fn close(&mut self, state: State) {
        self.state = state;
        self.unlock();
    }

    /// If the log is refusing records, writes a record that says so, and opens the log again.
    fn record_refusal(&mut self) -> Result<(), Refused> {
        let State::Refusing { since, refusal: Refused(why) } = &self.state else {
            return self.refusal().map_or(Ok(()), Err);
        };
        let event = Event::RecordsRefused { since: *since, reason: why.as_str().into() };
        self.append([event])?;
        self.state = State::Open;
        Ok(())
    }

    /// Every event from a caller passes here, and loses its secrets before it is hashed.
    fn append(&mut self, events: impl IntoIterator<Item = Event>) -> Result<Position, Refused> {
        if self.files.is_none() {
            return Ok(Position::default());
        }
        self.roll_if_full()?;
        let mut masked = Vec::new();
        for mut event in events {
            // Secrets go first, since masking a part of one would hide the rest from the redactor.
            if let Some(redact) = &self.redact {
                event.redact(&**redact, &**self.redact_names.as_ref().unwrap_or(redact));
            }
            self.masker.mask(event, &mut masked);
        }
        self.put(masked)
    }

    /// Closes a full segment and opens the next. Each step may fail, and is then done again.
    fn roll_if_full(&mut self) -> Result<(), Refused> {
        let Some(Files { segment, .. }) = &self.files else { return Ok(()) };
        if segment.len >= self.terms.max_bytes && !segment.is_rolled {
            self.put([Event::Rolled { segment: segment.number + 1 }])?;
        }
        let Some(Files { store, segment, .. }) = &mut self.files else { return Ok(()) };
        if segment.is_rolled {
            let number = segment.number + 1;
            let file = store.create_segment(self.id, number, &self.syncer).map_err(cannot_write)?;
            *segment = Segment { file: Arc::new(file), number, len: 0, is_rolled: false };
        }
        if segment.len == 0 && self.position.seq > 0 {
            let opening = Event::Continued {
                segment: segment.number,
                sandbox: self.id,
                keep_days: self.terms.keep_days,
                previous_hash: self.position.hash.clone(),
                pausing: self.pausing.clone(),
            };
            self.put([opening])?;
        }
        Ok(())
    }

    /// Chains the events and writes them, all or none. Returns the position of the last.
    fn put(&mut self, events: impl IntoIterator<Item = Event>) -> Result<Position, Refused> {
        let Some(files) = &mut self.files else { return Ok(Position::default()) };
        let (mut lines, time) = (Vec::new(), Timestamp::now());
        let mut add = |event: Event, after: &Position| {
            let record = Record { seq: after.seq + 1, time, by: event.observer(), event };
            let hash = line::write(&mut lines, &record, &after.hash, files.store.key());
            Position { seq: record.seq, hash }
        };
        let (mut last, mut checkpoint) = (self.position.clone(), None);
        let (mut unsigned, mut has_signed) = (self.unsigned, false);
        let (mut pausing, mut is_rolled) = (None, false);
        for event in events {
            let is_pausing = matches!(event, Event::Pausing);
            is_rolled = matches!(event, Event::Rolled { .. });
            unsigned = if event.is_signed() { 0 } else { unsigned + 1 };
            last = add(event, checkpoint.take().as_ref().unwrap_or(&last));
            if is_pausing {
                pausing = Some(last.clone());
            }
            if unsigned >= CHECKPOINT_RECORDS {
                checkpoint = Some(add(Event::Checkpoint, &last));
                unsigned = 0;
            }
            has_signed |= unsigned == 0;
        }
        if lines.is_empty() {
            return Ok(last);
        }

        files.write(&lines, self.len, &self.syncer)?;
        files.segment.is_rolled = is_rolled;
        let len = lines.len() as u64;
        let cost = Duration::from_secs_f64(len as f64 / self.terms.bytes_per_second as f64);
        self.paid_at = self.paid_at.max(Instant::now()) + cost;
        self.position = checkpoint.unwrap_or_else(|| last.clone());
        self.pausing = pausing.or(self.pausing.take());
        self.unsigned = unsigned;
        self.len += len;
        self.is_sync_due |= has_signed || self.terms.sync;
        Ok(last)
    }
}

impl Files {
    /// Appends `lines` to the segment and the copy, or to neither. `log_len` is the size of the
    /// whole log before them.
    fn write(&mut self, lines: &[u8], log_len: u64, syncer: &Syncer) -> Result<(), Refused> {
        self.remove_partial_write(log_len)?;
        let append = |mut file: &File| file.write_all(lines);
        let written = append(&self.segment.file)
            .map_err(cannot_write)
            .and_then(|()| self.copy.as_deref().map_or(Ok(()), append).map_err(cannot_copy));
        if written.is_err() {
            self.has_partial_write = true;
            // If this fails too, it is tried again before the next write.
            let _ = self.remove_partial_write(log_len);
            return written;
        }
        self.segment.len += lines.len() as u64;
        syncer.note_write(&self.segment.file);
        if let Some(copy) = &self.copy {
            syncer.note_write(copy);
        }
        Ok(())
    }

    fn remove_partial_write(&mut self, log_len: u64) -> Result<(), Refused> {
        if self.has_partial_write {
            truncate(&self.segment.file, self.segment.len).map_err(cannot_write)?;
            if let Some(copy) = &self.copy {
                truncate(copy, log_len).map_err(cannot_copy)?;
            }
            self.has_partial_write = false;
        }
        Ok(())
    }

    fn check_room(&mut self, log_len: u64) -> Result<(), Refused> {
        self.remove_partial_write(log_len)?;
        check_room(&self.segment.file, self.segment.len).map_err(cannot_write)?;
        self.copy.as_ref().map_or(Ok(()), |copy| check_room(copy, log_len)).map_err(cannot_copy)
    }
}

fn truncate(file: &File, len: u64) -> io::Result<()> {
    if file.metadata()?.len() > len { file.set_len(len) } else { Ok(()) }
}

/// Reserves [`RECOVERY_ROOM`] after the end of a file of size `len`, and frees it again.
fn check_room(file: &File, len: u64) -> io::Result<()> {
    let reserved = fallocate(file, FallocateFlags::KEEP_SIZE, len, RECOVERY_ROOM);
    let _ = file.set_len(len);
    match reserved {
        Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => Err(errno.into()),
        // Where room cannot be reserved, the next write shows whether there is any.
        _ => Ok(()),
    }
}

fn cannot_write(error: io::Error) -> Refused {
    Refused(format!("cannot write the audit log: {error}"))
}

fn cannot_copy(error: io::Error) -> Refused {
    Refused(format!("cannot write the audit log's copy: {error}"))
}
