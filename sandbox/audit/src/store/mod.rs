//! Provides [`Store`], which creates, finds, resumes and deletes the logs in one folder.
//!
//! The `layout` module describes the files in that folder.

mod expiry;
mod takeover;

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use tokio::runtime::Handle;

pub use self::expiry::{COLLECTOR_MARK, Expiry};
use crate::folders::{make_durable_folder, make_folder, names_in};
use crate::layout::{KEPT, Layout, OPEN, log_path};
use crate::syncer::Syncer;
use crate::writer::{Files, Segment, Writer};
use crate::{
    Event, FORMAT, Log, LogFile, LogLimits, Reader, SandboxId, SigningKey, Timestamp, segments,
};

/// How many expired logs one start deletes. It is few enough that a short `run` does not wait long
/// at its exit, and still many more than a start adds.
const DELETIONS_PER_START: usize = 32;

/// The thread that tidies up after a start holds this, so that many starts need only one thread.
static TIDYING: Mutex<()> = Mutex::new(());

/// The folder that holds every sandbox's log, and the key that signs them.
#[derive(Clone)]
pub struct Store {
    layout: Layout,
    key: Arc<SigningKey>,
    /// The folder with a file for each log that a collector has not yet taken whole.
    bookmarks: Option<PathBuf>,
}

impl Store {
    /// Opens the store, and makes the folder and the key if need be. Once both exist, it reads no
    /// file and never waits.
    pub fn open(folder: &Path, key: &Path) -> Result<Self> {
        let cannot_keep = || format!("cannot keep audit logs in {}", folder.display());
        make_durable_folder(folder).with_context(cannot_keep)?;
        make_durable_folder(&folder.join(OPEN)).with_context(cannot_keep)?;
        if let Some(key_folder) = key.parent() {
            make_durable_folder(key_folder).with_context(cannot_keep)?;
        }
        let key = SigningKey::shared(key)?;
        let layout = Layout { folder: folder.to_owned(), markers: OPEN };
        Ok(Self { layout, key, bookmarks: None })
    }

    /// Returns the store for a daemon, whose sandboxes outlive it. The next daemon must begin with
    /// [`Store::left_open`].
    pub fn for_daemon(mut self) -> Self {
        self.layout.markers = KEPT;
        self
    }

    /// Keeps each log past its expiry for as long as `folder` has a file that is named by its id.
    pub fn with_bookmarks(self, folder: PathBuf) -> Self {
        Self { bookmarks: Some(folder), ..self }
    }

    /// Returns the logs that this kind of writer has not closed.
    pub fn left_open(&self) -> io::Result<Vec<SandboxId>> {
        let markers = self.layout.marker_folder();
        make_folder(&markers)?;
        names_in(&markers)
    }

    /// Returns the key that signs the logs.
    pub fn key(&self) -> &SigningKey {
        &self.key
    }

    /// Returns the path of a log's first segment. [`LogFile::open`] finds the others from it.
    pub fn path(&self, id: SandboxId) -> PathBuf {
        self.layout.log(id)
    }

    /// Returns the path of a log's first segment in the store at `folder`, without opening that
    /// store.
    pub fn path_in(folder: &Path, id: SandboxId) -> PathBuf {
        log_path(folder, id)
    }

    /// Opens a log for reading, from its first segment to its last.
    pub fn read(&self, id: SandboxId) -> io::Result<Reader<BufReader<LogFile>>> {
        let file = LogFile::open(&self.path(id))?;
        Ok(Reader::new(BufReader::with_capacity(1 << 16, file)))
    }

    /// Returns the size in bytes of all of a log's segments, or 0 if it is gone. No file is read.
    pub fn size_on_disk(&self, id: SandboxId) -> u64 {
        segments::size(&self.path(id)).unwrap_or(0)
    }

    /// Begins a log. `copy` gets every line too, and must be empty and open for appending.
    ///
    /// The call also ends abandoned logs and deletes a few expired ones, on the blocking pool if it
    /// is called in an async runtime. A daemon does that on a schedule instead.
    pub fn create(&self, id: SandboxId, limits: LogLimits, copy: Option<File>) -> Result<Log> {
        let path = self.path(id);
        let cannot_write = || format!("cannot write the audit log {}", path.display());
        // Were the daemon killed between the two files, an empty log with no marker would stay for
        // good. Other writers must lock the log first, since any process may tidy theirs.
        if self.layout.markers == KEPT {
            File::create(self.layout.marker(id)).with_context(cannot_write)?;
        }
        let file = File::options().append(true).create_new(true).mode(0o600).open(&path);
        let file = Arc::new(file.with_context(cannot_write)?);
        let begin = || {
            file.lock().with_context(cannot_write)?;
            if self.layout.markers != KEPT {
                File::create(self.layout.marker(id)).with_context(cannot_write)?;
            }
            let segment =
                Segment { file: file.clone(), number: segments::FIRST, len: 0, is_rolled: false };
            let writer = self.writer(id, file, segment, copy, limits);
            writer.syncer.note_folder(self.layout.folder.clone());
            self.bookmark_if_collected(id, &writer.syncer).with_context(cannot_write)?;
            let log = Log::new(writer);
            let opening = Event::LogOpened {
                format: FORMAT,
                sandbox: id,
                key: self.key.public().to_string(),
                keep_days: limits.keep_days,
            };
            if let Err(refusal) = log.write(opening) {
                // A log that is about to be removed needs no end.
                log.writer().is_detached = true;
                return Err(refusal.into());
            }
            anyhow::Ok(log)
        };
        let log = begin().inspect_err(|_| {
            // A log with no opening would never verify.
            let _ = fs::remove_file(&path);
            let _ = fs::remove_file(self.layout.marker(id));
        })?;
        // A daemon's log is first synced with its first checkpoint.
        if self.layout.markers != KEPT {
            let syncer = log.writer().syncer.clone();
            self.sync_and_tidy_in_background(syncer);
        }
        Ok(log)
    }

    /// Ends the logs whose writers have died, except those that wait for the next daemon. This
    /// blocks.
    pub fn tidy(&self) {
        let mut store = self.clone();
        store.layout.markers = OPEN;
        for id in store.left_open().unwrap_or_default() {
            // A log that cannot be ended now, as on a full disk, keeps its marker.
            let _ = store.end_if_abandoned(id);
        }
    }

    /// Syncs a new log's folders while its guest starts, so that a short run's end syncs only the
    /// file. One job does this and the tidying, since a second would need a second thread.
    fn sync_and_tidy_in_background(&self, syncer: Arc<Syncer>) {
        let store = self.clone();
        let job = move || {
            syncer.sync_unawaited();
            if let Ok(_guard) = TIDYING.try_lock() {
                store.tidy();
                // A log that cannot be deleted now is tried again at the next start.
                let _ = store.delete_expired(Timestamp::now(), DELETIONS_PER_START);
            }
        };
        match Handle::try_current() {
            Ok(runtime) => drop(runtime.spawn_blocking(job)),
            Err(_) => job(),
        }
    }

    /// Returns the ids of all logs, the one that was last written to first.
    pub fn list(&self) -> Result<Vec<SandboxId>> {
        let mut logs = Vec::new();
        for entry in fs::read_dir(&self.layout.folder)? {
            let name = entry?.file_name();
            if let Some(id) =
                name.to_str().and_then(|name| name.strip_suffix(".jsonl")?.parse().ok())
                && let Ok(modified) = segments::modified(&self.path(id))
            {
                logs.push((modified, id));
            }
        }
        logs.sort_by(|(a, _), (b, _)| b.cmp(a));
        Ok(logs.into_iter().map(|(_, id)| id).collect())
    }

    /// Returns the id of the one log whose id begins with `start`.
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

    /// Makes the writer of a log that is locked through `first`, and marked as open.
    fn writer(
        &self,
        id: SandboxId,
        first: Arc<File>,
        segment: Segment,
        copy: Option<File>,
        limits: LogLimits,
    ) -> Writer {
        let files = Files {
            layout: self.layout.clone(),
            key: self.key.clone(),
            first,
            segment,
            copy: copy.map(Arc::new),
            has_partial_write: false,
        };
        let writer = Writer::new(id, Some(files), limits);
        // Without its marker, a log that a power cut left open would never be ended.
        writer.syncer.note_folder(self.layout.marker_folder());
        writer
    }
}
