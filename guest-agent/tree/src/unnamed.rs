//! Makes files that get their name only once they are whole, with `O_TMPFILE`.
//!
//! The kernel frees such a file when its last descriptor closes, so neither a failure nor a kill
//! leaves a temporary file behind.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, openat};
use rustix::io::Errno;

/// Makes a file with no name in the folder at `path`, which starts at `base` if it is relative.
/// The error is `OPNOTSUPP` where the file system has no such files.
pub fn create(base: BorrowedFd<'_>, path: &Path, mode: Mode) -> Result<File, Errno> {
    Ok(openat(base, path, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, mode)?.into())
}

/// Gives an unnamed file a name, which must be free.
pub fn link(file: &File, base: BorrowedFd<'_>, name: &Path) -> Result<(), Errno> {
    linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), base, name, AtFlags::SYMLINK_FOLLOW)
}

/// Opens a file by the name that [`link`] gave it, and sets its length. A watch on the folder
/// reports only changes made through that name, and setting the length counts as a write.
pub fn reopen(file: &File, base: BorrowedFd<'_>, name: &Path, len: u64) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let named = File::from(openat(base, name, flags, Mode::empty())?);
    let ours = file.metadata()?;
    let found = named.metadata()?;
    if (ours.dev(), ours.ino()) != (found.dev(), found.ino()) {
        return Err(io::Error::other("the file was replaced while it was being written"));
    }
    named.set_len(len)?;
    Ok(named)
}
