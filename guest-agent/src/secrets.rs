//! Files that only one command sees: a tmpfs in a mount namespace of its own.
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

use crate::isolation::Isolation;
use crate::user::User;
use crate::{Context, sys};

const FLAGS: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// What a command that has secrets is started with.
pub struct Secrets<'a> {
    pub values: &'a [SecretValue],
    /// A command that has only placeholders needs none.
    pub mount_points: Option<MountPoints>,
    pub isolation: Isolation,
}

/// Is removed when dropped, unless it was there before.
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
        // Only root can have put something in it, and root could have copied the files anyway.
        let _ = self.0.as_ref().map(fs::remove_dir);
    }
}

/// Dropping it takes the files away.
pub struct MountPoints {
    path: PathBuf,
    _own: Folder,
    _shared: Rc<Folder>,
}

impl MountPoints {
    /// `shared` is the well-known folder, which lasts while any command has secrets.
    pub fn make(command: u64, shared: &mut Weak<Folder>) -> io::Result<Self> {
        let _shared = shared
            .upgrade()
            .map_or_else(|| Folder::make(SECRETS_FOLDER.as_ref()).map(Rc::new), Ok)?;
        *shared = Rc::downgrade(&_shared);
        let path = PathBuf::from(format!("/dev/bellglass/secrets-{command}"));
        Ok(Self { _own: Folder::make(&path)?, path, _shared })
    }

    /// Runs in the command's first process, while that is still root.
    pub fn fill(&self, secrets: &[SecretValue], User { uid, gid, .. }: &User) -> io::Result<()> {
        sys::leave_mount_namespace()?;
        mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let options = CString::new(format!("mode=500,uid={uid},gid={gid}"))?;
        let folders = [&self.path, Path::new(SECRETS_FOLDER)];
        folders
            .into_iter()
            .try_for_each(|folder| mount("tmpfs", folder, "tmpfs", FLAGS, &*options))?;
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
        // That also keeps the files, and so their digests, out of the journal.
        Ok(folders
            .into_iter()
            .try_for_each(|folder| mount_remount(folder, FLAGS | MountFlags::RDONLY, ""))?)
    }
}
