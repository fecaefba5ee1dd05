//! Caches the snapshots of templates, each in `snapshots/TEMPLATE-CPUS-MIB.FINGERPRINT/`.
//!
//! A snapshot is made in a run folder, and comes and goes by one rename. Nobody takes a lock, so
//! nobody waits: two that find an entry empty each make a snapshot, and the first to finish keeps it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use bellglass_core::Home;
use bellglass_core::run_dir::{RunDir, descriptor_path};
use bellglass_policy::{Name, Size};
use bellglass_setup::Installation;

use super::fingerprint::describe_files;
use super::layout::{DISK, MEMORY, PASSWD, STATE, STORE, sync};
use crate::template::Template;

/// The name of the file that describes the other files as they were made, which shows a change
/// without reading them. If the guest had looked up names, its last line has their addresses.
const SEAL: &str = "seal";

/// The version of the folder's layout.
const FORMAT: u32 = 1;

/// A snapshot that has not been used for this long is removed when another is made.
const IDLE_LIFE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// The most snapshots in one folder. Each shape has a snapshot, and a daemon's tenants choose their
/// shapes.
const MAX_SNAPSHOTS: usize = 32;

/// How long after its last use a snapshot is assumed to be in the host's page cache. This is less
/// than a restart of the host takes.
const CACHE_LIFE: Duration = Duration::from_secs(30);

/// The settings that each need a snapshot of their own.
#[derive(Clone, Copy)]
pub struct SnapshotKey<'a> {
    pub template: &'a Template,
    pub cpus: u8,
    pub memory_mib: u32,
    pub disk_size: Option<Size>,
    pub emulated: bool,
}

/// The place in the cache for the snapshot of one key and fingerprint.
pub struct SnapshotCacheEntry<'a> {
    home: &'a Home,
    folder: PathBuf,
    /// How the names of all snapshots of this template and shape begin.
    shape: String,
    path: PathBuf,
}

/// The folder that an entry held when it was opened.
pub struct CachedSnapshot {
    folder: File,
    /// Whether the snapshot was unused for so long that the host's page cache may have dropped it.
    pub was_idle: bool,
}

impl CachedSnapshot {
    /// Returns the saved guest's `/etc/passwd`, if that was kept.
    pub fn passwd(&self) -> Option<String> {
        fs::read_to_string(descriptor_path(&self.folder).join(PASSWD)).ok()
    }

    /// Returns the addresses that the saved guest was given for names, unless the snapshot's files
    /// have changed since it was sealed.
    pub fn bindings_if_intact(&self) -> Option<Vec<(Ipv4Addr, Name)>> {
        let folder = descriptor_path(&self.folder);
        let sealed = fs::read_to_string(folder.join(SEAL)).ok()?;
        match sealed.strip_prefix(&describe(&folder).ok()?)? {
            "" => Some(Vec::new()),
            bindings => serde_json::from_str(bindings).ok(),
        }
    }
}

impl<'a> SnapshotCacheEntry<'a> {
    /// Returns the cache's entry for `key` and `fingerprint`, whether or not it is filled.
    pub fn find(installation: &'a Installation, key: SnapshotKey, fingerprint: &str) -> Self {
        let SnapshotKey { template, cpus, memory_mib, disk_size, emulated } = key;
        let host = if emulated { "-emulated" } else { "" };
        let disk = disk_size.map(|size| format!("-{}", size.0)).unwrap_or_default();
        let shape = format!("{}-{cpus}-{memory_mib}{disk}{host}.", template.name());
        let folder = template.snapshots(installation);
        Self {
            home: &installation.home,
            path: folder.join(format!("{shape}{fingerprint}")),
            folder,
            shape,
        }
    }

    /// Returns the path of the entry's folder, whether or not it is filled.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens the entry's snapshot, if it has one, and marks it as used now.
    pub fn open(&self) -> Option<CachedSnapshot> {
        let folder = File::open(&self.path).ok()?;
        let idle = folder.metadata().ok()?.modified().ok()?.elapsed();
        // If this fails, the snapshot is at worst collected early, and made again.
        let _ = folder.set_modified(SystemTime::now());
        Some(CachedSnapshot { folder, was_idle: idle.is_ok_and(|idle| idle > CACHE_LIFE) })
    }

    /// Returns whether the entry holds this snapshot. If so it has all along, since a folder that
    /// has left an entry never comes back.
    pub fn holds(&self, cached: &CachedSnapshot) -> bool {
        let then = cached.folder.metadata();
        let now = fs::metadata(&self.path);
        matches!((then, now), (Ok(then), Ok(now)) if then.ino() == now.ino())
    }

    /// Readies a new snapshot for [`SnapshotCacheEntry::fill`]. `bindings` are the addresses that its
    /// guest was given for names. Blocks.
    pub fn seal(folder: &Path, bindings: &[(Ipv4Addr, Name)]) -> Result<()> {
        let mut seal = describe(folder)?;
        if !bindings.is_empty() {
            seal += &serde_json::to_string(bindings)?;
        }
        fs::write(folder.join(SEAL), seal)?;
        Ok(sync(folder)?)
    }

    /// Moves a sealed snapshot in, unless another has got there first, and removes outdated ones.
    /// `broken` is a snapshot that failed, which is discarded if the entry still holds it.
    pub fn fill(&self, snapshot: &RunDir, broken: Option<&CachedSnapshot>) -> io::Result<()> {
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
        self.remove_outdated()
    }

    /// Removes the other snapshots of this shape, those that have long been idle, and the least
    /// recently used beyond [`MAX_SNAPSHOTS`].
    fn remove_outdated(&self) -> io::Result<()> {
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

    /// Removes a snapshot, without disturbing the guests that run from it. The folder is first
    /// moved into a run folder, so that a sweep finishes the job if this process is killed.
    fn discard(&self, snapshot: &Path) -> io::Result<()> {
        let run_dir = self.home.create_run_dir()?;
        match fs::rename(snapshot, run_dir.path().join("outdated")) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }
}

/// Returns the text of the seal for the snapshot in `folder`, from either kind of host.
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
    ) -> SnapshotCacheEntry<'a> {
        let template = &Template::default();
        let key = SnapshotKey { template, cpus: 1, memory_mib, disk_size: None, emulated: false };
        let entry = SnapshotCacheEntry::find(ours, key, fingerprint);
        let folder = ours.home.create_run_dir().unwrap();
        for name in [STATE, MEMORY, DISK] {
            fs::write(folder.path().join(name), contents).unwrap();
        }
        SnapshotCacheEntry::seal(folder.path(), &[]).unwrap();
        entry.fill(&folder, None).unwrap();
        entry
    }

    fn installation() -> (tempfile::TempDir, Installation) {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let cache = bellglass_setup::Cache::at("");
        (scratch, Installation { programs: "".into(), worker_program: "".into(), cache, home })
    }

    #[test]
    fn the_first_of_two_snapshots_is_kept() {
        let (_scratch, ours) = installation();
        fill(&ours, 128, "new", "first");
        let entry = fill(&ours, 128, "new", "second");
        assert_eq!(fs::read(entry.path().join(DISK)).unwrap(), b"first");
        assert_eq!(entry.open().unwrap().bindings_if_intact(), Some(Vec::new()));
        assert_eq!(fs::read_dir(ours.home.runs()).unwrap().count(), 0);
    }

    #[test]
    fn a_seal_keeps_the_guests_bindings_until_a_file_changes() {
        let (_scratch, ours) = installation();
        let entry = fill(&ours, 128, "new", "first");
        let bindings = vec![(Ipv4Addr::new(28, 19, 0, 1), "example.com".parse().unwrap())];
        SnapshotCacheEntry::seal(entry.path(), &bindings).unwrap();
        assert_eq!(entry.open().unwrap().bindings_if_intact(), Some(bindings));
        fs::write(entry.path().join(DISK), "changed").unwrap();
        assert_eq!(entry.open().unwrap().bindings_if_intact(), None);
    }

    #[test]
    fn only_outdated_snapshots_are_collected() {
        let (_scratch, ours) = installation();
        let [superseded, other, idle] = [128, 1280, 64].map(|mib| fill(&ours, mib, "old", ""));
        idle.open().unwrap().folder.set_modified(SystemTime::now() - 2 * IDLE_LIFE).unwrap();

        fill(&ours, 128, "new", "");
        assert!(other.path().exists());
        assert!(!superseded.path().exists());
        assert!(!idle.path().exists());
        assert_eq!(fs::read_dir(ours.home.runs()).unwrap().count(), 0);
    }

    #[test]
    fn a_full_cache_loses_its_least_recently_used_snapshot() {
        let (_scratch, ours) = installation();
        let other = fill(&ours, 1280, "old", "");
        other.open().unwrap().folder.set_modified(SystemTime::now() - IDLE_LIFE / 2).unwrap();
        for mib in 200..240 {
            fill(&ours, mib, "new", "");
        }
        assert_eq!(fs::read_dir(ours.home.snapshots()).unwrap().count(), MAX_SNAPSHOTS);
        assert!(!other.path().exists());
    }
}
