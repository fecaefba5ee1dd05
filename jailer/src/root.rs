//! Builds the jail's file system, and makes it the process's root.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use libc::{MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY};
use rustix::fs::{
    AtFlags, CWD, Dev, FileType, Mode, StatVfsMountFlags, chownat, fchmod, fchown, fstat, fstatvfs,
    makedev,
};
use rustix::mount::{MoveMountFlags, OpenTreeFlags, UnmountFlags, move_mount, open_tree, unmount};
use rustix::process::{chdir, fchdir, pivot_root};

use crate::args::Config;
use crate::dir::{Dir, Owner};
use crate::error::{Context, Result};
use crate::name::{JailPath, Name};
use crate::sys;

const DEFAULT_BASE_DIR: &str = "/srv/jailer";
const MISC_MAJOR: u32 = 10;
const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// Returns the name of the file in the jail's root that holds the VMM's pid.
pub fn pid_file(config: &Config) -> Result<Name> {
    Name::new(config.exec_name.as_path().with_added_extension("pid"))
}

/// Makes and fills the jail. The caller must be in a mount namespace of its own.
pub fn build(config: &Config) -> Result<Dir> {
    let Config { options, exec_file, exec_name, .. } = config;
    let exec_metadata =
        fs::metadata(exec_file).context(format_args!("--exec-file {exec_file:?}"))?;
    if !exec_metadata.is_file() {
        return Err(format!("--exec-file {exec_file:?} is not a regular file"));
    }
    let base = options.base_dir.as_deref().unwrap_or(Path::new(DEFAULT_BASE_DIR));
    let base = Dir::open_trusted(base).context("--chroot-base-dir must exist")?;
    let root = base.subdir(exec_name)?.subdir(&config.id)?.subdir(&Name::new("root")?)?;
    // This is checked first, so that a second jailer with the same id leaves a running VM alone.
    root.expect_absent(&pid_file(config)?)?;

    let owner = (config.uid, config.gid);
    let jail = Jail { root: mount_on_itself(root.set_owner(owner)?)?, owner };
    jail.root.subdir(&Name::new("run")?)?.set_owner(owner)?;
    if !options.plain_program {
        if options.rootless {
            jail.bind_devices()?;
        } else {
            jail.create_devices()?;
        }
    }
    if options.bind_exec_file {
        jail.bind(exec_file, &JailPath::new(exec_name.as_path())?, MOUNT_ATTR_RDONLY)?;
    } else {
        jail.copy_program(exec_file, exec_name)?;
    }
    if options.bind_pagemap {
        jail.bind_pagemap()?;
    }
    for bind in &options.binds {
        let access = if bind.writable { 0 } else { MOUNT_ATTR_RDONLY };
        let execution = if bind.is_code { 0 } else { MOUNT_ATTR_NOEXEC };
        jail.bind(&bind.source, &bind.target, access | execution)?;
    }
    Ok(jail.root)
}

/// Makes `root` the root, and detaches the host's file systems.
pub fn pivot_into(root: &Dir) -> Result<()> {
    // This stacks the old root on top of the new one, so it needs no directory to go to.
    fchdir(root)
        .and_then(|()| pivot_root(".", "."))
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .and_then(|()| chdir("/"))
        .context("cannot pivot into the jail (which cannot be done from an initramfs or a chroot)")
}

/// Bind-mounts `root` on itself, because only a mount can become the root. The caller's own mounts
/// inside it come along.
fn mount_on_itself(root: Dir) -> Result<Dir> {
    let mount =
        open_tree(&root, "", CLONE | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)
            .and_then(|mount| attach(mount, &root))
            .context("cannot mount the jail")?;
    Ok(root.with_mount(mount))
}

/// Attaches a detached mount at `target`.
fn attach(mount: OwnedFd, target: impl AsFd) -> rustix::io::Result<OwnedFd> {
    let by_fd = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(&mount, "", target, "", by_fd).map(|()| mount)
}

/// A jail that is being filled, with the owner of everything that is created in it.
struct Jail {
    root: Dir,
    owner: Owner,
}

impl Jail {
    fn create_devices(&self) -> Result<()> {
        // The base is often on /run or /tmp. This changes only the jail's own view of it.
        if fstatvfs(&self.root).is_ok_and(|fs| fs.f_flag.contains(StatVfsMountFlags::NODEV)) {
            sys::change_mount(self.root.as_fd(), 0, MOUNT_ATTR_NODEV)
                .context("--chroot-base-dir is mounted nodev")?;
        }
        let devices = [
            ("/dev/kvm", Some(makedev(MISC_MAJOR, 232))),
            ("/dev/net/tun", Some(makedev(MISC_MAJOR, 200))),
            ("/dev/urandom", Some(makedev(1, 9))),
            ("/dev/userfaultfd", misc_device("userfaultfd")),
        ];
        for (path, number) in devices {
            let Some(number) = number else { continue };
            self.create_at(&JailPath::new(path)?, |dir, name| {
                dir.create_device(name, number, self.owner)
            })?;
        }
        Ok(())
    }

    /// Bind-mounts the host's device nodes, because a user namespace may not make its own.
    fn bind_devices(&self) -> Result<()> {
        for device in ["/dev/kvm", "/dev/urandom"].map(Path::new) {
            // A missing /dev/kvm is left for the VMM to report.
            if device.exists() {
                self.bind(device, &JailPath::new(device)?, MOUNT_ATTR_RDONLY)?;
            }
        }
        Ok(())
    }

    /// Bind-mounts this process's `pagemap`, which describes the VMM's memory once the VMM opens it.
    /// It shows no physical address to a process without capabilities.
    fn bind_pagemap(&self) -> Result<()> {
        const PAGEMAP: &str = "/proc/self/pagemap";
        let mount = match open_tree(CWD, PAGEMAP, CLONE) {
            // A kernel may be built without the file, and the VMM works without it too.
            Err(rustix::io::Errno::NOENT) => return Ok(()),
            mount => mount.context(PAGEMAP)?,
        };
        // Linux updates the file's owner when it looks its path up, which it never does for a mount.
        let (uid, gid) = self.owner;
        chownat(&mount, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH).context(PAGEMAP)?;
        self.create_at(&JailPath::new(PAGEMAP)?, |dir, name| {
            attach(mount, dir.create_file(name)?).map(drop).context(PAGEMAP)
        })
    }

    /// Copies the VMM into the jail. A copy shares no memory with other VMMs, and so no cache side
    /// channel.
    fn copy_program(&self, source: &Path, name: &Name) -> Result<()> {
        let copying = format_args!("cannot copy {} into the jail", source.display());
        let mut source = File::open(source).context(copying)?;
        self.root.remove(name)?;
        let mut copy = self.root.create_file(name)?;
        io::copy(&mut source, &mut copy).context(copying)?;
        let (uid, gid) = self.owner;
        fchmod(&copy, Mode::from(0o555))
            .and_then(|()| fchown(&copy, Some(uid), Some(gid)))
            .context(copying)
    }

    /// Bind-mounts one file into the jail, with `nosuid` and the given `MOUNT_ATTR_*` bits.
    fn bind(&self, source: &Path, target: &JailPath, attributes: u64) -> Result<()> {
        let binding = format_args!("cannot bind {} into the jail", source.display());
        let mount = open_tree(CWD, source, CLONE).context(binding)?;
        if FileType::from_raw_mode(fstat(&mount).context(binding)?.st_mode).is_dir() {
            return Err(format!("{binding}: it is a directory, and only files can be bound"));
        }
        sys::change_mount(mount.as_fd(), attributes | MOUNT_ATTR_NOSUID, 0).context(binding)?;
        self.create_at(target, |dir, name| {
            attach(mount, dir.create_file(name)?).map(drop).context(binding)
        })
    }

    /// Makes the directories that lead to `path`, and calls `create` in the last one.
    fn create_at(
        &self,
        path: &JailPath,
        create: impl FnOnce(&Dir, &Name) -> Result<()>,
    ) -> Result<()> {
        let mut dir = None;
        for name in &path.dirs {
            dir = Some(dir.as_ref().unwrap_or(&self.root).subdir(name)?.set_owner(self.owner)?);
        }
        create(dir.as_ref().unwrap_or(&self.root), &path.file)
    }
}

/// Returns the number of a misc device, whose minor the kernel picks at boot.
fn misc_device(name: &str) -> Option<Dev> {
    let table = fs::read_to_string("/proc/misc").ok()?;
    let mut rows = table.lines().filter_map(|line| line.trim().split_once(' '));
    let (minor, _) = rows.find(|&(_, device)| device == name)?;
    Some(makedev(MISC_MAJOR, minor.parse().ok()?))
}
