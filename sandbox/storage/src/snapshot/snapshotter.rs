//! Defines how a running guest's snapshot is written to a folder. `bellglass-machine` implements
//! [`Snapshotter`] for each kind of host. Every function here blocks.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use bellglass_core::{SaveMode, sparse};

/// The operations on a running VM that saving it needs. With [`SaveMode::Filesystem`], the caller
/// must have had the guest flush and freeze its file system.
pub trait Snapshotter {
    /// Returns the image that the guest has open, which may be gone from where it was found.
    fn image(&self) -> &File;

    /// Returns the file that the guest's memory is saved as a layer over. Without one, all of its
    /// memory is saved.
    fn base(&self) -> Option<&File>;

    /// Fills `folder`, keeping the guest paused no longer than it must.
    fn snapshot_and_resume(&self, folder: &Path, mode: SaveMode) -> Result<()>;

    /// Fills `folder`. The guest stays paused, and may be so after a failure too.
    fn snapshot_and_stay_paused(&self, folder: &Path, mode: SaveMode) -> Result<()>;

    /// Stops the guest's vCPUs. It is no error if they are stopped.
    fn pause_vcpus(&self) -> Result<()>;

    /// Lets the vCPUs run again, and succeeds if they are running already.
    fn resume_vcpus(&self) -> Result<()>;

    /// Fills `folder` and calls `finish`. The guest runs again only if either fails.
    fn snapshot_and_finish(
        &self,
        folder: &Path,
        mode: SaveMode,
        finish: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let result = self.snapshot_and_stay_paused(folder, mode).and_then(|()| finish());
        let Err(error) = result else { return Ok(()) };
        match self.resume_vcpus() {
            Ok(()) => Err(error),
            Err(resume_error) => Err(error.context(format!("{resume_error:#}"))),
        }
    }
}

/// Copies the first `len` bytes of `from` to the new, read-only snapshot file `to`, and keeps the
/// holes.
pub fn copy(from: &File, len: u64, to: &Path) -> Result<()> {
    let copy = || {
        let file = File::create_new(to)?;
        // The folder keeps others out. A jailed VMM is shown the file itself, as another user.
        file.set_permissions(Permissions::from_mode(0o444))?;
        sparse::copy(from, &file, len)
    };
    copy().with_context(|| format!("cannot write {}", to.display()))
}
