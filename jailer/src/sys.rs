//! Safe wrappers for the system calls that rustix has no safe form of. They rely on the jailer's
//! never starting a thread.
#![allow(unsafe_code, reason = "these calls are safe only in a program of the jailer's shape")]

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::process::Pid;
use rustix::thread::UnshareFlags;

/// Closes every descriptor above 2 but those in `kept`, which must be open and above 2.
///
/// This function must be called before the jailer opens anything.
pub fn close_inherited_descriptors(kept: &BTreeSet<RawFd>) -> io::Result<()> {
    let close = |first: u32, last: u32| {
        // SAFETY: nothing in this process owns a descriptor above 2 yet.
        succeeded(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })
    };
    let mut next = 3;
    for &descriptor in kept {
        // SAFETY: this only reads a descriptor's flags, and fails if there is no such descriptor.
        if unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0 {
            return Err(io::Error::other(format!("--keep-fd {descriptor} is not open")));
        }
        let descriptor = descriptor.cast_unsigned();
        if next < descriptor {
            close(next, descriptor - 1)?;
        }
        next = descriptor + 1;
    }
    close(next, u32::MAX)
}

/// Moves the process into new namespaces.
pub fn unshare(namespaces: UnshareFlags) -> io::Result<()> {
    // SAFETY: the hazard is another thread's view of the descriptor table, and there is none.
    Ok(unsafe { rustix::thread::unshare_unsafe(namespaces) }?)
}

/// Forks the process. Returns the child's pid in the parent, and `None` in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: with one thread, the child inherits no held lock.
    let pid = unsafe { libc::fork() };
    succeeded(pid.into()).map(|()| Pid::from_raw(pid))
}

/// Returns whether this process leads its session.
///
/// rustix's `getsid` assumes that the leader is in our PID namespace, and it need not be.
pub fn leads_session() -> bool {
    // SAFETY: neither call has preconditions.
    unsafe { libc::getsid(0) == libc::getpid() }
}

/// Sets and clears `MOUNT_ATTR_*` bits of one mount, and keeps the rest.
pub fn change_mount(mount: BorrowedFd<'_>, set: u64, clear: u64) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: set, attr_clr: clear, propagation: 0, userns_fd: 0 };
    let fd = mount.as_raw_fd();
    let path = c"".as_ptr();
    let size = size_of_val(&change);
    // SAFETY: the kernel only reads the path and `size` bytes of `change`, which both outlive it.
    succeeded(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, path, libc::AT_EMPTY_PATH, &change, size)
    })
}

fn succeeded(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
