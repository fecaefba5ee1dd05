//! Drives the `bellglass` command as a user would.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use bellglass_setup::installation::PROGRAMS;
use bellglass_setup::{Artifact, Cache};
use rustix::process::{Pid, Signal, kill_process};

use super::{BELLGLASS, eventually, exits_within, installation, program, scratch};

pub const NOBODY: u32 = 65534;

pub fn bellglass(arguments: &[&str]) -> Command {
    let mut command = Command::new(program(BELLGLASS));
    command.args(arguments);
    command
}

/// How a command ended. `stderr` leaves out the line that says that the host is emulated.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub emulated: bool,
}

impl From<Output> for Outcome {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] =
            [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let rest = stderr
            .strip_prefix("bellglass: using an emulated host")
            .and_then(|notice| Some(notice.split_once('\n')?.1.to_owned()));
        Self {
            status: status.code(),
            stdout,
            emulated: rest.is_some(),
            stderr: rest.unwrap_or(stderr),
        }
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    /// Its standard output, given that it succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self.stdout
    }

    /// Checks that it ended with `status` and one error of bellglass's, which holds all of `words`.
    #[track_caller]
    pub fn failure(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, Some(status), "{self:#?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?}: {self:#?}");
        let errors = self.stderr.lines().filter(|line| line.starts_with("bellglass: "));
        assert!(errors.count() <= 1 && !self.stderr.contains("panicked at"), "{self:#?}");
    }
}

pub fn piped(command: &mut Command) -> Child {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

pub fn output_with_input(command: &mut Command, input: &[u8]) -> Output {
    let mut child = piped(command);
    let mut stdin = child.stdin.take().unwrap();
    thread::scope(|scope| {
        // A command need not read it all.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    })
}

/// A command that is left running, with its input open.
pub struct Running {
    pub child: Child,
    pub stdout: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = piped(command);
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    #[track_caller]
    pub fn expect_line(&mut self, expected: &str) {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        if line.is_empty() {
            let stderr = std::io::read_to_string(self.child.stderr.take().unwrap());
            panic!("it ended before it said {expected:?}: {}", stderr.unwrap());
        }
        assert_eq!(line.trim_end(), expected);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The VMM or the emulator, once there is one.
    pub fn machine(&self) -> u32 {
        // The probe's VMM is the one with no descriptor on a disk.
        let has_disk = |pid: &u32| {
            let descriptors =
                fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            descriptors
                .filter_map(|fd| fs::metadata(fd.path()).ok())
                .any(|file| file.len() >= 1 << 30)
        };
        eventually("a machine", || children(self.child.id()).into_iter().find(has_disk))
    }

    /// Waits for its end, reading no more of its output.
    pub fn end(mut self) -> Outcome {
        let _open = self.child.stdin.take();
        self.child.wait_with_output().unwrap().into()
    }
}

pub fn children(parent: u32) -> Vec<u32> {
    let child_of_parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        status.contains(&format!("\nPPid:\t{parent}\n"))
    };
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(child_of_parent).collect()
}

#[track_caller]
pub fn assert_ends(pid: u32) {
    assert!(exits_within(pid, Duration::from_secs(30)), "process {pid} was left running");
}

/// This test's `BELLGLASS_HOME`.
pub fn home() -> PathBuf {
    env::var_os("BELLGLASS_HOME").unwrap().into()
}

#[track_caller]
pub fn assert_no_run_folder(home: &Path) {
    let left: Vec<_> = fs::read_dir(home.join("run")).unwrap().collect();
    assert!(left.is_empty(), "{left:?}");
}

/// A cache of this test's own, open to every user, with what a sandbox needs.
pub fn copy_of_cache() -> Cache {
    let (original, copy) = (installation().cache, Cache::at(scratch()));
    for artifact in Artifact::SANDBOX {
        for (from, to) in original.files(artifact).into_iter().zip(copy.files(artifact)) {
            fs::create_dir_all(to.parent().unwrap()).unwrap();
            fs::copy(from, to).unwrap();
        }
    }
    copy
}

/// Gives this test's home to an ordinary user. The result makes that user's `bellglass` commands.
pub fn install_for_nobody() -> impl Fn() -> Command {
    let (programs, cache) = (scratch(), copy_of_cache());
    for name in PROGRAMS {
        fs::copy(program(name), programs.join(name)).unwrap();
    }
    // Finding the cache has made root's folders there.
    fs::remove_dir_all(home()).unwrap();
    fs::create_dir(home()).unwrap();
    chown(home(), Some(NOBODY), None).unwrap();
    move || {
        let mut command = Command::new(programs.join(BELLGLASS));
        command.uid(NOBODY).gid(fs::metadata("/dev/kvm").unwrap().gid()).current_dir("/");
        command.env("BELLGLASS_CACHE", cache.root());
        command
    }
}

/// What `doctor --json` says, and its check of the given name.
pub fn doctor(command: &mut Command, check: &str) -> (serde_json::Value, serde_json::Value) {
    let outcome = Outcome::of(command.args(["doctor", "--json"]));
    let report: serde_json::Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    assert_eq!(outcome.status, Some(if report["ready"] == true { 0 } else { 1 }), "{report:#}");
    let found = report["checks"].as_array().unwrap().iter().find(|found| found["name"] == check);
    let found = found.unwrap_or_else(|| panic!("no {check} in {report:#}")).clone();
    (report, found)
}
