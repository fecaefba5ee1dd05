//! Decides the fate of child processes when this one is killed outright: they die, or can be found
//! again.
#![allow(unsafe_code, reason = "a child must set itself up between fork and exec")]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{
    Pid, PidfdFlags, Signal, getpid, getppid, pidfd_open, pidfd_send_signal,
    set_parent_process_death_signal, setsid,
};

/// Has the kernel kill the child when the thread that spawns it ends, so that thread must be one
/// that lasts: a runtime's own, never one from its blocking pool.
///
/// The child also gets a process group of its own, out of reach of the terminal's Ctrl-C.
pub fn die_with_parent(command: &mut Command) {
    signal_at_parents_death(command, Signal::KILL);
}

/// Works like [`die_with_parent`] but sends `signal`, for a child that must clear up first.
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
/// it can be found as a [`DetachedProcess`].
///
/// The record has two lines: the boot's id with the record's format, and the child's `/proc` stat.
pub fn outlive_parent(command: &mut Command, record: &Path) -> io::Result<()> {
    let mut record = File::create_new(record)?;
    let boot = fs::read_to_string(BOOT_ID)?;
    record.write_all(format!("{} {RECORD_FORMAT}\n", boot.trim_end()).as_bytes())?;
    let write_record = move || {
        // In our session, a child that is stopped when we die would get SIGHUP, and end.
        setsid()?;
        let stat = rustix::fs::open(c"/proc/self/stat", OFlags::CLOEXEC, Mode::empty())?;
        let mut line = [0; 1024];
        let len = rustix::io::read(stat, &mut line)?;
        record.write_all(&line[..len])
    };
    // SAFETY: `write_record` only makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(write_record) };
    Ok(())
}

const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// The version of what [`outlive_parent`] writes. A record that names none has this one.
const RECORD_FORMAT: &str = "1";

/// A process that outlived its parent.
pub struct DetachedProcess {
    pub pid: u32,
    /// A pidfd, which becomes readable when the process ends.
    pub handle: OwnedFd,
}

impl DetachedProcess {
    /// Finds the process that wrote `record`, unless it never started or has ended.
    pub fn find(record: &Path) -> Result<Option<Self>> {
        let record = match fs::read(record) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            record => record?,
        };
        let record = String::from_utf8_lossy(&record);
        let Some((head, stat)) = record.split_once('\n') else { return Ok(None) };
        let (boot, format) = head.split_once(' ').unwrap_or((head, RECORD_FORMAT));
        ensure!(format == RECORD_FORMAT, "the record of its process has the format {format:?}");
        if boot != fs::read_to_string(BOOT_ID)?.trim_end() {
            return Ok(None);
        }
        let Some(pid) = stat.split(' ').next().and_then(|pid| Pid::from_raw(pid.parse().ok()?))
        else {
            return Ok(None);
        };
        let handle = match pidfd_open(pid, PidfdFlags::empty()) {
            // The number is free, or is a thread's.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            handle => handle?,
        };
        let process = Self { pid: pid.as_raw_pid().cast_unsigned(), handle };
        // The number may be another process's by now, but not together with the start time.
        let now = match fs::read(format!("/proc/{}/stat", process.pid)) {
            Err(_) if process.has_ended() => return Ok(None),
            now => now?,
        };
        let started_at =
            |stat: &str| stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse::<u64>().ok();
        Ok((started_at(stat) == started_at(&String::from_utf8_lossy(&now))).then_some(process))
    }

    /// Returns a second handle to the same process.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { pid: self.pid, handle: self.handle.try_clone()? })
    }

    /// Sends `signal` to the process, and does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.handle, signal);
    }

    /// Returns whether the process has ended, without waiting.
    pub fn has_ended(&self) -> bool {
        let mut handle = [PollFd::new(&self.handle, PollFlags::IN)];
        poll(&mut handle, Some(&Timespec::default())) == Ok(1)
    }
}

/// Leaves `descriptors` open in this child, under their present numbers, and in no other.
pub fn inherit(command: &mut Command, descriptors: Vec<OwnedFd>) {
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
    fn a_detached_process_is_found_but_never_another_with_its_number() {
        let folder = tempfile::tempdir().unwrap();
        let record = folder.path().join("record");
        let forged = folder.path().join("forged");
        let mut command = Command::new("sleep");
        outlive_parent(command.arg("60"), &record).unwrap();
        let mut child = command.spawn().unwrap();

        let text = fs::read_to_string(&record).unwrap();
        let (head, fields) = text.rsplit_once(") ").unwrap();
        let mut fields = Vec::from_iter(fields.split(' '));
        fields[19] = "1";
        for other in [format!("{head}) {}", fields.join(" ")), format!("0{text}"), String::new()] {
            fs::write(&forged, other).unwrap();
            assert!(DetachedProcess::find(&forged).unwrap().is_none());
        }
        fs::write(&forged, text.replacen(" 1\n", " 2\n", 1)).unwrap();
        let refusal = DetachedProcess::find(&forged).err().unwrap();
        assert!(refusal.to_string().contains("format"), "{refusal}");

        fs::write(&record, text.replacen(" 1\n", "\n", 1)).unwrap();
        let process = DetachedProcess::find(&record).unwrap().unwrap();
        assert_eq!((process.pid, process.has_ended()), (child.id(), false));
        process.signal(Signal::KILL);
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }
}
