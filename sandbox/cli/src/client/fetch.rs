//! Copies files out of a sandbox for `bellglass cp`.
//!
//! The copy passes through the same [`ExportFilter`] as `run --output`, so that nothing lands
//! outside the destination, whatever the guest says.

use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Error, Result, ensure};
use bellglass_agent_client::{Destination, ExportFilter, ExportLimits, Staged};
use bellglass_core::Home;
use bellglass_core::text::path_text;
use bellglass_protocol::{Attributes, Entry, Kind, MAX_CHUNK, Piece};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::oneshot;

use super::api::concerns_one_file;
use super::envd::Envd;
use super::guest_entry::{GuestEntry, name_of};
use crate::signals::Signals;

const NANOS_IN_A_SECOND: u64 = 1_000_000_000;

/// Copies the guest's `source` to the host's `to`, and returns the exit status.
pub async fn fetch(envd: Envd, source: &str, to: &Path, limits: ExportLimits) -> Result<u8> {
    let mut root = GuestEntry::at(&envd, source)?;
    // The name is the user's own. A guest that chose it could replace any file in the folder.
    let name = name_of(Path::new(source));
    root.name = name.unwrap_or_default().to_string_lossy().into_owned();
    let inside = name.filter(|_| to.is_dir()).map(|name| to.join(name));
    let to = inside.as_deref().unwrap_or(to);
    ensure!(
        inside.is_none() || !to.is_symlink(),
        "{} is a link; remove it, or name the place that it leads to",
        to.display()
    );

    let mut destination = Destination::new(to)?;
    // The home only helps to clean up after a kill, and a copy works without one.
    if let Ok(home) = Home::from_env() {
        Staged::sweep(&home);
        destination = destination.noted_in(&home);
    }
    let mut signals = Signals::take_over()?;
    let filter = ExportFilter::new(destination, limits)?;
    let filter = SharedFilter(Arc::new(Mutex::new(Some(filter))));
    let mut walk = Walk { envd, filter: filter.clone(), limits, listed: 0 };
    let (sender, walked) = oneshot::channel();
    thread::spawn(move || sender.send(walk.root(root).and_then(|()| walk.send(Piece::End))));
    let outcome = tokio::select! {
        walked = walked => Ok(walked),
        signal = signals.next_fatal() => Err(signal),
    };
    let filter = filter.lock().take().context(GIVEN_UP)?;
    match outcome {
        Ok(walked) => {
            walked.context(GIVEN_UP)??;
            filter.finish().publish()?;
            Ok(0)
        }
        Err(signal) => Ok(signal.status()),
    }
}

const GIVEN_UP: &str = "the copy was given up";

/// The export filter, shared with the walk, which has a thread because it blocks on the daemon. At
/// a signal, the main thread takes the filter and drops it, which removes what has arrived.
#[derive(Clone)]
struct SharedFilter(Arc<Mutex<Option<ExportFilter>>>);

impl SharedFilter {
    fn lock(&self) -> MutexGuard<'_, Option<ExportFilter>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A walk of the guest's files, which turns listings and downloads into the pieces of a tree.
struct Walk {
    envd: Envd,
    filter: SharedFilter,
    limits: ExportLimits,
    /// The number of entries that have been kept from listings so far.
    listed: u64,
}

impl Walk {
    /// Fetches the root of the copy, which may be a link to what is meant.
    fn root(&mut self, root: GuestEntry) -> Result<()> {
        if root.leads_to_folder() {
            return self.folder(&root);
        }
        if root.symlink_target.is_none() && root.size != "0" {
            return self.entry(&root);
        }
        // The size of a link's target, or of a file in /proc, is known only once it has been read.
        let mut contents =
            self.envd.download(&root.path)?.take(self.limits.size.0.saturating_add(1));
        let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
        let size = io::copy(&mut contents, &mut copy).with_context(|| {
            format!("cannot copy the guest's {}", path_text(root.path.as_bytes()))
        })?;
        copy.rewind()?;
        let mode = if root.symlink_target.is_some() { 0o644 } else { root.mode };
        if self.send_entry(&GuestEntry { mode, ..root }, Kind::File { size })? {
            self.send_contents(size, copy)?;
        }
        Ok(())
    }

    fn entry(&mut self, entry: &GuestEntry) -> Result<()> {
        match &entry.symlink_target {
            Some(target) => {
                self.send_entry(entry, Kind::Symlink { target: target.clone().into() }).map(drop)
            }
            None if entry.leads_to_folder() => self.folder(entry),
            // The filter refuses every kind of special file, so any kind will do here.
            None if entry.permissions.starts_with('?') => {
                self.send_entry(entry, Kind::Fifo).map(drop)
            }
            None => self.file(entry),
        }
    }

    fn folder(&mut self, folder: &GuestEntry) -> Result<()> {
        let mut entries = match self.list(folder) {
            Ok(entries) => entries,
            Err(error) => return self.omit(folder, reason_to_leave_out(error)?),
        };
        if !self.send_entry(folder, Kind::Folder)? {
            return self.send(Piece::Leave).map(drop);
        }
        // The entry limit is applied here too, since the listings of all open folders are held in
        // memory long before the filter could count them.
        let limit = self.limits.entries;
        let room = usize::try_from(limit - self.listed).unwrap_or(usize::MAX);
        let first_over = entries.drain(room.min(entries.len())..).next();
        entries.shrink_to_fit();
        self.listed += entries.len() as u64;

        for entry in &entries {
            // The daemon's JSON has U+FFFD in place of each byte that is not UTF-8.
            let is_inexact = |text: &String| text.contains(char::REPLACEMENT_CHARACTER);
            if self.is_full() {
                break;
            } else if is_inexact(&entry.name)
                || entry.symlink_target.as_ref().is_some_and(is_inexact)
            {
                self.omit(entry, "its name or its target is not UTF-8; pack it with tar".into())?;
            } else {
                self.entry(entry)?;
            }
        }
        if let Some(entry) = first_over {
            let why = format!(
                "this entry and the rest of its folder are over the entry limit of {limit} (--max-export-entries)"
            );
            self.omit(&entry, why)?;
        }
        self.send(Piece::Leave).map(drop)
    }

    fn list(&self, folder: &GuestEntry) -> Result<Vec<GuestEntry>> {
        let request = json!({ "path": folder.path, "depth": 1 });
        let listing = self.envd.call("filesystem.Filesystem/ListDir", &request)?;
        Ok(Vec::deserialize(&listing["entries"])?)
    }

    fn file(&self, file: &GuestEntry) -> Result<()> {
        let size = file.size.parse()?;
        if !self.send_entry(file, Kind::File { size })? {
            return Ok(());
        }
        match self.envd.download(&file.path) {
            Ok(contents) => self.send_contents(size, contents),
            Err(error) => self.send(Piece::Abandoned(reason_to_leave_out(error)?)).map(drop),
        }
    }

    /// Sends a file's contents. A file that grows is cut to the size that it had when it was
    /// listed.
    fn send_contents(&self, size: u64, contents: impl Read) -> Result<()> {
        let mut contents = contents.take(size);
        let mut offset = 0;
        while offset < size {
            let mut bytes = Vec::new();
            let piece = match contents.by_ref().take(MAX_CHUNK as u64).read_to_end(&mut bytes) {
                Ok(0) => Piece::Abandoned("the file shrank while it was being copied".into()),
                Ok(_) => Piece::Data { offset, bytes },
                Err(error) => Piece::Abandoned(format!("the file's download broke off: {error}")),
            };
            offset = size - contents.limit();
            if !self.send(piece)? {
                return Ok(());
            }
        }
        // A download that is read to its end is whole in the audit log, and its connection is kept.
        let _ = contents.into_inner().read(&mut [0]);
        Ok(())
    }

    /// Sends the name and the attributes of an entry, and returns whether the filter stored it.
    fn send_entry(&self, entry: &GuestEntry, kind: Kind) -> Result<bool> {
        let time = entry.modified_time.0;
        let modified =
            ((time / NANOS_IN_A_SECOND).try_into()?, (time % NANOS_IN_A_SECOND).try_into()?);
        let attributes = Attributes { mode: entry.mode, modified, ..Attributes::default() };
        self.send(Piece::Entry(Entry { name: entry.name.clone().into(), kind, attributes }.into()))
    }

    /// Tells the filter that an entry is left out, and why.
    fn omit(&self, entry: &GuestEntry, why: String) -> Result<()> {
        let name = entry.name.clone().into();
        self.send(Piece::Omitted { name, reason: why }).map(drop)
    }

    /// Gives the filter a piece, and returns whether it was stored. A full filter stores no more.
    fn send(&self, piece: Piece) -> Result<bool> {
        let mut filter = self.filter.lock();
        let filter = filter.as_mut().context(GIVEN_UP)?;
        if filter.is_full() { Ok(false) } else { filter.push(piece) }
    }

    fn is_full(&self) -> bool {
        self.filter.lock().as_ref().is_none_or(ExportFilter::is_full)
    }
}

/// Returns the message of an error that affects only one entry. Any other error is passed on, and
/// ends the copy.
fn reason_to_leave_out(error: Error) -> Result<String> {
    if concerns_one_file(&error) { Ok(error.to_string()) } else { Err(error) }
}
