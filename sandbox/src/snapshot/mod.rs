//! Folders that hold a sandbox as it was at one instant.
//!
//! Whatever can [`Record`] fills one. It becomes a template's, in a [`Slot`], or a [`paused`] sandbox, or
//! it lasts only while a fork's children start. No VMM can ever write to a file in one.

mod checksum;
mod encryption;
pub mod fingerprint;
pub mod paused;
mod record;
mod recorder;
mod slot;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

pub use self::record::{Record, copy};
pub use self::recorder::Recorder;
pub use self::slot::Slot;
use crate::limits::Limits;
use crate::template::Process;
use crate::{Cache, SandboxConfig};

// Each file has the same name in a snapshot's folder and in a jail.
pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
pub const DISK: &str = "disk";
pub const IMAGE: &str = "template";

/// Only a template's snapshot has this, and never shows it to a VMM.
pub const WORKING_SET: &str = "working-set";

/// In place of the others, in an emulated host's snapshot: a disk that holds them.
pub const STORE: &str = "store";

pub struct Snapshot<'a> {
    pub folder: &'a Path,
    /// The read-only disk that the guest has mounted.
    pub image: PathBuf,
    pub traits: Traits,
}

/// What a sandbox passes on to its forks, and keeps through a pause.
#[derive(Clone, Serialize, Deserialize)]
pub struct Traits {
    pub template: String,
    pub generation: Option<String>,
    pub cpus: u8,
    pub memory_mib: u32,
    pub process: Process,
    pub limits: Limits,
    /// Only the kind of host that took a snapshot can restore it.
    #[serde(default)]
    pub emulated: bool,
}

impl Traits {
    pub fn of(config: &SandboxConfig, cache: &Cache) -> Self {
        let SandboxConfig { ref template, cpus, memory_mib, limits, emulated, .. } = *config;
        Self {
            template: template.name().to_string(),
            generation: template.generation(cache),
            process: template.settings.process.clone(),
            cpus,
            memory_mib,
            limits,
            emulated,
        }
    }
}

impl<'a> Snapshot<'a> {
    pub fn with_own_image(folder: &'a Path, traits: Traits) -> Self {
        Self { folder, image: folder.join(IMAGE), traits }
    }
}

/// Makes a folder's contents outlast a power cut, as they must before it gets its final name.
fn sync(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        File::open(entry?.path())?.sync_all()?;
    }
    File::open(folder)?.sync_all()
}
