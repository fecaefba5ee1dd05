//! Manages the staging folder, in which an output is put together beside its destination.
//!
//! The folder's owner holds a lock on it, which the kernel releases if the owner is killed. A
//! folder with no lock is removed by the next copy to the same place, or by [`Staged::sweep`].

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use bellglass_core::Home;
use bellglass_protocol::Kind;
use bellglass_tree::{describe, names};
use rustix::fs::{Mode, OFlags, fsync, openat, syncfs};

use super::destination::Destination;

/// The start of every staging folder's name.
const PREFIX: &str = ".bellglass-partial.";

/// The tree's name inside the staging folder.
pub const STAGED: &str = "output";

/// The folder of a home that has a symbolic link to each staging folder.
const NOTES: &str = "partial-outputs";

/// Past this many entries, one sync of the whole file system is quicker than a sync of each.
const MAX_SINGLE_SYNCS: u64 = 1000;

/// An output that has arrived beside its destination. Dropping it removes it.
#[derive(Debug)]
pub struct Staged {
    pub(super) path: PathBuf,
    /// The open folder, which holds the lock.
    pub(super) folder: File,
    pub(super) destination: Destination,
    pub(super) entries: u64,
    /// The error that names each entry that was left out or renamed, if any was.
    pub(super) report: Option<Error>,
}

impl Staged {
    /// Makes a staging folder beside `destination`, after removing any abandoned ones there.
    pub(super) fn create(destination: Destination) -> io::Result<Self> {
        let siblings = fs::read_dir(destination.parent()).into_iter().flatten().flatten();
        for sibling in siblings {
            remove_if_abandoned(&sibling.path());
        }

        let (path, folder) = create_locked_folder(destination.parent())?;
        let staged = Self { path, folder, destination, entries: 0, report: None };
        if let Some(home) = &staged.destination.home {
            // A home that is full or read-only must not cost the output.
            let _ = home
                .make_folder(&home.root().join(NOTES))
                .and_then(|()| symlink(&staged.path, staged.note_in(home)));
        }
        Ok(staged)
    }

    /// Removes the staging folders that killed commands noted in this home.
    pub fn sweep(home: &Home) {
        for note in fs::read_dir(home.root().join(NOTES)).into_iter().flatten().flatten() {
            let Ok(path) = fs::read_link(note.path()) else { continue };
            remove_if_abandoned(&path);
            if !path.exists() {
                let _ = fs::remove_file(note.path());
            }
        }
    }

    /// Syncs the output, and renames it to its destination. Blocks.
    ///
    /// If entries were left out or renamed, the rest is still delivered, and the error names them.
    pub fn publish(mut self) -> Result<()> {
        let path = self.destination.path().display().to_string();
        self.deliver().with_context(|| format!("cannot put the output at {path}"))?;
        match self.report.take() {
            Some(report) => Err(report.context(format!("{path} has arrived, with exceptions"))),
            None => Ok(()),
        }
    }

    /// Applies `change` to the report, if there is one.
    pub(crate) fn map_report(mut self, change: impl FnOnce(Error) -> Error) -> Self {
        self.report = self.report.take().map(change);
        self
    }

    /// Syncs the tree and renames it to its destination, or else to a new name beside that.
    fn deliver(&self) -> Result<()> {
        if self.entries <= MAX_SINGLE_SYNCS {
            sync_tree(self.folder.as_fd(), STAGED.as_bytes())?;
        } else {
            syncfs(&self.folder)?;
        }
        let tree = self.path.join(STAGED);
        if let Err(error) = fs::rename(&tree, self.destination.path()) {
            // The guest's disk is about to be deleted, so this may be the only copy.
            let suffix = self.path.extension().unwrap_or_default().display();
            let kept = self.destination.parent().join(format!("bellglass-output.{suffix}"));
            fs::rename(tree, &kept)?;
            self.sync_parent()?;
            return Err(
                Error::new(error).context(format!("the output is at {} instead", kept.display()))
            );
        }
        Ok(self.sync_parent()?)
    }

    fn sync_parent(&self) -> io::Result<()> {
        match File::open(self.destination.parent()) {
            Ok(parent) => parent.sync_all(),
            // A user may have the right to write to a folder, but not to open it.
            Err(_) => Ok(syncfs(&self.folder)?),
        }
    }

    /// Returns the path of the link by which `home` knows of this staging folder.
    fn note_in(&self, home: &Home) -> PathBuf {
        home.root().join(NOTES).join(self.path.file_name().unwrap_or_default())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // Anything that cannot be removed now keeps its note, for a later sweep.
        if fs::remove_dir_all(&self.path).is_ok()
            && let Some(home) = &self.destination.home
        {
            let _ = fs::remove_file(self.note_in(home));
        }
    }
}

fn create_locked_folder(parent: &Path) -> io::Result<(PathBuf, File)> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(PREFIX).permissions(Permissions::from_mode(0o700));
    // Until a new folder is locked, another command may remove it as abandoned.
    loop {
        let path = builder.tempdir_in(parent)?.keep();
        match File::open(&path).and_then(|folder| folder.lock().map(|()| folder)) {
            Ok(folder) if path.exists() => return Ok((path, folder)),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

/// Removes `path` if it is a staging folder of this user's that no living process holds.
fn remove_if_abandoned(path: &Path) {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    if name.starts_with(PREFIX.as_bytes())
        && let Ok(folder) = File::options().read(true).custom_flags(flags).open(path)
        && folder
            .metadata()
            .is_ok_and(|metadata| metadata.uid() == rustix::process::geteuid().as_raw())
        && folder.try_lock().is_ok()
    {
        let _ = fs::remove_dir_all(path);
    }
}

/// Syncs a file, or a folder and all below it. A link is synced with the folder that holds it.
fn sync_tree(parent: BorrowedFd<'_>, name: &[u8]) -> io::Result<()> {
    let kind = describe(parent, name)?.kind;
    if matches!(kind, Kind::Symlink { .. }) {
        return Ok(());
    }
    let opened = openat(parent, name, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if kind == Kind::Folder {
        for name in names(opened.as_fd())? {
            sync_tree(opened.as_fd(), &name?)?;
        }
    }
    Ok(fsync(opened)?)
}
