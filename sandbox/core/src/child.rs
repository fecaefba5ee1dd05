//! Controls what happens to a child process, such as a VMM, when this process is killed.
//!
//! The child either dies too ([`die_with_parent`]), or writes a record by which a later process can
//! find it ([`outlive_parent`], [`DetachedProcess`]).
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

/// Makes the kernel kill the child when the thread that spawns it ends. That thread must therefore
/// be long-lived: one of a runtime's own, never one from its blocking pool.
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

/// Makes the child write its identity to the new file `record` before it executes. However soon
/// this process dies, the child can then be found as a [`DetachedProcess`].
///
/// The record has two lines: the boot's id with the record's format, and the child's `/proc` stat.
pub fn outlive_parent(command: &mut Command, record: &Path) -> io::Result<()> {
    let mut record = begin_record(record)?;
    let write_record = move || {
        // The child needs its own session. In ours, it would die of SIGHUP if it were stopped when
        // this process died.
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

/// Does what [`outlive_parent`] does for a jailer that has `--detach`, which completes the record
/// itself. This process then need not be forked, which is slow for a large one.
pub fn outlive_parent_in_jail(jailer: &mut Command, record: &Path) -> io::Result<()> {
    let record = begin_record(record)?;
    // The jailer inherits the lock, and holds it until the record is complete.
    record.lock()?;
    jailer.stdin(record);
    Ok(())
}

fn begin_record(path: &Path) -> io::Result<File> {
    let mut record = File::create_new(path)?;
    let boot = fs::read_to_string(BOOT_ID)?;
    record.write_all(format!("{} {RECORD_FORMAT}\n", boot.trim_end()).as_bytes())?;
    Ok(record)
}

/// The file with the kernel's random id for this boot. A record from another boot is stale.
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
        match File::open(record) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            // A jailer that has only just started holds the lock.
            file => file?.lock_shared()?,
        }
        let record = fs::read(record)?;
        let record = String::from_utf8_lossy(&record);
        let Some((head, stat)) = record.split_once('\n') else { return Ok(None) };
        let (boot, format) = head.split_once(' ').unwrap_or((head, RECORD_FORMAT));
        ensure!(
            format == RECORD_FORMAT,
            "the process record has format {format:?}, but this build reads format {RECORD_FORMAT}"
        );
        if boot != fs::read_to_string(BOOT_ID)?.trim_end() {
            return Ok(None);
        }
        let pid = stat.split(' ').next().and_then(|field| field.parse().ok());
        let Some(pid) = pid.and_then(Pid::from_raw) else { return Ok(None) };
        let handle = match pidfd_open(pid, PidfdFlags::empty()) {
            // The pid is unused, or now belongs to a thread.
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
            handle => handle?,
        };
        let process = Self { pid: pid.as_raw_pid().cast_unsigned(), handle };
        // Another process may have the pid by now, but it cannot also have the same start time.
        let current_stat = match fs::read(format!("/proc/{}/stat", process.pid)) {
            Err(_) if process.has_ended() => return Ok(None),
            read => read?,
        };
        let is_same = start_time(stat) == start_time(&String::from_utf8_lossy(&current_stat));
        Ok(is_same.then_some(process))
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

/// Returns the `starttime` field of a line of `/proc/PID/stat`.
fn start_time(stat: &str) -> Option<u64> {
    // The program's name, in parentheses, may hold spaces, so the fields are counted from its end.
    let (_, fields) = stat.rsplit_once(") ")?;
    fields.split(' ').nth(19)?.parse().ok()
}

/// Leaves `descriptors` open in this child, under their present numbers, and in no other child.
pub fn inherit(command: &mut Command, descriptors: Vec<OwnedFd>) {
    let keep = move || -> io::Result<()> {
        for descriptor in &descriptors {
            fcntl_setfd(descriptor, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: `keep` makes one system call for each descriptor, and neither allocates nor takes
    // a lock. It owns the descriptors, so they are open for as long as `command` can spawn.
    unsafe { command.pre_exec(keep) };
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Child;

    use super::*;

    /// Starts a detached child, and returns it with the text of its record.
    fn spawn_detached() -> (Child, String) {
        let folder = tempfile::tempdir().unwrap();
        let record = folder.path().join("record");
        let mut command = Command::new("sleep");
        outlive_parent(command.arg("60"), &record).unwrap();
        let child = command.spawn().unwrap();
        (child, fs::read_to_string(&record).unwrap())
    }

    /// Looks for the process of a record that holds `text`.
    fn find(text: &str) -> Result<Option<DetachedProcess>> {
        let record = tempfile::NamedTempFile::new().unwrap();
        fs::write(record.path(), text).unwrap();
        DetachedProcess::find(record.path())
    }

    #[test]
    fn a_detached_process_is_found_even_if_its_record_names_no_format() {
        let (mut child, text) = spawn_detached();
        let process = find(&text.replacen(" 1\n", "\n", 1)).unwrap().unwrap();
        assert_eq!(process.pid, child.id());
        assert!(!process.has_ended());
        process.signal(Signal::KILL);
        assert_eq!(child.wait().unwrap().signal(), Some(Signal::KILL.as_raw()));
    }

    #[test]
    fn another_process_with_the_same_pid_is_not_found() {
        let (mut child, text) = spawn_detached();
        let (head, fields) = text.rsplit_once(") ").unwrap();
        let mut fields = Vec::from_iter(fields.split(' '));
        fields[19] = "1";
        let other_start_time = format!("{head}) {}", fields.join(" "));
        let other_boot = format!("0{text}");
        assert!(find(&other_start_time).unwrap().is_none());
        assert!(find(&other_boot).unwrap().is_none());
        child.kill().unwrap();
        child.wait().unwrap();
    }

    #[test]
    fn an_empty_record_names_no_process() {
        assert!(find("").unwrap().is_none());
    }

    #[test]
    fn a_record_of_another_format_is_refused() {
        let error = find("boot 2\n").err().unwrap();
        assert!(error.to_string().contains("has format \"2\""), "{error}");
    }
}
