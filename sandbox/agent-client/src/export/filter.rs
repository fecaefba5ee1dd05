//! Checks each piece of a tree that leaves a guest, and stores those that pass.
//!
//! An entry that is refused costs only itself. Pieces that do not form a tree end the whole copy,
//! since only a guest that has replaced its agent sends them.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellglass_core::text::{Notes, path_text, printable};
use bellglass_policy::Size;
use bellglass_protocol::{Entry, Kind, MAX_CHUNK, Piece};
use bellglass_tree::{Existing, MAX_DEPTH, Unpacker, is_name};

use super::destination::Destination;
use super::names::{safe_name, safe_target, stays_inside};
use super::staging::{STAGED, Staged};

/// The most data that is read and dropped for entries that were refused. The copy ends there.
const MAX_DROPPED: Size = Size(16 << 30);

const OUT_OF_TURN: &str = "a piece of the tree came out of turn";

/// The limits on a copy out of a guest.
#[derive(Clone, Copy, Debug)]
pub struct ExportLimits {
    /// The limit on the sizes of all files together, holes included.
    pub size: Size,
    /// The limit on the number of files, folders and links.
    pub entries: u64,
}

impl Default for ExportLimits {
    fn default() -> Self {
        Self { size: Size(1 << 30), entries: 100_000 }
    }
}

/// Lets through only files, folders, and links that stay inside the tree, within its limits.
pub struct ExportFilter {
    unpacker: Unpacker,
    staged: Staged,
    limits: ExportLimits,
    /// The total size of the files that were let through.
    size: u64,
    /// The guest's names for the folders that are open.
    folders: Vec<Vec<u8>>,
    /// The file whose data may come next.
    file: Option<IncomingFile>,
    /// How many folders are open inside one that was refused, that one included.
    refused_depth: usize,
    /// How much data has been dropped for refused files, which [`MAX_DROPPED`] bounds.
    dropped: u64,
    notes: Notes,
    is_full: bool,
}

struct IncomingFile {
    name: Vec<u8>,
    is_stored: bool,
}

impl ExportFilter {
    /// Starts a copy that is staged beside `destination` and held to `limits`.
    pub fn new(destination: Destination, limits: ExportLimits) -> Result<Self> {
        let parent = destination.parent().display().to_string();
        let staged =
            Staged::create(destination).with_context(|| format!("cannot write to {parent}"))?;
        Ok(Self {
            unpacker: Unpacker::new(File::open(&staged.path)?.into(), Existing::Refuse, None),
            staged,
            limits,
            size: 0,
            folders: Vec::new(),
            file: None,
            refused_depth: 0,
            dropped: 0,
            notes: Notes::default(),
            is_full: false,
        })
    }

    /// Takes the next piece, and says whether it was stored. After an error nothing can be delivered.
    pub fn push(&mut self, piece: Piece) -> Result<bool> {
        ensure!(!self.is_full, OUT_OF_TURN);
        if !matches!(piece, Piece::Data { .. } | Piece::Abandoned(_)) {
            self.file = None;
            self.unpacker.close_file()?;
        }
        match piece {
            Piece::Entry(entry) => self.take_entry(*entry),
            Piece::Data { .. } => self.take_data(piece),
            Piece::Omitted { name, reason } => self.take_omission(&name, printable(&reason)),
            Piece::TooLarge { name } => self.take_omission(&name, self.over_size_limit()),
            Piece::Abandoned(why) => {
                self.abandon_file(printable(&why))?;
                self.file = None;
                Ok(false)
            }
            Piece::Leave if self.refused_depth > 0 => {
                self.refused_depth -= 1;
                Ok(false)
            }
            Piece::Leave | Piece::End => {
                self.folders.pop();
                self.unpacker.push(piece)?;
                Ok(true)
            }
        }
    }

    /// Returns whether a limit has ended the copy. What has arrived is complete, and no piece may
    /// follow.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    /// Ends the copy, and returns the staged tree with a report on what was changed or left out.
    pub fn finish(mut self) -> Staged {
        self.staged.report = self.notes.into_result("entries were left out or renamed").err();
        self.staged
    }

    /// Counts an entry and stores it if it may be. Returns whether it was stored.
    fn take_entry(&mut self, entry: Entry) -> Result<bool> {
        let name = entry.name.clone();
        let kind = entry.kind.clone();
        if !self.count_entry(&name)? {
            return Ok(false);
        }
        let is_stored = self.refused_depth == 0 && self.store_entry(entry)?;
        match kind {
            Kind::Folder if is_stored => self.folders.push(name),
            Kind::Folder => self.refused_depth += 1,
            Kind::File { .. } => self.file = Some(IncomingFile { name, is_stored }),
            _ => {}
        }
        Ok(is_stored)
    }

    /// Notes an entry that the guest says it has left out.
    fn take_omission(&mut self, name: &[u8], why: String) -> Result<bool> {
        if self.count_entry(name)? && self.refused_depth == 0 {
            self.leave_out(name, why)?;
        }
        Ok(false)
    }

    /// Counts an entry, and says whether it is within the limit. If it is not, the copy ends.
    fn count_entry(&mut self, name: &[u8]) -> Result<bool> {
        self.staged.entries += 1;
        let most = self.limits.entries;
        if self.staged.entries > most {
            self.stop_at(
                name,
                format!("the output is over its entry limit of {most} (--max-export-entries)"),
            )?;
        }
        Ok(!self.is_full)
    }

    /// Stores an entry under a safe name, or notes why it is left out. Returns whether it was
    /// stored.
    fn store_entry(&mut self, mut entry: Entry) -> Result<bool> {
        let name = entry.name.clone();
        let is_first = self.staged.entries == 1;
        // The guest does not choose what the tree is called. A file that is bound for a folder keeps
        // its name, inside that folder.
        let keeps_name =
            !is_first || (entry.kind != Kind::Folder && self.staged.destination.is_folder);
        ensure!(!keeps_name || is_name(&name), "{} is not a name", path_text(&name));
        if is_first && keeps_name {
            let folder = self.staged.path.join(STAGED);
            fs::create_dir(&folder)?;
            self.unpacker = Unpacker::new(File::open(folder)?.into(), Existing::Refuse, None);
        }
        entry.name = if keeps_name { safe_name(&name) } else { STAGED.into() };
        let mut changes = Vec::new();
        if keeps_name && entry.name != name {
            changes.push(format!("is renamed to {}", path_text(&entry.name)));
        }
        if let Err(why) = self.sanitize(&mut entry, &mut changes) {
            self.leave_out(&name, why)?;
            return Ok(false);
        }
        if let Err(error) = self.unpacker.push(Piece::Entry(entry.into())) {
            self.leave_out(&name, storage_failure(error)?)?;
            return Ok(false);
        }
        for change in changes {
            self.notes.add(format!("{} {change}", self.path_of(&name)));
        }
        Ok(true)
    }

    /// Makes an entry harmless, or says why it is refused. `changes` gets what the user must be told.
    fn sanitize(&mut self, entry: &mut Entry, changes: &mut Vec<String>) -> Result<()> {
        let Entry { name, kind, attributes } = entry;
        ensure!(is_name(name), "the name is too long once its unsafe characters are escaped");
        // The mode loses its setuid, setgid and sticky bits, and only the owner may write. The
        // owner gains below the rights that syncing and cleaning up need.
        attributes.mode &= 0o755;
        match kind {
            Kind::Folder => {
                ensure!(self.folders.len() < MAX_DEPTH, "the depth limit is {MAX_DEPTH} folders");
                attributes.mode |= 0o700;
            }
            Kind::File { size } => {
                ensure!(*size <= self.limits.size.0 - self.size, self.over_size_limit());
                self.size += *size;
                attributes.mode |= 0o400;
            }
            Kind::Symlink { target } => {
                ensure!(
                    stays_inside(target, self.folders.len()),
                    "it is a link to {}, which may lead out of the output",
                    path_text(target)
                );
                let safe = safe_target(target);
                if safe != *target {
                    changes.push(format!("now leads to {}", path_text(&safe)));
                    *target = safe;
                }
            }
            _ => bail!("only files, folders and symbolic links may leave a sandbox"),
        }
        Ok(())
    }

    /// Stores a piece of the current file, or drops it if that file was refused.
    fn take_data(&mut self, piece: Piece) -> Result<bool> {
        let file = self.file.as_ref().context(OUT_OF_TURN)?;
        if !file.is_stored {
            // Each piece counts as a full one, so that their number is bounded too.
            self.dropped += MAX_CHUNK as u64;
            if self.dropped > MAX_DROPPED.0 {
                let why =
                    format!("the guest has sent over {MAX_DROPPED} of files that were refused");
                self.stop_at(&file.name.clone(), why)?;
            }
            return Ok(false);
        }
        match self.unpacker.push(piece) {
            Ok(()) => Ok(true),
            Err(error) => self.abandon_file(storage_failure(error)?).map(|()| false),
        }
    }

    /// Removes the file whose data is arriving. Any more of its data is dropped.
    fn abandon_file(&mut self, why: String) -> Result<()> {
        let IncomingFile { name, is_stored } = self.file.take().context(OUT_OF_TURN)?;
        if is_stored {
            self.unpacker.abandon_file()?;
            self.leave_out(&name, why)?;
        }
        self.file = Some(IncomingFile { name, is_stored: false });
        Ok(())
    }

    /// Notes a refusal. If it is of the tree's first entry, nothing is left, and that is an error.
    fn leave_out(&mut self, name: &[u8], why: impl Display) -> Result<()> {
        ensure!(!self.folders.is_empty(), "{}: {why}", self.path_of(name));
        self.notes.add(format!("{} is left out: {why}", self.path_of(name)));
        Ok(())
    }

    /// Ends the tree before `name`, and keeps what has arrived.
    fn stop_at(&mut self, name: &[u8], why: String) -> Result<()> {
        ensure!(!self.folders.is_empty(), why);
        self.notes.add_last(format!("{} and all after it are left out: {why}", self.path_of(name)));
        while self.folders.pop().is_some() {
            self.unpacker.push(Piece::Leave)?;
        }
        self.is_full = true;
        Ok(())
    }

    fn over_size_limit(&self) -> String {
        format!("it would pass the output's size limit of {} (--max-export-size)", self.limits.size)
    }

    /// Returns the guest's path of `name` within the tree, quoted for a message.
    fn path_of(&self, name: &[u8]) -> String {
        let names = self.folders.iter().map(Vec::as_slice).chain([name]);
        path_text(&Vec::from_iter(names).join(&b'/'))
    }
}

/// Says why the host could not store an entry. If the pieces were at fault, that is the error.
fn storage_failure(error: io::Error) -> Result<String> {
    match error.kind() {
        ErrorKind::InvalidData => Err(anyhow!(error)),
        kind => Ok(format!("the host cannot store it: {kind}")),
    }
}
