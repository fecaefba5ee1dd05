//! Names the files in a snapshot's folder. Each has the same name there and in a VMM's jail.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use bellglass_core::VmSpec;
use bellglass_core::run_dir::descriptor_path;
use rustix::fs::{AtFlags, CWD, linkat};

use super::snapshotter::copy;

/// The name of the file with the VMM's saved state.
pub const STATE: &str = "state";
/// The name of the file with the guest's memory.
pub const MEMORY: &str = "memory";
/// The name of the file with the guest's private disk.
pub const DISK: &str = "disk";
/// The name of the file with the template's image.
pub const IMAGE: &str = "template";
/// The name of the file that a guest's memory is a layer over.
pub const BASE: &str = "base";

/// The name of the copy of the guest's `/etc/passwd`. Only a template's snapshot has this.
pub const PASSWD: &str = "passwd";

/// The name of the working set's file. Only a template's snapshot has this, and never shows it to a
/// VMM.
pub const WORKING_SET: &str = "working-set";

/// The name of the disk that holds the other files, and takes their place, in an emulated host's
/// snapshot.
pub const STORE: &str = "store";

/// A snapshot's folder, with the image and the settings that restoring it needs.
pub struct Snapshot<'a> {
    pub folder: &'a Path,
    /// The read-only disk that the guest has mounted.
    pub image: PathBuf,
    pub memory: SavedMemory,
    pub spec: VmSpec,
}

/// What the memory in a snapshot's folder is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SavedMemory {
    /// It is all of one sandbox's memory.
    Whole,
    /// It is all of a template's memory, and so the base of its clones' layers.
    Template,
    /// It is a layer over this file of a template's snapshot.
    LayerOver(PathBuf),
}

/// Gives an open file that nothing ever writes to the new name `path`, or else copies it there.
pub(super) fn link_or_copy(file: &File, path: &Path) -> Result<()> {
    linkat(CWD, descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)
        .or_else(|_| copy(&File::open(descriptor_path(file))?, file.metadata()?.len(), path))
}

/// Makes a folder's contents outlast a power cut, as they must before it gets its final name.
pub(super) fn sync(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}
