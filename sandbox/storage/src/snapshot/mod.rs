//! Folders that hold a sandbox as it was at one instant.
//!
//! A [`Snapshotter`] fills one. It becomes a template's, in a [`SnapshotCacheEntry`], or a [`paused`]
//! sandbox, or it lasts only while a fork's children start. No VMM can ever write to a file in one.

mod cache;
mod checksum;
mod encryption;
pub mod fingerprint;
pub mod paused;
mod snapshotter;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bellglass_core::VmSpec;

pub use self::cache::{SnapshotCacheEntry, SnapshotKey};
pub use self::snapshotter::{Snapshotter, copy};

// Each file has the same name in a snapshot's folder and in a jail.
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
fn sync(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}
