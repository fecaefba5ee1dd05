//! Confines QEMU, which is the last barrier between an emulated host and this machine.
//!
//! The jailer gives QEMU its own namespaces, no capability, no device, and a root that holds only
//! what QEMU reads as it starts. Its disks and its socket are open descriptors. Once the emulated
//! host has booted, that root is deleted. QEMU's own seccomp filter applies with or without a jail.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use anyhow::{Context, Result};
use bellglass_core::child::inherit;
use bellglass_core::run_dir::RunDir;
use bellglass_setup::installation::JAILER;
use bellglass_setup::{Installation, qemu};

use super::qemu_files::QemuFiles;
use crate::jail::Confinement;

const SECCOMP: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// The name of the jailed process, which is what `ps` shows.
const PROCESS_NAME: &str = "qemu-system-x86_64";
const JAIL_ID: &str = "emulator";

/// This is more than the number of files that the jailer makes.
const REMOVAL_ATTEMPTS: usize = 200;

// Paths in the jail.
const INITRD: &str = "initrd";
const KERNEL: &str = "/kernel";
const FIRMWARE: &str = "/firmware";
const LIBRARIES: &str = "/libraries";

/// The folder that one QEMU starts from.
pub struct QemuJail {
    folder: RunDir,
    root: PathBuf,
    /// It starts empty. QEMU can read an initrd only by a path, so it is a real file.
    pub initrd: File,
}

impl QemuJail {
    /// Makes the folder that QEMU is confined to.
    pub fn create(installation: &Installation) -> Result<Self> {
        let folder = installation.home.create_run_dir().context("cannot make a run folder")?;
        let root = folder.path().join("jail").join(PROCESS_NAME).join(JAIL_ID).join("root");
        fs::create_dir_all(&root)?;
        let initrd = File::create_new(root.join(INITRD))?;
        // The folder keeps others out. Root's QEMU reads the file as another user.
        initrd.set_permissions(Permissions::from_mode(0o644))?;
        Ok(Self { folder, root, initrd })
    }

    /// Returns the command that boots `kernel` and the initrd, and has `descriptors` open under
    /// their present numbers. The rest of QEMU's arguments come next. It blocks.
    pub fn command(
        &self,
        installation: &Installation,
        jailed: bool,
        kernel: &Path,
        descriptors: Vec<OwnedFd>,
    ) -> Result<Command> {
        let qemu = qemu::require(&installation.cache)?;
        let mut command;
        if jailed {
            command = self.jailer(installation, &QemuFiles::of(&qemu)?, kernel, &descriptors)?;
        } else {
            command = Command::new(qemu);
            command.current_dir(&self.root).arg("-kernel").arg(kernel);
        }
        command.args(["-initrd", INITRD, "-sandbox", SECCOMP]).env_clear();
        inherit(&mut command, descriptors);
        Ok(command)
    }

    /// Deletes the folder, which a QEMU that has booted no longer needs. Blocks.
    pub fn remove(self) {
        // QEMU keeps the file mapped, so deleting it would not free its space. At worst that is
        // freed when QEMU ends.
        let _ = self.initrd.set_len(0);
    }

    fn jailer(
        &self,
        installation: &Installation,
        files: &QemuFiles,
        kernel: &Path,
        descriptors: &[OwnedFd],
    ) -> Result<Command> {
        // The jailer runs only static programs. The dynamic loader is one, and it loads QEMU.
        let exec_file = self.folder.path().join(PROCESS_NAME);
        symlink(files.loader.as_ref().unwrap_or(&files.program), &exec_file)?;

        let mut jailer = Command::new(installation.program(JAILER)?);
        jailer.args(Confinement::strongest(self.folder.path())?.flags());
        jailer.args(["--id", JAIL_ID, "--plain-program", "--new-netns", "--bind-exec-file"]);
        jailer.arg("--exec-file").arg(exec_file);
        jailer.arg("--chroot-base-dir").arg(self.folder.path().join("jail"));
        jailer.args(["--die-with-parent", &process::id().to_string()]);
        for descriptor in descriptors {
            jailer.args(["--keep-fd", &descriptor.as_raw_fd().to_string()]);
        }
        jailer.arg("--ro-bind").arg(kernel).arg(KERNEL);
        for (name, file) in &files.firmware {
            jailer.arg("--ro-bind").arg(file).arg(Path::new(FIRMWARE).join(name));
        }
        for (name, file) in &files.libraries {
            jailer.arg("--lib-bind").arg(file).arg(Path::new(LIBRARIES).join(name));
        }
        for file in files.modules.iter().chain([&files.program]) {
            jailer.arg("--lib-bind").arg(file).arg(file);
        }

        jailer.arg("--");
        if files.loader.is_some() {
            jailer.args(["--library-path", LIBRARIES]).arg(&files.program);
        }
        jailer.args(["-L", FIRMWARE, "-kernel", KERNEL]);
        Ok(jailer)
    }
}

impl Drop for QemuJail {
    /// When a start is cancelled, the jailer may still be adding files, which fails one removal.
    fn drop(&mut self) {
        for _ in 0..REMOVAL_ATTEMPTS {
            match fs::remove_dir_all(self.folder.path()) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                _ => break,
            }
        }
    }
}
