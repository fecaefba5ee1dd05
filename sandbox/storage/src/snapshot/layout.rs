//! Names the files in a snapshot's folder. Each has the same name there and in a VMM's jail.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bellglass_core::VmSpec;

/// The name of the file with the VMM's saved state.
pub const STATE: &str = "state";
/// The name of the file with the guest's memory.
pub const MEMORY: &str = "memory";
/// The name of the file with the guest's private disk.
pub const DISK: &str = "disk";
/// The name of the file with the template's image.
pub const IMAGE: &str = "template";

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
    pub spec: VmSpec,
}

impl<'a> Snapshot<'a> {
    /// Describes a snapshot whose folder also holds its image.
    pub fn with_own_image(folder: &'a Path, spec: VmSpec) -> Self {
        Self { folder, image: folder.join(IMAGE), spec }
    }
}

/// Makes a folder's contents outlast a power cut, as they must before it gets its final name.
pub(super) fn sync(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}
