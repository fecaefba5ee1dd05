//! Safe access to a directory whose contents may be hostile, and may change while the jailer works.
//!
//! No link is followed, no existing file is opened, and owners and modes change by descriptor. The
//! jail's file system is built only through this module.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dev, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::name::Name;

/// The user and the group that own a file.
pub type Owner = (Uid, Gid);

/// An open directory, whose entries are reached by descriptor, one checked [`Name`] at a time.
pub struct Dir {
    fd: OwnedFd,
    /// The directory's path, which is used only in messages.
    path: PathBuf,
}

impl Dir {
    /// Opens a path that the operator chose, following its links.
    pub fn open_trusted(path: &Path) -> Result<Self> {
        let fd = fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .context(format_args!("cannot open {}", path.display()))?;
        Ok(Self { fd, path: path.into() })
    }

    /// Returns the same directory, as seen through another mount.
    pub fn with_mount(self, mount: OwnedFd) -> Self {
        Self { fd: mount, path: self.path }
    }

    /// Opens a subdirectory, which is made if it is missing.
    pub fn subdir(&self, name: &Name) -> Result<Self> {
        match fs::mkdirat(self, name.as_path(), Mode::from(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(self.describe_error(name, error)),
        }
        let fd = self.open(name, OFlags::DIRECTORY)?;
        Ok(Self { fd, path: self.path.join(name.as_path()) })
    }

    /// Makes `owner` the owner of this directory, and takes away everyone else's access.
    pub fn set_owner(self, (uid, gid): Owner) -> Result<Self> {
        fs::fchmod(&self, Mode::RWXU)
            .and_then(|()| fs::fchown(&self, Some(uid), Some(gid)))
            .context(format_args!("cannot change the owner of {}", self.path.display()))?;
        Ok(self)
    }

    /// Creates a file for writing. Fails if the name is taken, even by a link.
    pub fn create_file(&self, name: &Name) -> Result<File> {
        self.open(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL).map(File::from)
    }

    /// Creates a character device that only the given owner may open.
    pub fn create_device(&self, name: &Name, number: Dev, (uid, gid): Owner) -> Result<()> {
        let describe_error = |error| self.describe_error(name, error);
        let kind = FileType::CharacterDevice;
        fs::mknodat(self, name.as_path(), kind, Mode::RUSR | Mode::WUSR, number)
            .map_err(describe_error)?;
        // mknod returns no descriptor, so make sure that this is still the node that it made.
        let node = self.open(name, OFlags::PATH)?;
        let stat = fs::fstat(&node).map_err(describe_error)?;
        let is_our_node = FileType::from_raw_mode(stat.st_mode) == kind
            && stat.st_rdev == number
            && stat.st_nlink == 1;
        if !is_our_node {
            return Err(describe_error(Errno::EXIST));
        }
        fs::chownat(&node, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH).map_err(describe_error)
    }

    /// Removes a file or a link, but never what it links to.
    pub fn remove(&self, name: &Name) -> Result<()> {
        match fs::unlinkat(self, name.as_path(), AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(self.describe_error(name, error)),
        }
    }

    /// Fails if the directory has an entry called `name`.
    pub fn expect_absent(&self, name: &Name) -> Result<()> {
        match fs::statat(self, name.as_path(), AtFlags::SYMLINK_NOFOLLOW) {
            Ok(_) => Err(self.describe_error(name, Errno::EXIST)),
            Err(_) => Ok(()),
        }
    }

    fn open(&self, name: &Name, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        fs::openat(self, name.as_path(), flags, Mode::from(0o644))
            .map_err(|error| self.describe_error(name, error))
    }

    /// Turns an error about the entry `name` into a message that says how to fix it.
    fn describe_error(&self, name: &Name, error: Errno) -> String {
        let path = self.path.join(name.as_path());
        let path = path.display();
        match error {
            Errno::EXIST => format!("{path} already exists; remove the old jail or use a new --id"),
            Errno::NOTDIR | Errno::LOOP => {
                format!("{path} is a link or a file, not a directory; remove it")
            }
            _ => format!("cannot create {path}: {error}"),
        }
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
