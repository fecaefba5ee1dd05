//! What the end-to-end tests share: the harness, and where everything is.
//!
//! Each test has a process, a `TMPDIR` and a `BELLGLASS_HOME` to itself. When it ends, its process
//! group is killed and the folders are removed.
#![allow(dead_code, reason = "each test target uses its own part of this")]

#[macro_use]
pub mod harness;
pub mod cli;
pub mod daemon;
pub mod emulated;
pub mod images;
pub mod log;
pub mod server;
pub mod terminal;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use bellglass_machine::agent_initrd;
use bellglass_machine::host::INSIDE;
pub use bellglass_setup::installation::CLI as BELLGLASS;
use bellglass_setup::{Artifact, Cache, Installation, blank_disk};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

pub fn on_emulated_host() -> bool {
    env::current_exe().unwrap().starts_with(INSIDE.programs)
}

/// The folder of the binaries under test. Prefer it to `CARGO_BIN_EXE_*`, which on the emulated
/// host is behind a slow share.
pub fn programs() -> &'static Path {
    if on_emulated_host() {
        return Path::new(INSIDE.programs);
    }
    Path::new(env!("CARGO_BIN_EXE_bellglass")).parent().unwrap()
}

/// One of the binaries under test, such as `bellglass-vmm`.
pub fn program(name: &str) -> PathBuf {
    programs().join(name)
}

pub fn installation() -> Installation {
    Installation::with_programs(programs()).unwrap()
}

/// Our guest kernel, an ELF file with a PVH entry.
pub fn kernel() -> PathBuf {
    installation().cache.require(Artifact::Kernel).unwrap()
}

/// An initrd whose `/init` is the agent.
pub fn initrd() -> PathBuf {
    agent_initrd(&installation()).unwrap()
}

/// The `minimal` template, an EROFS image.
pub fn template() -> PathBuf {
    installation().cache.require(Artifact::MinimalTemplate).unwrap()
}

/// A new, sparse, empty ext4 image.
pub fn blank_disk() -> PathBuf {
    let path = scratch().join("disk.ext4");
    blank_disk::format(&installation().cache, &File::create_new(&path).unwrap()).unwrap();
    path
}

/// Debian's kernel, a bzImage.
pub fn stock_kernel() -> PathBuf {
    stock().stock_bzimage()
}

/// The files to load, in order, to give [`stock_kernel`] these modules. Those on offer are listed
/// in `rootfs/stock-kernel/build.sh`; write their names with underscores.
pub fn stock_modules(names: &[&str]) -> Vec<PathBuf> {
    stock().stock_modules(names).unwrap()
}

/// A static BusyBox, for making initrds with [`bellglass_machine::cpio`].
pub fn busybox() -> PathBuf {
    stock().busybox()
}

fn stock() -> Cache {
    if on_emulated_host() { Cache::at(INSIDE.files) } else { installation().cache }
}

/// A new empty folder with a short path, which every user may enter.
pub fn scratch() -> PathBuf {
    let folder = tempfile::Builder::new().prefix("s").tempdir().unwrap().keep();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

/// Makes a program of `script`, which `sh` runs.
pub fn write_script(path: &Path, script: &str) {
    fs::write(path, format!("#!/bin/sh\n{script}\n")).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Whether the process has ended, or does within `limit`. It is not reaped.
pub fn exits_within(pid: u32, limit: Duration) -> bool {
    let pid = Pid::from_raw(pid.cast_signed()).unwrap();
    let Ok(process) = pidfd_open(pid, PidfdFlags::empty()) else { return true };
    let limit = Timespec::try_from(limit).unwrap();
    poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

/// Waits for `probe` to give something. The test's time limit is the backstop.
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(90), "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
