//! Removes the builds that newer ones have replaced.
//!
//! The cache keeps one build for each recipe's link, since several versions of bellglass can share
//! it. Any other build stays only while a process has its main file open. A VMM does for as long as
//! its sandbox runs or waits to be adopted. A paused sandbox has its own link to the file, or a copy.
#![allow(unsafe_code, reason = "rustix has no call for file leases")]

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use crate::artifact::Artifact;
use crate::cache::DIGEST;
use crate::job::remove_all;

/// The `fcntl` command that picks a descriptor's signal. libc has it only for other targets.
const F_SETSIG: libc::c_int = 10;

/// Removes the unused builds in an artifact's `folder`, on which the caller must hold the lock.
pub(crate) fn remove_unused(folder: &Path, artifact: Artifact) -> io::Result<()> {
    let mut builds = Vec::new();
    let mut linked = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        if kind.is_symlink() {
            linked.extend(fs::read_link(entry.path())?.file_name().map(PathBuf::from));
        } else if kind.is_dir() && entry.file_name().to_str().is_some_and(is_build_name) {
            builds.push(PathBuf::from(entry.file_name()));
        }
    }
    for name in builds.iter().filter(|name| !linked.contains(name)) {
        let build = folder.join(name);
        if may_be_open(&build.join(artifact.file())) {
            continue;
        }
        // The digest goes first, so that a half-removed build is never taken for a whole one.
        match fs::remove_file(build.join(DIGEST)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => remove_all(&build)?,
        }
    }
    Ok(())
}

/// Returns whether this is `RECIPE-SOURCE`. Anything else in the folder is not a build.
fn is_build_name(name: &str) -> bool {
    let is_digest =
        |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.split_once('-').is_some_and(|(recipe, source)| is_digest(recipe) && is_digest(source))
}

/// Returns whether some process may have the file open. Linux grants a write lease only on a file
/// that nobody else has open, in any namespace and as any user. Where it grants no leases at all,
/// every file counts as open.
fn may_be_open(path: &Path) -> bool {
    let file = match File::open(path) {
        Ok(file) => file,
        Err(error) => return error.kind() != ErrorKind::NotFound,
    };
    let descriptor = file.as_raw_fd();
    // If another process opens the file while the lease is held, the kernel sends this process a
    // signal. The default, SIGIO, would end it, whereas SIGURG is ignored.
    // SAFETY: both commands take an integer, and `descriptor` is open.
    unsafe {
        libc::fcntl(descriptor, F_SETSIG, libc::SIGURG) < 0
            || libc::fcntl(descriptor, libc::F_SETLEASE, libc::F_WRLCK) < 0
    }
}
