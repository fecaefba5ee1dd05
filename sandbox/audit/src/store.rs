//! The folder that holds every sandbox's log.
//!
//! ```text
//! ID.jsonl        a log, locked by its writer
//! open/ID         it has no end yet; if it is not locked, its writer has died
//! kept/ID         likewise, but its sandbox may live on, so only the next daemon may end it
//! expiry/DAY/ID   it is to be deleted on that day, counted from 1970
//! ```
//!
//! The marks let each new sandbox tidy up without looking at every log.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Error, Result, bail};
use serde::{Deserialize, Serialize};

use crate::{
    EndReason, Event, FORMAT, Log, Position, Report, SigningKey, Terms, Text, Timestamp, Verdict,
    key, verify,
};

const OPEN: &str = "open";
const KEPT: &str = "kept";

const NANOS_IN_A_DAY: u64 = 86_400_000_000_000;

/// So that a start never waits long for it. It is still many more than a start adds.
const DELETIONS_IN_PASSING: usize = 32;

/// Random, and so unique across hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SandboxId(u128);

impl SandboxId {
    pub(crate) const NONE: Self = Self(0);

    pub fn random() -> io::Result<Self> {
        Ok(Self(u128::from_le_bytes(key::random()?) >> 32))
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:024x}", self.0)
    }
}

impl FromStr for SandboxId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_valid = text.len() == 24 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u128::from_str_radix(text, 16).ok().filter(|_| is_valid);
        number.map(Self).context("a sandbox's id is 24 hexadecimal digits")
    }
}

impl TryFrom<String> for SandboxId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<SandboxId> for String {
    fn from(id: SandboxId) -> Self {
        id.to_string()
    }
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    key: Arc<SigningKey>,
    /// Where it marks the logs that it writes.
    marks: &'static str,
}

impl Store {
    /// Makes the folder and the key if need be, and ends the logs whose writers have died.
    pub fn open(folder: &Path, key: &Path) -> Result<Self> {
        let cannot_keep = || format!("cannot keep audit logs in {}", folder.display());
        make_folder(&folder.join(OPEN)).with_context(cannot_keep)?;
        key.parent().map_or(Ok(()), make_folder).with_context(cannot_keep)?;
        let store =
            Self { folder: folder.to_owned(), key: Arc::new(SigningKey::open(key)?), marks: OPEN };
        for id in names_in(&folder.join(OPEN)).with_context(cannot_keep)? {
            // One that cannot be ended now, as on a full disk, keeps its mark.
            let _ = store.end_if_abandoned(id);
        }
        Ok(store)
    }

    /// For a writer whose sandboxes outlive it. The next must begin with [`Store::left_open`].
    pub fn lasting(self) -> Self {
        Self { marks: KEPT, ..self }
    }

    /// The logs that this kind of writer has not closed.
    pub fn left_open(&self) -> io::Result<Vec<SandboxId>> {
        let marks = self.folder.join(self.marks);
        make_folder(&marks).and_then(|()| names_in(&marks))
    }

    pub fn key(&self) -> &SigningKey {
        &self.key
    }

    pub fn path(&self, id: SandboxId) -> PathBuf {
        Self::path_in(&self.folder, id)
    }

    pub fn path_in(folder: &Path, id: SandboxId) -> PathBuf {
        folder.join(format!("{id}.jsonl"))
    }

    /// Begins a log. `copy` gets every line too, and must be empty and open for appending.
    pub fn create(&self, id: SandboxId, terms: Terms, copy: Option<File>) -> Result<Log> {
        // An old log that cannot be deleted is no reason to refuse a new one.
        let _ = self.delete_expired(Timestamp::now(), DELETIONS_IN_PASSING);
        let path = self.path(id);
        let cannot_write = || format!("cannot write the audit log {}", path.display());
        let file = File::options().append(true).create_new(true).mode(0o600).open(&path);
        let file = file.with_context(cannot_write)?;
        let begin = || {
            file.lock().and_then(|()| File::create(self.mark(id))).with_context(cannot_write)?;
            let log = Log::new(id, Some((self.clone(), file)), terms);
            log.writer().copy = copy;
            let (key, keep_days) = (self.key.public().to_string(), terms.keep_days);
            log.write(Event::LogOpened { format: FORMAT, sandbox: id, key, keep_days })?;
            Ok(log)
        };
        // A log with no opening would never verify.
        begin()
            .inspect_err(|_| [&path, &self.mark(id)].iter().for_each(|it| _ = fs::remove_file(it)))
    }

    /// Carries on with the log of the pause that began at `pausing`, unless it is not here, or has
    /// been carried on already.
    pub fn resume(&self, id: SandboxId, pausing: &Position, terms: Terms) -> Result<Option<Log>> {
        let Some((file, report)) = self.seize(id)? else { return Ok(None) };
        if report.verdict != (Verdict::Unfinished { paused: true })
            || report.last_pausing.as_ref() != Some(pausing)
        {
            return Ok(None);
        }
        File::create(self.mark(id))?;
        self.carry_on(id, file, report, terms).map(Some)
    }

    /// Every log, newest first, by when it was last written to.
    pub fn list(&self) -> Result<Vec<SandboxId>> {
        let mut logs = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let id =
                entry.file_name().to_str().and_then(|it| it.strip_suffix(".jsonl")?.parse().ok());
            logs.extend(entry.metadata().and_then(|it| it.modified()).ok().zip(id));
        }
        logs.sort_by(|(a, _), (b, _)| b.cmp(a));
        Ok(logs.into_iter().map(|(_, id)| id).collect())
    }

    /// The one log whose id starts so.
    pub fn find(&self, start: &str) -> Result<SandboxId> {
        let start = start.to_ascii_lowercase();
        let mut found = self.list()?;
        found.retain(|id| id.to_string().starts_with(&start));
        match found[..] {
            [id] => Ok(id),
            [] => bail!("no log's id starts with {start:?}; `bellglass audit ls` lists them"),
            _ => bail!("the ids of {} logs start with {start:?}; give more of it", found.len()),
        }
    }

    /// Deletes up to `most` of the logs whose time is up at `now`, and says how many.
    pub fn delete_expired(&self, now: Timestamp, most: usize) -> io::Result<usize> {
        let (expiry, mut deleted) = (self.folder.join("expiry"), 0);
        for day in
            names_in::<u64>(&expiry)?.into_iter().filter(|day| *day <= now.0 / NANOS_IN_A_DAY)
        {
            let marks = expiry.join(day.to_string());
            for entry in fs::read_dir(&marks)?.take(most - deleted) {
                let mark = entry?;
                if let Some(id) = mark.file_name().to_str().and_then(|name| name.parse().ok()) {
                    unless_missing(fs::remove_file(self.path(id)))?;
                    unless_missing(fs::remove_file(mark.path()))?;
                    deleted += 1;
                }
            }
            // It stays until it is empty.
            let _ = fs::remove_dir(marks);
        }
        Ok(deleted)
    }

    pub(crate) fn note_pause(&self, id: SandboxId) {
        let _ = fs::remove_file(self.mark(id));
    }

    /// Its sandbox is over, so whoever next opens the store may end it.
    pub(crate) fn note_failed_end(&self, id: SandboxId) {
        let _ = fs::rename(self.mark(id), self.folder.join(OPEN).join(id.to_string()));
    }

    /// If this fails, the next command finds the mark and does it again.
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

    pub fn end_if_abandoned(&self, id: SandboxId) -> Result<()> {
        let log = self.take_over(id, Terms::unbounded())?;
        Ok(log.map_or(Ok(()), |log| log.end(EndReason::Abandoned, None))?)
    }

    /// For a paused sandbox that will never be resumed. Any other log is left as it is.
    pub fn end_if_paused(&self, id: SandboxId) -> Result<()> {
        let Some((file, report)) = self.seize(id)? else { return Ok(()) };
        if report.verdict == (Verdict::Unfinished { paused: true }) {
            File::create(self.mark(id))?;
            self.carry_on(id, file, report, Terms::unbounded())?.end(EndReason::Stopped, None)?;
        }
        Ok(())
    }

    /// Carries on with a log whose writer has died, unless it was closed or has been tampered with.
    pub fn take_over(&self, id: SandboxId, terms: Terms) -> Result<Option<Log>> {
        let unmark = || Ok(fs::remove_file(self.mark(id)).map(|()| None)?);
        if !self.path(id).try_exists()? {
            return unmark();
        }
        let Some((mut file, report)) = self.seize(id)? else { return Ok(None) };
        let (signed_through, keep_days) = (report.signed_through, report.keep_days);
        let mut torn = None;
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
                self.note_end(id, keep_days);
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
        let log = self.carry_on(id, file, report, terms)?;
        log.write(Event::Recovered { signed_through, torn })?;
        Ok(Some(log))
    }

    /// Locks and checks a log, unless it is gone, in use, or another key's.
    fn seize(&self, id: SandboxId) -> Result<Option<(File, Report)>> {
        let opened = unless_missing(File::options().read(true).append(true).open(self.path(id)))?;
        let Some(file) = opened.filter(lock_unless_written) else { return Ok(None) };
        let report = verify(BufReader::new(&file), &self.key.public()).ok();
        Ok(report.map(|report| (file, report)))
    }

    fn carry_on(&self, id: SandboxId, file: File, report: Report, terms: Terms) -> Result<Log> {
        let len = file.metadata()?.len();
        let terms = Terms { keep_days: report.keep_days, ..terms };
        let log = Log::new(id, Some((self.clone(), file)), terms);
        let mut writer = log.writer();
        (writer.position, writer.len) =
            (Position { seq: report.records, hash: report.last_hash }, len);
        drop(writer);
        Ok(log)
    }

    fn mark(&self, id: SandboxId) -> PathBuf {
        self.folder.join(self.marks).join(id.to_string())
    }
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
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    false
}

fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

fn names_in<T: FromStr>(folder: &Path) -> io::Result<Vec<T>> {
    let entries = unless_missing(fs::read_dir(folder))?.into_iter().flatten().flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
