//! Gets a guest's memory and disk out of its jail. All of it blocks.
//!
//! A subverted VMM could keep its own files open, and later write into the memory of every guest that
//! had mapped them. So a file is moved out only if Linux confirms that nobody can still write to it, and
//! is otherwise copied.
#![allow(unsafe_code, reason = "rustix has no call that takes a lease")]

use std::fs::{self, File, Permissions};
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bellglass_core::SaveMode;
use bellglass_core::run_dir::descriptor_path;
use bellglass_storage::snapshot::{DISK, MEMORY, STATE, Snapshotter, copy};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat, unlinkat};
use rustix::process::{getegid, geteuid};

use crate::vmm_api;

// A restored guest's jail already has files by the plain names.
const NEW_STATE: &str = "new-state";
const NEW_MEMORY: &str = "new-memory";

/// Far more than the state of the largest guest.
const MAX_STATE: u64 = 16 << 20;

/// Takes the snapshots of a guest in a jail on this machine.
pub struct VmmSnapshotter {
    /// The VMM's API socket, pinned.
    pub api: OwnedFd,
    /// The jail's folder.
    pub root: File,
    pub image: File,
    /// The template's memory file that the guest runs from, if it is saved as a layer over that.
    pub base: Option<File>,
    pub disk: Arc<File>,
    pub disk_len: u64,
    pub memory_len: u64,
}

impl Snapshotter for VmmSnapshotter {
    fn image(&self) -> &File {
        &self.image
    }

    fn base(&self) -> Option<&File> {
        self.base.as_ref()
    }

    fn snapshot_and_resume(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        let frozen = self.freeze(folder, mode);
        let copied = frozen.and(self.resume_vcpus()).and_then(|()| self.collect(folder, mode));
        self.tidy();
        copied
    }

    fn snapshot_and_stay_paused(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        let copied = self.freeze(folder, mode).and_then(|()| self.collect(folder, mode));
        self.tidy();
        copied
    }

    fn pause_vcpus(&self) -> Result<()> {
        vmm_api::pause(&descriptor_path(&self.api))
    }

    fn resume_vcpus(&self) -> Result<()> {
        vmm_api::resume(&descriptor_path(&self.api))
    }
}

impl VmmSnapshotter {
    /// Pauses a guest that was restored with tracking, and gives the pages that it has written.
    pub fn changes(&self) -> Result<File> {
        let api = descriptor_path(&self.api);
        vmm_api::pause(&api)?;
        vmm_api::create_snapshot(&api, "Diff", NEW_STATE, NEW_MEMORY)?;
        Ok(open_untrusted(&self.root, NEW_MEMORY, self.memory_len..=self.memory_len)?.0)
    }

    /// The disk comes last, since a snapshot first finishes the requests in flight.
    fn freeze(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        let api = descriptor_path(&self.api);
        vmm_api::pause(&api)?;
        if mode == SaveMode::Full {
            let kind = if self.base.is_some() { "Layer" } else { "Full" };
            vmm_api::create_snapshot(&api, kind, NEW_STATE, NEW_MEMORY)?;
        }
        copy(&self.disk, self.disk_len, &folder.join(DISK))
    }

    /// Brings the VMM's files into `folder`.
    fn collect(&self, folder: &Path, mode: SaveMode) -> Result<()> {
        if mode == SaveMode::Filesystem {
            return Ok(());
        }
        let whole = self.memory_len;
        // A layer's list of pages takes far less than a hundredth of their size.
        let memory_len = if self.base.is_some() { 1..=whole + whole / 100 } else { whole..=whole };
        for (name, lengths, to) in
            [(NEW_STATE, 1..=MAX_STATE, STATE), (NEW_MEMORY, memory_len, MEMORY)]
        {
            take(&self.root, name, lengths, &folder.join(to))?;
        }
        Ok(())
    }

    /// Removes what a snapshot leaves in the jail.
    pub fn tidy(&self) {
        for name in [NEW_STATE, NEW_MEMORY] {
            // What is left goes with the jail.
            let _ = unlinkat(&self.root, name, AtFlags::empty());
        }
    }
}

/// Makes the VMM's file `name` our own, and moves it to `to`. It is copied if that is not possible.
fn take(jail: &File, name: &str, lengths: RangeInclusive<u64>, to: &Path) -> Result<()> {
    let (file, len) = open_untrusted(jail, name, lengths)?;
    let link = || {
        fchown(&file, Some(geteuid().as_raw()), Some(getegid().as_raw()))?;
        // The folder keeps others out. A jailed VMM is shown the file itself, as another user.
        file.set_permissions(Permissions::from_mode(0o444))?;
        io::Result::Ok(linkat(CWD, descriptor_path(&file), CWD, to, AtFlags::SYMLINK_FOLLOW)?)
    };
    if link().is_ok() {
        unlinkat(jail, name, AtFlags::empty())?;
        if file.metadata()?.nlink() == 1 && has_no_writer(&file) && file.metadata()?.len() == len {
            return Ok(());
        }
        fs::remove_file(to)?;
    }
    copy(&file, len, to)
}

/// Returns whether Linux grants a read lease on `file`, which it does only if no process has the file
/// open or mapped for writing.
fn has_no_writer(file: &File) -> bool {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    let lease = |kind: i32| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, kind) } == 0;
    lease(libc::F_RDLCK) && lease(libc::F_UNLCK)
}

fn open_untrusted(jail: &File, name: &str, lengths: RangeInclusive<u64>) -> Result<(File, u64)> {
    // Pinned before it is opened, because opening a pipe blocks and opening a device acts.
    let pinned =
        openat(jail, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
            .with_context(|| format!("the VMM left no {name}"))?;
    let path = descriptor_path(&pinned);
    let found = fs::metadata(&path).with_context(|| format!("cannot examine the VMM's {name}"))?;
    ensure!(
        found.is_file() && lengths.contains(&found.len()),
        "the VMM's {name} is not a regular file of the right size"
    );
    Ok((File::open(path)?, found.len()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use rustix::fs::{FileType, mknodat};

    use super::*;

    #[test]
    fn only_a_regular_file_of_the_right_size_leaves_a_jail() {
        let folder = tempfile::tempdir().unwrap();
        let (jail, path) = (File::open(&folder).unwrap(), |name| folder.path().join(name));
        fs::write(path("good"), "1234").unwrap();
        fs::write(path("long"), "1".repeat(999)).unwrap();
        symlink(path("good"), path("link")).unwrap();
        mknodat(&jail, "pipe", FileType::Fifo, Mode::RWXU, 0).unwrap();
        for name in ["long", "link", "pipe", "missing"] {
            let error = open_untrusted(&jail, name, 0..=500).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
        assert_eq!(open_untrusted(&jail, "good", 0..=500).unwrap().1, 4);
    }

    #[test]
    fn a_file_is_moved_unless_the_vmm_could_still_change_it() {
        let folder = tempfile::tempdir().unwrap();
        let (jail, path) = (File::open(&folder).unwrap(), |name: &str| folder.path().join(name));
        let is_moved = |name: &str| {
            let inode = path(name).metadata().unwrap().ino();
            let to = path(&format!("{name}.out"));
            take(&jail, name, 0..=500, &to).unwrap();
            assert_eq!(fs::read(&to).unwrap(), b"1234");
            to.metadata().unwrap().ino() == inode
        };
        for name in ["closed", "open", "linked"] {
            fs::write(path(name), "1234").unwrap();
        }
        let _writer = File::options().write(true).open(path("open")).unwrap();
        fs::hard_link(path("linked"), path("another name")).unwrap();
        assert!(!is_moved("open") && !is_moved("linked"));
        assert!(is_moved("closed"));
    }
}
