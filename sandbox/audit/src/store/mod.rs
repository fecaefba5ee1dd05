//! The folder that holds every sandbox's log.
//!
//! ```text
//! ID.jsonl        a log's first segment, locked by its writer
//! ID.jsonl.d/     its later segments, if it has any
//! open/ID         it has no end yet; if it is not locked, its writer has died
//! kept/ID         likewise, but its sandbox may live on, so only the next daemon may end it
//! expiry/DAY/ID   it is to be deleted on that day, counted from 1970
//! ```
//!
//! The marks let each new sandbox tidy up without looking at every log.

mod expiry;
mod takeover;

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use tokio::runtime::Handle;

pub use self::expiry::{COLLECTOR_MARK, Expiry};
use crate::syncer::{Syncer, sync_folder};
use crate::writer::{Files, Segment, Writer};
use crate::{
    Event, FORMAT, Log, LogFile, Reader, SandboxId, SigningKey, Terms, Timestamp, segments,
};

const OPEN: &str = "open";
const KEPT: &str = "kept";

/// How many expired logs one start deletes. It is few enough that a short `run` does not wait long
/// at its exit, and still many more than a start adds.
const DELETIONS_IN_PASSING: usize = 32;

/// The thread that tidies up after a start holds this, so that many starts need only one thread.
static TIDYING: Mutex<()> = Mutex::new(());

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    key: Arc<SigningKey>,
    /// Where it marks the logs that it writes.
    marks: &'static str,
    /// The folder with a file for each log that a collector has not yet taken whole.
    bookmarks: Option<PathBuf>,
}

impl Store {
    /// Makes the folder and the key if need be. Once both exist, it reads no file and never waits.
    pub fn open(folder: &Path, key: &Path) -> Result<Self> {
        let cannot_keep = || format!("cannot keep audit logs in {}", folder.display());
        for folder in [Some(folder), Some(&*folder.join(OPEN)), key.parent()].into_iter().flatten()
        {
            make_durable_folder(folder).with_context(cannot_keep)?;
        }
        let key = SigningKey::shared(key)?;
        Ok(Self { folder: folder.to_owned(), key, marks: OPEN, bookmarks: None })
    }

    /// For a writer whose sandboxes outlive it. The next must begin with [`Store::left_open`].
    pub fn lasting(self) -> Self {
        Self { marks: KEPT, ..self }
    }

    /// Keeps each log past its expiry for as long as `folder` has a file that is named by its id.
    pub fn with_bookmarks(self, folder: PathBuf) -> Self {
        Self { bookmarks: Some(folder), ..self }
    }

    /// The logs that this kind of writer has not closed.
    pub fn left_open(&self) -> io::Result<Vec<SandboxId>> {
        let marks = self.folder.join(self.marks);
        make_folder(&marks).and_then(|()| names_in(&marks))
    }

    pub fn key(&self) -> &SigningKey {
        &self.key
    }

    /// The path of a log's first segment. [`LogFile::open`] finds the others from it.
    pub fn path(&self, id: SandboxId) -> PathBuf {
        Self::path_in(&self.folder, id)
    }

    pub fn path_in(folder: &Path, id: SandboxId) -> PathBuf {
        folder.join(format!("{id}.jsonl"))
    }

    /// Opens a log for reading, from its first segment to its last.
    pub fn read(&self, id: SandboxId) -> io::Result<Reader<BufReader<LogFile>>> {
        Ok(Reader::new(BufReader::with_capacity(1 << 16, LogFile::open(&self.path(id))?)))
    }

    /// The size in bytes of all of a log's segments, or 0 if it is gone. No file is read.
    pub fn size_on_disk(&self, id: SandboxId) -> u64 {
        segments::size(&self.path(id)).unwrap_or(0)
    }

    /// Begins a log. `copy` gets every line too, and must be empty and open for appending.
    ///
    /// It also ends abandoned logs and deletes a few expired ones, on the blocking pool if it is
    /// called in an async runtime.
    pub fn create(&self, id: SandboxId, terms: Terms, copy: Option<File>) -> Result<Log> {
        let path = self.path(id);
        let cannot_write = || format!("cannot write the audit log {}", path.display());
        let file = File::options().append(true).create_new(true).mode(0o600).open(&path);
        let file = Arc::new(file.with_context(cannot_write)?);
        let begin = || {
            file.lock().and_then(|()| File::create(self.mark(id))).with_context(cannot_write)?;
            let segment =
                Segment { file: file.clone(), number: segments::FIRST, len: 0, is_rolled: false };
            let writer = self.writer(id, file, segment, copy, terms);
            writer.syncer.note_folder(self.folder.clone());
            self.bookmark_if_collected(id, &writer.syncer).with_context(cannot_write)?;
            let log = Log::new(writer);
            let (key, keep_days) = (self.key.public().to_string(), terms.keep_days);
            let opening = Event::LogOpened { format: FORMAT, sandbox: id, key, keep_days };
            // A log that is about to be removed needs no end.
            log.write(opening).inspect_err(|_| log.writer().is_detached = true)?;
            anyhow::Ok(log)
        };
        let log = begin().inspect_err(|_| {
            // A log with no opening would never verify.
            let _ = fs::remove_file(&path);
            let _ = fs::remove_file(self.mark(id));
        })?;
        // The folders are synced while the guest starts, so that a short run's end syncs only the file.
        log.start_sync();
        self.tidy_in_passing();
        Ok(log)
    }

    /// Ends the logs whose writers have died, but for those that wait for the next daemon. Blocks.
    pub fn tidy(&self) {
        let store = Self { marks: OPEN, ..self.clone() };
        for id in store.left_open().unwrap_or_default() {
            // One that cannot be ended now, as on a full disk, keeps its mark.
            let _ = store.end_if_abandoned(id);
        }
    }

    fn tidy_in_passing(&self) {
        let store = self.clone();
        let job = move || {
            if let Ok(_alone) = TIDYING.try_lock() {
                store.tidy();
                // A log that cannot be deleted now is tried again at the next start.
                let _ = store.delete_expired(Timestamp::now(), DELETIONS_IN_PASSING);
            }
        };
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(job)),
            Err(_) => job(),
        }
    }

    /// Every log, newest first, by when it was last written to.
    pub fn list(&self) -> Result<Vec<SandboxId>> {
        let mut logs = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name();
            if let Some(id) = name.to_str().and_then(|it| it.strip_suffix(".jsonl")?.parse().ok())
                && let Ok(modified) = segments::modified(&self.path(id))
            {
                logs.push((modified, id));
            }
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

    /// Makes a segment after the first. An empty one that a failed attempt left is used again.
    pub(crate) fn create_segment(
        &self,
        id: SandboxId,
        number: u32,
        syncer: &Syncer,
    ) -> io::Result<File> {
        let log = self.path(id);
        make_folder(&segments::folder(&log))?;
        let path = segments::path(&log, number);
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        if file.metadata()?.len() > 0 {
            let message = format!("{} is in the way; move it elsewhere", path.display());
            return Err(io::Error::new(ErrorKind::AlreadyExists, message));
        }
        syncer.note_folder(segments::folder(&log));
        syncer.note_folder(self.folder.clone());
        Ok(file)
    }

    pub(crate) fn note_pause(&self, id: SandboxId) {
        let _ = fs::remove_file(self.mark(id));
    }

    /// Its sandbox is over, so whoever next tidies the store may end it.
    pub(crate) fn note_failed_end(&self, id: SandboxId) {
        let _ = fs::rename(self.mark(id), self.folder.join(OPEN).join(id.to_string()));
    }

    /// Makes the writer of a log that is locked through `first`, and marked as open.
    fn writer(
        &self,
        id: SandboxId,
        first: Arc<File>,
        segment: Segment,
        copy: Option<File>,
        terms: Terms,
    ) -> Writer {
        let (store, copy) = (self.clone(), copy.map(Arc::new));
        let files = Files { store, first, segment, copy, has_partial_write: false };
        let writer = Writer::new(id, Some(files), terms);
        // Without its mark, a log that a power cut left open would never be ended.
        writer.syncer.note_folder(self.folder.join(self.marks));
        writer
    }

    fn mark(&self, id: SandboxId) -> PathBuf {
        self.folder.join(self.marks).join(id.to_string())
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Makes a folder that is missing, and syncs the one that holds it.
fn make_durable_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    make_folder(folder)?;
    sync_folder(&folder.join(".."))
}

fn names_in<T: FromStr>(folder: &Path) -> io::Result<Vec<T>> {
    let entries = unless_missing(fs::read_dir(folder))?.into_iter().flatten().flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
