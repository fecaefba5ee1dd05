//! Replaces a snapshot's files atomically: a new file takes the old one's place whole or not at
//! all.
//!
//! The old file is never written to, so a VM that has it mapped is not disturbed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Error;

/// A file that has been written but has not yet replaced its target. Dropping it without a commit
/// undoes it.
pub struct StagedFile {
    target: PathBuf,
    file: File,
    location: Location,
    durable: bool,
}

/// The place that holds a staged file's contents.
enum Location {
    /// The contents are in this temporary file, beside the target.
    Temporary(PathBuf),
    /// The contents are in the target itself, which was empty. Such a file is a placeholder that
    /// the caller may have linked or mounted from outside a jail, and that only writing into it
    /// would fill.
    InTarget,
    Committed,
}

impl StagedFile {
    /// Creates the new file, and has `fill` write its contents. With `durable`, it is synced too.
    ///
    /// The temporary name is fixed, so a retry clears away what a killed attempt left.
    pub fn create(
        target: &Path,
        suffix: &str,
        durable: bool,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<Self, Error> {
        let create = || {
            let target = follow_links(target);
            let mut options = File::options();
            options.write(true).custom_flags(libc::O_NONBLOCK);
            let (file, location) = match fs::metadata(&target) {
                Ok(old) if !old.is_file() => {
                    return Err(io::Error::other("the path exists, but it is not a file"));
                }
                Ok(old) if old.len() == 0 => (options.open(&target)?, Location::InTarget),
                _ => {
                    let temporary = target.with_added_extension(suffix);
                    let _ = fs::remove_file(&temporary);
                    // The file is private, because it will hold whatever the guest held.
                    (
                        options.create_new(true).mode(0o600).open(&temporary)?,
                        Location::Temporary(temporary),
                    )
                }
            };
            let staged = Self { target, file, location, durable };
            fill(&staged.file)?;
            if durable {
                staged.file.sync_all()?;
            }
            Ok(staged)
        };
        create().map_err(|error| Error::Write(target.into(), error))
    }

    /// Puts the file in its target's place.
    pub fn commit(mut self) -> Result<(), Error> {
        let mut rename = || {
            if let Location::Temporary(temporary) = &self.location {
                fs::rename(temporary, &self.target)?;
            }
            self.location = Location::Committed;
            // Each rename must reach the disk before the next.
            if self.durable { File::open(folder_of(&self.target))?.sync_all() } else { Ok(()) }
        };
        rename().map_err(|error| Error::Write(self.target.clone(), error))
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        let _ = match &self.location {
            Location::Temporary(temporary) => fs::remove_file(temporary),
            Location::InTarget => self.file.set_len(0),
            Location::Committed => Ok(()),
        };
    }
}

/// Returns whether two paths lead to the same name in the same folder.
pub fn is_same_place(first: &Path, second: &Path) -> bool {
    let [first, second] = [first, second].map(|path| {
        let path = follow_links(path);
        let folder = fs::metadata(folder_of(&path)).ok().map(|folder| (folder.dev(), folder.ino()));
        (folder, path.file_name().map(ToOwned::to_owned))
    });
    first.0.is_some() && first == second
}

/// Returns the path that a chain of symbolic links ends at. Renaming onto a link would replace the
/// link rather than the file that its owner meant.
fn follow_links(path: &Path) -> PathBuf {
    const MAX_LINKS: usize = 16;
    let mut path = path.to_owned();
    for _ in 1..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path = folder_of(&path).join(target);
    }
    path
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
