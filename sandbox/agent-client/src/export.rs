//! Takes a tree from a guest, which may be hostile, and puts what is safe of it on the host.

mod filter;
mod names;
mod staging;

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellglass_core::Home;
use bellglass_policy::Size;
use rustix::fs::{Access, access};

pub use self::filter::ExportFilter;
pub use self::staging::Staged;

/// The limits on a copy out of a guest.
#[derive(Clone, Copy, Debug)]
pub struct ExportLimits {
    /// The limit on the sizes of all files together, holes included.
    pub size: Size,
    pub entries: u64,
}

impl Default for ExportLimits {
    fn default() -> Self {
        Self { size: Size(1 << 30), entries: 100_000 }
    }
}

/// A place on the host that is free, a file to replace, or an empty folder.
#[derive(Clone, Debug)]
pub struct Destination {
    path: PathBuf,
    /// Whether the destination is a folder already, or was named with a slash at its end.
    is_folder: bool,
    /// The home that keeps a note of the staging folder, for [`Staged::sweep`].
    home: Option<Home>,
}

impl Destination {
    /// Resolves the destination of a copy. The path is the caller's own, so links in it are
    /// followed, now.
    pub fn new(given: &Path) -> Result<Self> {
        Self::check(given).with_context(|| format!("cannot put an output at {}", given.display()))
    }

    fn check(given: &Path) -> Result<Self> {
        let (path, is_folder) = match given.canonicalize() {
            Ok(path) if path.is_file() => (path, false),
            Ok(path) if path.is_dir() => {
                ensure!(
                    path.read_dir()?.next().is_none(),
                    "it is not empty; remove it, or name a new folder"
                );
                (path, true)
            }
            Ok(_) => bail!("it is neither a file nor a folder"),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let path = path::absolute(given)?;
                let (parent, name) =
                    path.parent().zip(path.file_name()).context("it has no name")?;
                let parent = parent.canonicalize().context("its parent folder")?;
                (parent.join(name), given.as_os_str().as_bytes().ends_with(b"/"))
            }
            Err(error) => return Err(error.into()),
        };
        let destination = Self { path, is_folder, home: None };
        access(destination.parent(), Access::WRITE_OK).context("its parent folder")?;
        Ok(destination)
    }

    /// Lets [`Staged::sweep`] of this home remove what the copy leaves if this process is killed.
    pub fn noted_in(self, home: &Home) -> Self {
        Self { home: Some(home.clone()), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}
