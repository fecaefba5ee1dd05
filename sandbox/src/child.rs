//! What becomes of child processes when this one is killed outright: they die, or can be found again.
#![allow(unsafe_code, reason = "a child must set itself up between fork and exec")]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, PidfdFlags, Signal, getpid, getppid, pidfd_open, pidfd_send_signal,
    set_parent_process_death_signal,
};

/// Has the kernel kill the child when the thread that spawns it ends, so that thread must be one
/// that lasts: a runtime's own, never one from its blocking pool.
///
/// The child also gets a process group of its own, out of reach of the terminal's Ctrl-C.
pub fn die_with_parent(command: &mut Command) {
    signal_at_parents_death(command, Signal::KILL);
}

/// The same, for a child that must clear up first.
pub fn signal_at_parents_death(command: &mut Command, signal: Signal) {
    let parent = getpid();
    let arm = move || {
        set_parent_process_death_signal(Some(signal))?;
        // The parent may have died before the signal was armed.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: `arm` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.process_group(0).pre_exec(arm) };
}

/// Has the child say in `record` who it is, before it can do anything else. So however soon we die,
/// it can be found as a [`Survivor`].
pub(crate) fn outlive_parent(command: &mut Command, record: &Path) -> io::Result<()> {
    let mut record = File::create_new(record)?;
    record.write_all(&fs::read(BOOT_ID)?)?;
    let sign = move || {
        let stat = rustix::fs::open(c"/proc/self/stat", OFlags::CLOEXEC, Mode::empty())?;
        let mut line = [0; 1024];
        let len = rustix::io::read(stat, &mut line)?;
        record.write_all(&line[..len])
    };
    // SAFETY: `sign` only opens, reads and writes files, and neither allocates nor takes a lock.
    unsafe { command.process_group(0).pre_exec(sign) };
    Ok(())
}

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// A process that outlived its parent. Dropping it kills it.
pub(crate) struct Survivor {
    pub pid: u32,
    /// Becomes readable when it ends.
    pub handle: OwnedFd,
}

impl Survivor {
    /// Its number may be another's by now, but not together with its boot and its start time.
    pub fn find(record: &Path) -> Option<Self> {
        let record = fs::read_to_string(record).ok()?;
        let stat = record.strip_prefix(&fs::read_to_string(BOOT_ID).ok()?)?;
        let pid: u32 = stat.split_once(' ')?.0.parse().ok()?;
        let handle = pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok()?;
        let now = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let started_at =
            |stat: &str| stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse::<u64>().ok();
        (started_at(stat)? == started_at(&String::from_utf8_lossy(&now))?)
            .then(|| Self { pid, handle })
    }

    pub fn kill(&self) {
        // It may have ended already.
        let _ = pidfd_send_signal(&self.handle, Signal::KILL);
    }
}

impl Drop for Survivor {
    fn drop(&mut self) {
        self.kill();
    }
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

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_survivor_is_found_but_never_another_with_its_number() {
        let folder = tempfile::tempdir().unwrap();
        let (record, forged) = (folder.path().join("record"), folder.path().join("forged"));
        let mut command = Command::new("sleep");
        outlive_parent(command.arg("60"), &record).unwrap();
        let mut child = command.spawn().unwrap();

        let text = fs::read_to_string(&record).unwrap();
        let (head, fields) = text.rsplit_once(") ").unwrap();
        let mut fields = Vec::from_iter(fields.split(' '));
        fields[19] = "1";
        for other in [format!("{head}) {}", fields.join(" ")), format!("0{text}"), String::new()] {
            fs::write(&forged, other).unwrap();
            assert!(Survivor::find(&forged).is_none());
        }
        assert_eq!(Survivor::find(&record).unwrap().pid, child.id());
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }
}
