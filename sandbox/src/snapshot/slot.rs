//! Where a template's snapshot is kept: `snapshots/TEMPLATE-CPUS-MIB.FINGERPRINT/`.
//!
//! A snapshot is made in a run folder, and comes and goes by one rename. Nobody takes a lock, so
//! nobody waits: two that find a slot empty each make a snapshot, and the first to finish keeps it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::fingerprint::describe_files;
use super::{DISK, MEMORY, STATE, STORE, sync};
use crate::run_dir::{RunDir, descriptor_path};
use crate::{Home, Installation, SandboxConfig};

/// Describes the other files as they were made, which shows a change without reading them.
const SEAL: &str = "seal";

/// The version of the folder's layout.
const FORMAT: u32 = 1;

/// A snapshot that has not been used for this long is removed when another is made.
const IDLE_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// In one folder. Each shape has a snapshot, and a daemon's tenants choose their shapes.
const MAX_SNAPSHOTS: usize = 32;

/// Less than a restart of the host takes.
const CACHE_LIFE: Duration = Duration::from_secs(30);

pub struct Slot<'a> {
    home: &'a Home,
    folder: PathBuf,
    /// How the names of all snapshots of this template and shape begin.
    shape: String,
    path: PathBuf,
}

/// The folder that a slot held when it was opened.
pub struct Kept {
    folder: File,
    /// Whether the host may since have dropped it from its cache.
    pub was_idle: bool,
}

impl Kept {
    pub fn is_intact(&self) -> bool {
        let folder = descriptor_path(&self.folder);
        let sealed = fs::read_to_string(folder.join(SEAL));
        matches!((sealed, describe(&folder)), (Ok(sealed), Ok(found)) if sealed == found)
    }
}

impl<'a> Slot<'a> {
    pub fn find(installation: &'a Installation, config: &SandboxConfig, fingerprint: &str) -> Self {
        let SandboxConfig { template, cpus, memory_mib, limits, emulated, .. } = config;
        let host = if *emulated { "-emulated" } else { "" };
        let disk = limits.disk_size.map(|size| format!("-{}", size.0)).unwrap_or_default();
        let shape = format!("{}-{cpus}-{memory_mib}{disk}{host}.", template.name());
        let folder = template.snapshots(installation);
        Self {
            home: &installation.home,
            path: folder.join(format!("{shape}{fingerprint}")),
            folder,
            shape,
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Counts as a use.
    pub fn open(&self) -> Option<Kept> {
        let folder = File::open(&self.path).ok()?;
        let idle = folder.metadata().ok()?.modified().ok()?.elapsed();
        // At worst it is collected early, and made again.
        let _ = folder.set_modified(SystemTime::now());
        Some(Kept { folder, was_idle: idle.is_ok_and(|idle| idle > CACHE_LIFE) })
    }

    /// If so it has all along, since a folder that has left a slot never comes back.
    pub fn holds(&self, kept: &Kept) -> bool {
        let (then, now) = (kept.folder.metadata(), fs::metadata(&self.path));
        matches!((then, now), (Ok(then), Ok(now)) if then.ino() == now.ino())
    }

    /// Readies a new snapshot for [`Slot::fill`]. Blocks.
    pub fn seal(folder: &Path) -> Result<()> {
        fs::write(folder.join(SEAL), describe(folder)?)?;
        Ok(sync(folder)?)
    }

    /// Moves a sealed snapshot in, unless another has got there first, and removes outdated ones.
    pub fn fill(&self, snapshot: &RunDir, broken: Option<&Kept>) -> io::Result<()> {
        if broken.is_some_and(|broken| self.holds(broken)) {
            self.discard(&self.path)?;
        }
        match fs::rename(snapshot.path(), &self.path) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                ) => {}
            renamed => renamed?,
        }
        // `BELLGLASS_HOME` may name a folder whose `snapshots` holds other things.
        let paths = fs::read_dir(&self.folder)?.flatten().map(|entry| entry.path());
        let paths = paths.filter(|path| *path != self.path && path.join(SEAL).exists());
        let idle = |path: &Path| fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
        let mut others = Vec::from_iter(paths.map(|path| (idle(&path), path)));
        others.sort();
        for (rank, (idle, path)) in (1..).zip(others) {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            if name.starts_with(self.shape.as_bytes())
                || idle > Some(IDLE_LIFE)
                || rank >= MAX_SNAPSHOTS
            {
                self.discard(&path)?;
            }
        }
        Ok(())
    }

    /// Guests that run from it are not disturbed. If we are killed, a sweep finishes the job.
    fn discard(&self, snapshot: &Path) -> io::Result<()> {
        let bin = RunDir::create(self.home)?;
        match fs::rename(snapshot, bin.path().join("outdated")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }
}

fn describe(folder: &Path) -> io::Result<String> {
    let files = describe_files(&[STATE, MEMORY, DISK].map(|name| folder.join(name)))
        .or_else(|_| describe_files(&[folder.join(STORE)]))?;
    Ok(format!("format {FORMAT}\n{files}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill<'a>(
        ours: &'a Installation,
        memory_mib: u32,
        fingerprint: &str,
        contents: &str,
    ) -> Slot<'a> {
        let config = SandboxConfig { memory_mib, ..SandboxConfig::default() };
        let (slot, folder) =
            (Slot::find(ours, &config, fingerprint), RunDir::create(&ours.home).unwrap());
        for name in [STATE, MEMORY, DISK] {
            fs::write(folder.path().join(name), contents).unwrap();
        }
        Slot::seal(folder.path()).unwrap();
        slot.fill(&folder, None).unwrap();
        slot
    }

    #[test]
    fn the_first_of_two_is_kept_and_only_outdated_ones_are_collected() {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let ours = Installation { programs: "".into(), cache: crate::Cache::at(""), home };
        let [superseded, other, idle] = [128, 1280, 64].map(|mib| fill(&ours, mib, "old", ""));
        idle.open().unwrap().folder.set_modified(SystemTime::now() - 2 * IDLE_LIFE).unwrap();

        fill(&ours, 128, "new", "first");
        let slot = fill(&ours, 128, "new", "second");
        assert_eq!(fs::read(slot.path().join(DISK)).unwrap(), b"first");
        assert!(slot.open().unwrap().is_intact() && other.path().exists());
        assert!(!superseded.path().exists() && !idle.path().exists());
        assert_eq!(fs::read_dir(ours.home.runs()).unwrap().count(), 0);

        (200..240).for_each(|mib| _ = fill(&ours, mib, "new", ""));
        assert_eq!(fs::read_dir(ours.home.snapshots()).unwrap().count(), MAX_SNAPSHOTS);
        assert!(!other.path().exists());
    }
}
