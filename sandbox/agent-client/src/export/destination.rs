//! Checks the place on the host that a copy out of a guest is bound for, before the copy starts.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellglass_core::Home;
use rustix::fs::{Access, access};

/// The place on the host where a copy is put: an unused path, a file to replace, or an empty
/// folder.
#[derive(Clone, Debug)]
pub struct Destination {
    path: PathBuf,
    /// Whether the destination is a folder already, or was named with a slash at its end.
    pub(super) is_folder: bool,
    /// The home that keeps a note of the staging folder, for [`crate::Staged::sweep`].
    pub(super) home: Option<Home>,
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
                    "the folder is not empty; remove it, or name a new folder"
                );
                (path, true)
            }
            Ok(_) => bail!("the path is neither a file nor a folder"),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let path = path::absolute(given)?;
                let (parent, name) =
                    path.parent().zip(path.file_name()).context("the path has no name")?;
                let parent = parent.canonicalize().context("cannot use its parent folder")?;
                (parent.join(name), given.as_os_str().as_bytes().ends_with(b"/"))
            }
            Err(error) => return Err(error.into()),
        };
        let destination = Self { path, is_folder, home: None };
        access(destination.parent(), Access::WRITE_OK).context("cannot use its parent folder")?;
        Ok(destination)
    }

    /// Lets [`crate::Staged::sweep`] of this home remove what the copy leaves if this process is killed.
    pub fn noted_in(self, home: &Home) -> Self {
        Self { home: Some(home.clone()), ..self }
    }

    /// Returns the destination's absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the folder that holds the destination, in which the copy is staged.
    pub(super) fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}
