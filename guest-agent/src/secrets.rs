//! Delivers secrets as files that only one command sees, on a tmpfs in a mount namespace of its
//! own.
//!
//! What the command left running would keep that namespace alive. But removing a folder unmounts
//! whatever other namespaces have on it, so each command's tmpfs is on a folder of its own, and
//! the well-known folder only holds links to that.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown, symlink};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use bellglass_protocol::{SECRETS_FOLDER, SecretValue};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change, mount_remount};

use crate::error::Context;
use crate::isolation::Isolation;
use crate::sys;
use crate::user::User;

const FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// What a command that has secrets is started with.
pub struct Secrets<'a> {
    pub values: &'a [SecretValue],
    /// The folders for the secrets' files. A command that has only placeholders needs none.
    pub mount_points: Option<MountPoints>,
    pub isolation: Isolation,
}

/// A folder that is removed when this is dropped, unless it was there before.
pub struct Folder(Option<PathBuf>);

impl Folder {
    fn make(path: &Path) -> io::Result<Self> {
        let is_new = !path.is_dir();
        fs::create_dir_all(path).context(format_args!("cannot make {}", path.display()))?;
        Ok(Self(is_new.then(|| path.to_owned())))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if let Some(path) = &self.0 {
            // Only root can have put something in it, and root could have copied the files anyway.
            let _ = fs::remove_dir(path);
        }
    }
}

/// The folders on which one command's secrets are mounted. Dropping this takes the files away.
pub struct MountPoints {
    path: PathBuf,
    _own: Folder,
    _shared: Rc<Folder>,
}

impl MountPoints {
    /// Makes the folders for a command. `shared` is the well-known folder, which lasts while any
    /// command has secrets.
    pub fn make(command: u64, shared: &mut Weak<Folder>) -> io::Result<Self> {
        let shared_folder = match shared.upgrade() {
            Some(folder) => folder,
            None => Rc::new(Folder::make(SECRETS_FOLDER.as_ref())?),
        };
        *shared = Rc::downgrade(&shared_folder);
        let path = PathBuf::from(format!("/dev/bellglass/secrets-{command}"));
        Ok(Self { _own: Folder::make(&path)?, path, _shared: shared_folder })
    }

    /// Mounts and writes the secrets' files. It runs in the command's first process, while that is
    /// still root.
    pub fn fill(&self, secrets: &[SecretValue], User { uid, gid, .. }: &User) -> io::Result<()> {
        sys::leave_mount_namespace()?;
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let options = CString::new(format!("mode=500,uid={uid},gid={gid}"))?;
        let folders = [&self.path, Path::new(SECRETS_FOLDER)];
        for folder in folders {
            mount("tmpfs", folder, "tmpfs", FLAGS, &*options)?;
        }
        for SecretValue { name, value, .. } in secrets {
            if !bellglass_tree::is_name(name.as_bytes()) {
                return Err(io::ErrorKind::InvalidFilename.into());
            }
            let path = self.path.join(name);
            let mut file = File::options().write(true).create_new(true).mode(0o400).open(&path)?;
            file.write_all(value)?;
            fchown(&file, Some(*uid), Some(*gid))?;
            symlink(path, folders[1].join(name))?;
        }
        // A read-only mount also keeps the files, and so their digests, out of the kernel's events.
        for folder in folders {
            mount_remount(folder, FLAGS | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }
}
