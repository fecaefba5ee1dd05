//! Folders that hold a sandbox as it was at one instant.
//!
//! The [`Recorder`] fills one. It becomes a template's, in a [`Slot`], or a [`paused`] sandbox, or
//! it lasts only while a fork's children start. No VMM can ever write to a file in one.

pub mod fingerprint;
pub mod paused;
mod recorder;
mod slot;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub use self::recorder::Recorder;
pub use self::slot::Slot;

// Each file has the same name in a snapshot's folder and in a jail.
pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
pub const DISK: &str = "disk";
pub const IMAGE: &str = "template";

pub struct Snapshot<'a> {
    pub folder: &'a Path,
    /// The read-only disk that the guest has mounted.
    pub image: PathBuf,
    pub memory_mib: u32,
}

impl<'a> Snapshot<'a> {
    pub fn with_own_image(folder: &'a Path, memory_mib: u32) -> Self {
        Self { folder, image: folder.join(IMAGE), memory_mib }
    }
}

/// Makes a folder's contents outlast a power cut, as they must before it gets its final name.
fn sync(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}
