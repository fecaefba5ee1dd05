//! Child processes that do not outlive this one, even when it is killed outright.
#![allow(unsafe_code, reason = "a child must set itself up between fork and exec")]

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Has the kernel kill the child when the thread that spawns it ends, so that thread must be one
/// that lasts: a runtime's own, never one from its blocking pool.
///
/// The child also gets a process group of its own, out of reach of the terminal's Ctrl-C.
pub fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    let arm = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before the signal was armed.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: `arm` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.process_group(0).pre_exec(arm) };
}

/// Leaves `descriptors` open in this child, under their present numbers, and in no other.
pub(crate) fn inherit(command: &mut Command, descriptors: Vec<OwnedFd>) {
    let keep = move || -> io::Result<()> {
        Ok(descriptors.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?)
    };
    // SAFETY: `keep` makes one system call for each descriptor, and neither allocates nor takes
    // a lock. It owns the descriptors, so they are open for as long as `command` can spawn.
    unsafe { command.pre_exec(keep) };
}
