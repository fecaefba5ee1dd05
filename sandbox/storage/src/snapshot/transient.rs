//! Takes a snapshot that lasts only while a fork's children start.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use anyhow::Result;
use bellglass_core::run_dir::{RunDir, descriptor_path};
use bellglass_core::{Home, SaveMode, VmSpec};

use super::layout::{BASE, IMAGE, SavedMemory, Snapshot, link_or_copy};
use super::snapshotter::Snapshotter;

/// A snapshot that is neither synced nor checked. Dropping it deletes it.
pub struct TransientSnapshot {
    folder: RunDir,
    memory: SavedMemory,
}

impl TransientSnapshot {
    /// Saves a guest, which runs on. It blocks.
    pub fn take(home: &Home, snapshotter: &dyn Snapshotter) -> Result<Self> {
        let folder = home.create_run_dir()?;
        snapshotter.snapshot_and_resume(folder.path(), SaveMode::Full)?;
        provide(snapshotter.image(), &folder.path().join(IMAGE), &folder)?;
        let mut memory = SavedMemory::Whole;
        if let Some(base) = snapshotter.base() {
            provide(base, &folder.path().join(BASE), &folder)?;
            memory = SavedMemory::LayerOver(folder.path().join(BASE));
        }
        Ok(Self { folder, memory })
    }

    /// Describes it for a child that has `spec`.
    pub fn snapshot(&self, spec: VmSpec) -> Snapshot<'_> {
        let folder = self.folder.path();
        Snapshot { folder, image: folder.join(IMAGE), memory: self.memory.clone(), spec }
    }
}

/// Makes `path` lead to an open file. A file that cannot be linked to, such as an image in the cache
/// of another file system or user, is copied only if it has been deleted.
fn provide(file: &File, path: &Path, folder: &RunDir) -> Result<()> {
    let (found, here) = (file.metadata()?, folder.path().metadata()?);
    let may_link = found.dev() == here.dev() && found.uid() == here.uid();
    let original = fs::read_link(descriptor_path(file))?;
    if !may_link && original.metadata().is_ok_and(|there| there.ino() == found.ino()) {
        return Ok(symlink(original, path)?);
    }
    link_or_copy(file, path)
}
