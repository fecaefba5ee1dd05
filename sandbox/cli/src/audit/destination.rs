//! Opens the place that `bellglass audit export` writes to. A file is replaced only by an export
//! that is whole and on the disk.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellglass_audit::LogFile;
use tempfile::NamedTempFile;

/// The place that an export is written to.
pub enum Destination {
    /// Standard output, a pipe or a device, which is written directly.
    Stream(File),
    /// A new file beside `target`. Only its owner can read it, since it holds all that the log does.
    Replacement { file: NamedTempFile, target: PathBuf },
}

impl Destination {
    /// Opens the destination, which is stdout if there is no path or the path is `-`.
    pub fn open(path: Option<&Path>, log: &LogFile) -> Result<Self> {
        let Some(path) = path.filter(|path| *path != "-") else {
            let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            ensure_is_not_log(&stdout.metadata()?, log)?;
            return Ok(Self::Stream(stdout));
        };
        let existing = fs::metadata(path).ok();
        if let Some(existing) = &existing {
            ensure_is_not_log(existing, log)?;
        }
        let opened = match existing {
            Some(found) if !found.is_file() => {
                File::options().write(true).open(path).map(Self::Stream)
            }
            // A symbolic link stays, and the file that it names is replaced.
            Some(_) => fs::canonicalize(path).and_then(Self::replacing),
            None => path::absolute(path).and_then(Self::replacing),
        };
        opened.with_context(|| format!("cannot write {}", path.display()))
    }

    fn replacing(target: PathBuf) -> io::Result<Self> {
        let file = NamedTempFile::with_prefix_in(".bellglass-export-", folder_of(&target))?;
        Ok(Self::Replacement { file, target })
    }

    /// Returns the file to write to.
    pub fn file(&self) -> &File {
        match self {
            Self::Stream(file) => file,
            Self::Replacement { file, .. } => file.as_file(),
        }
    }

    /// Puts the export in its place. Without this call, the target is left as it was.
    pub fn finish(self) -> io::Result<()> {
        let Self::Replacement { file, target } = self else { return Ok(()) };
        file.as_file().sync_all()?;
        file.persist(&target)?;
        File::open(folder_of(&target))?.sync_all()
    }
}

fn folder_of(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}

/// Fails if `file` is one of the segments of the log that is being exported.
fn ensure_is_not_log(file: &Metadata, log: &LogFile) -> Result<()> {
    let later = log.later_paths()?.into_iter().map(fs::metadata);
    for segment in later.chain([log.first().metadata()]) {
        let segment = segment?;
        ensure!(
            (file.dev(), file.ino()) != (segment.dev(), segment.ino()),
            "the export would overwrite the log itself; give -o another file"
        );
    }
    Ok(())
}
