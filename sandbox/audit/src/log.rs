//! The writer of one log. A record is in the file when the call that writes it returns.

use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{EndReason, Event, Record, SandboxId, Store, Text, Timestamp, line};

// A checkpoint follows this many records, or the first of them by this long.
const CHECKPOINT_RECORDS: u64 = 1000;
const CHECKPOINT_DELAY: Duration = Duration::from_secs(1);

/// A guest may get this far ahead of its rate before it is slowed down.
const BURST: Duration = Duration::from_secs(4);

/// What the operator has set for one log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// Past this, only the end is written.
    pub max_bytes: u64,
    pub bytes_per_second: u64,
    /// After its end. `None` is for ever.
    pub keep_days: Option<u32>,
    /// Waits for the disk after each write.
    pub sync: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self { max_bytes: 256 << 20, bytes_per_second: 4 << 20, keep_days: Some(90), sync: false }
    }
}

impl Terms {
    /// For closing a log, which must be possible however long it is.
    pub fn unbounded() -> Self {
        Self { max_bytes: u64::MAX, ..Self::default() }
    }
}

/// A record could not be written, so what it was to record must not be done. Nor is any later one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

/// A record's place in the chain.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub seq: u64,
    pub hash: String,
}

pub type Redact = Arc<dyn Fn(&mut Vec<u8>) + Send + Sync>;

/// Clones write to the same log. When the last is dropped, the log gets its end if it has none.
#[derive(Clone)]
pub struct Log(Arc<Shared>);

struct Shared {
    id: SandboxId,
    writer: Mutex<Writer>,
    /// There is something to sign, or a refusal.
    news: Notify,
}

pub(crate) struct Writer {
    /// Without one, records go nowhere.
    pub home: Option<(Store, File)>,
    pub copy: Option<File>,
    pub terms: Terms,
    pub position: Position,
    pub len: u64,
    pub unsigned: u64,
    pub redact: Option<Redact>,
    /// When all that was written will have been paid for, at the rate.
    pub paid_at: Instant,
    pub refusal: Option<Refused>,
    pub is_closed: bool,
}

impl Log {
    pub(crate) fn new(id: SandboxId, home: Option<(Store, File)>, terms: Terms) -> Self {
        let (copy, position, len, unsigned, redact, refusal, is_closed) = Default::default();
        let paid_at = Instant::now();
        let writer = Writer {
            home,
            copy,
            terms,
            position,
            len,
            unsigned,
            redact,
            paid_at,
            refusal,
            is_closed,
        };
        Self(Arc::new(Shared { id, writer: Mutex::new(writer), news: Notify::new() }))
    }

    /// For a guest that is no sandbox of its own, such as one that only makes a snapshot.
    pub fn discarding() -> Self {
        Self::new(SandboxId::NONE, None, Terms::default())
    }

    pub fn id(&self) -> SandboxId {
        self.0.id
    }

    /// From now on, every text in a record goes through `redact` first.
    pub fn redact_with(&self, redact: Redact) {
        self.writer().redact = Some(redact);
    }

    /// Returns the record's number.
    pub fn write(&self, event: Event) -> Result<u64, Refused> {
        self.write_all([event])
    }

    /// Returns a reference to the record that cannot come to mean another.
    pub fn write_marked(&self, event: Event) -> Result<Position, Refused> {
        self.append([event])
    }

    /// Writes all of them or none, and returns the number of the last.
    pub fn write_all(&self, events: impl IntoIterator<Item = Event>) -> Result<u64, Refused> {
        self.append(events).map(|position| position.seq)
    }

    fn append(&self, events: impl IntoIterator<Item = Event>) -> Result<Position, Refused> {
        let mut writer = self.writer();
        if let Some(refusal) = &writer.refusal {
            return Err(refusal.clone());
        }
        let (was_signed, room) = (writer.unsigned == 0, writer.terms.max_bytes);
        let written = writer.append(events, room);
        if let Err(refusal) = &written {
            writer.refusal = Some(refusal.clone());
        }
        if was_signed || written.is_err() {
            self.0.news.notify_one();
        }
        written
    }

    /// Whoever writes at a guest's bidding waits here, which holds the guest to the log's rate.
    pub async fn pace(&self) {
        let debt = self.debt();
        if !debt.is_zero() {
            sleep(debt).await;
        }
    }

    /// How long [`Log::pace`] would wait.
    pub fn debt(&self) -> Duration {
        self.writer().paid_at.saturating_duration_since(Instant::now() + BURST)
    }

    /// Writes checkpoints as they fall due. Returns once the log takes no more records.
    pub async fn keep_signed(&self) -> Refused {
        let mut due = None;
        loop {
            let (unsigned, refusal) = {
                let writer = self.writer();
                (writer.unsigned, writer.refusal.clone())
            };
            if let Some(refusal) = refusal {
                return refusal;
            }
            let news = self.0.news.notified();
            if unsigned == 0 {
                due = None;
                news.await;
            } else if *due.get_or_insert(Instant::now() + CHECKPOINT_DELAY) <= Instant::now() {
                let _ = self.write(Event::Checkpoint);
            } else {
                let _ = timeout_at(due.expect("it was just set"), news).await;
            }
        }
    }

    /// Closes the log for good. The first reason stands, and a refusal comes before any.
    pub fn end(&self, reason: EndReason, detail: Option<Text>) -> Result<(), Refused> {
        self.0.news.notify_one();
        self.writer().end(self.0.id, reason, detail)
    }

    /// Closes the log until [`Store::resume`].
    pub fn pause(&self) -> Result<(), Refused> {
        self.write(Event::Paused)?;
        self.0.news.notify_one();
        if let Some(store) = self.writer().close("the sandbox is paused") {
            store.note_pause(self.0.id);
        }
        Ok(())
    }

    pub(crate) fn writer(&self) -> MutexGuard<'_, Writer> {
        self.0.writer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let writer = self.writer.get_mut().unwrap_or_else(PoisonError::into_inner);
        let _ = writer.end(self.id, EndReason::Stopped, None);
    }
}

impl Writer {
    fn append(
        &mut self,
        events: impl IntoIterator<Item = Event>,
        room: u64,
    ) -> Result<Position, Refused> {
        let Some((store, file)) = &mut self.home else { return Ok(Position::default()) };
        let (mut position, mut unsigned) = (self.position.clone(), self.unsigned);
        let (mut lines, time) = (Vec::new(), Timestamp::now());
        let mut add = |mut event: Event| {
            if let Some(redact) = &self.redact {
                event.redact(&**redact);
            }
            unsigned = if event.is_signed() { 0 } else { unsigned + 1 };
            let record = Record { seq: position.seq + 1, time, by: event.observer(), event };
            let hash = line::write(&mut lines, &record, &position.hash, store.key());
            position = Position { seq: record.seq, hash };
            (position.clone(), unsigned)
        };
        let mut last = Position::default();
        for event in events {
            let (added, unsigned) = add(event);
            last = added;
            if unsigned >= CHECKPOINT_RECORDS {
                add(Event::Checkpoint);
            }
        }

        let len = lines.len() as u64;
        if self.len + len > room {
            return Err(Refused(format!(
                "the audit log is full at {room} bytes (max_size, under [audit] in the policy)"
            )));
        }
        let sync = self.terms.sync;
        let store = |mut file: &File| {
            file.write_all(&lines)?;
            if sync && file.metadata()?.is_file() { file.sync_data() } else { Ok(()) }
        };
        let copied = |()| self.copy.as_ref().map_or(Ok(()), store).map_err(|it| ("'s copy", it));
        if let Err((which, error)) = store(file).map_err(|it| ("", it)).and_then(copied) {
            // A part of a line would be in the way of the end, for which there may yet be room.
            for file in [Some(&*file), self.copy.as_ref()].into_iter().flatten() {
                let _ = file.set_len(self.len);
            }
            if !which.is_empty() {
                self.copy = None;
            }
            return Err(Refused(format!("cannot write the audit log{which}: {error}")));
        }
        let cost = Duration::from_secs_f64(len as f64 / self.terms.bytes_per_second as f64);
        self.paid_at = self.paid_at.max(Instant::now()) + cost;
        (self.position, self.unsigned, self.len) = (position, unsigned, self.len + len);
        Ok(last)
    }

    fn end(
        &mut self,
        id: SandboxId,
        reason: EndReason,
        detail: Option<Text>,
    ) -> Result<(), Refused> {
        if self.is_closed {
            return Ok(());
        }
        let refusal = self.refusal.clone();
        let event = match &refusal {
            Some(Refused(why)) => {
                Event::Ended { reason: EndReason::LogFailed, detail: Some(why.as_str().into()) }
            }
            None => Event::Ended { reason, detail },
        };
        let written = self.append([event], u64::MAX);
        match (self.close("the sandbox has ended"), &written) {
            (Some(store), Ok(_)) => store.note_end(id, self.terms.keep_days),
            (Some(store), Err(_)) => store.note_failed_end(id),
            (None, _) => {}
        }
        refusal.map_or(written.map(drop), Err)
    }

    fn close(&mut self, why: &str) -> Option<Store> {
        (self.is_closed, self.copy) = (true, None);
        self.refusal.get_or_insert_with(|| Refused(why.to_owned()));
        self.home.take().map(|(store, _)| store)
    }
}
