//! A file that takes another's place whole or not at all.
//!
//! The old file is never written to, so a VM that has it mapped is not disturbed.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::Error;

/// Dropping it undoes it.
pub struct Staged {
    target: PathBuf,
    file: File,
    place: Place,
    durable: bool,
}

enum Place {
    Beside(PathBuf),
    /// An empty file was there: a placeholder that the caller may have linked or mounted from
    /// outside a jail, and that only writing into it would fill.
    Within,
    Committed,
}

impl Staged {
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
            let (file, place) = match fs::metadata(&target) {
                Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a file")),
                Ok(old) if old.len() == 0 => (options.open(&target)?, Place::Within),
                _ => {
                    let beside = target.with_added_extension(suffix);
                    let _ = fs::remove_file(&beside);
                    // It will hold whatever the guest held.
                    (options.create_new(true).mode(0o600).open(&beside)?, Place::Beside(beside))
                }
            };
            let staged = Self { target, file, place, durable };
            fill(&staged.file)?;
            if durable {
                staged.file.sync_all()?;
            }
            Ok(staged)
        };
        create().map_err(|error| Error::Write(target.into(), error))
    }

    pub fn commit(mut self) -> Result<(), Error> {
        let mut rename = || {
            if let Place::Beside(beside) = &self.place {
                fs::rename(beside, &self.target)?;
            }
            self.place = Place::Committed;
            // Each rename must reach the disk before the next.
            if self.durable { File::open(folder_of(&self.target))?.sync_all() } else { Ok(()) }
        };
        rename().map_err(|error| Error::Write(self.target.clone(), error))
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let _ = match &self.place {
            Place::Beside(beside) => fs::remove_file(beside),
            Place::Within => self.file.set_len(0),
            Place::Committed => Ok(()),
        };
    }
}

pub fn is_same_place(first: &Path, second: &Path) -> bool {
    let [first, second] = [first, second].map(|path| {
        let path = follow_links(path);
        let folder = fs::metadata(folder_of(&path)).ok().map(|folder| (folder.dev(), folder.ino()));
        (folder, path.file_name().map(ToOwned::to_owned))
    });
    first.0.is_some() && first == second
}

/// Renaming onto a link would replace the link rather than the file that its owner meant.
fn follow_links(path: &Path) -> PathBuf {
    const MOST_LINKS: usize = 16;
    let hop = |path: &PathBuf| Some(folder_of(path).join(fs::read_link(path).ok()?));
    std::iter::successors(Some(path.to_owned()), hop)
        .take(MOST_LINKS)
        .last()
        .expect("the path itself")
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
