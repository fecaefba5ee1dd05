//! A VMM process, with a folder that holds its sockets and all that it prints.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;

use super::{Api, Config, Guest, Thread, VSOCK};
use crate::support::{self, eventually, exits_within};

pub const VMM: &str = "bellglass-vmm";
pub const API_SOCKET: &str = "api";

/// Dropping it kills the process, and shows what it printed if the test is failing.
pub struct Vmm {
    /// Until it is reaped.
    pid: Option<Pid>,
    stdin: ChildStdin,
    folder: PathBuf,
}

impl Vmm {
    /// A VMM that waits to be configured. Its log and metrics go to files.
    pub fn launch(flags: &[&str]) -> Self {
        let mut command = Command::new(support::program(VMM));
        command.args(["--api-sock", API_SOCKET, "--metrics-path", "metrics"]);
        command.args(["--log-path", "log", "--level", "Debug"]).args(flags);
        Self::spawn(command, support::scratch())
    }

    /// Like `launch`, but it starts at once from a config file.
    pub fn boot(config: &Config) -> Self {
        Self::boot_with(config, &[])
    }

    pub fn boot_with(config: &Config, flags: &[&str]) -> Self {
        let file = super::file_of(config.0.to_string().as_bytes());
        Self::launch(&[&["--config-file", file.to_str().unwrap()], flags].concat())
    }

    /// Runs, in `folder`, any command that is or becomes a VMM.
    #[expect(clippy::zombie_processes, reason = "it is reaped by its id")]
    pub fn spawn(mut command: Command, folder: PathBuf) -> Self {
        let file = |name| File::create(folder.join(name)).unwrap();
        command.stdin(Stdio::piped()).stdout(file("stdout")).stderr(file("stderr"));
        let mut child = command.current_dir(&folder).spawn().unwrap();
        Self { pid: Some(Pid::from_child(&child)), stdin: child.stdin.take().unwrap(), folder }
    }

    /// Waits for a jailer that forks to exit, and takes the orphan that it leaves for the VMM.
    pub fn follow(&mut self, pid_file: &str) {
        self.exits_with(0);
        self.pid = Pid::from_raw(self.read(pid_file).parse().unwrap());
    }

    pub fn pid(&self) -> u32 {
        self.pid.expect("the VMM has been reaped").as_raw_pid().cast_unsigned()
    }

    /// Where the VMM finds the relative path `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// A new connection to the API.
    pub fn api(&self) -> Api {
        eventually("the API", || {
            self.assert_alive();
            Api::connect(&self.path(API_SOCKET))
        })
    }

    /// Waits for the agent of a [`Config::with_agent`].
    pub fn guest(&self) -> Guest {
        Guest::once_ready(self.path(VSOCK), || self.assert_alive())
    }

    /// Waits for a VM that was given a config file.
    pub fn await_running(&self) {
        assert_eq!(self.api().get("/")["state"], "Running");
    }

    pub fn threads(&self) -> Vec<Thread> {
        Thread::all_of(self.pid())
    }

    /// What each of its descriptors leads to, sorted.
    pub fn descriptors(&self) -> Vec<String> {
        let links = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        let targets = links.filter_map(|link| fs::read_link(link.unwrap().path()).ok());
        let mut targets = Vec::from_iter(targets.map(|path| path.display().to_string()));
        targets.sort();
        targets
    }

    pub fn console(&self) -> String {
        self.read("stdout").replace('\r', "")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    pub fn log(&self) -> String {
        self.read("log")
    }

    /// The counters since the last line of metrics.
    pub fn metrics(&self) -> Value {
        self.api().act("FlushMetrics");
        self.last_metrics()
    }

    pub fn last_metrics(&self) -> Value {
        serde_json::from_str(self.read("metrics").lines().last().unwrap()).unwrap()
    }

    pub fn await_console(&self, text: &str) {
        eventually(text, || {
            let has_ended = self.has_ended();
            let found = self.console().contains(text);
            assert!(found || !has_ended, "the VMM ended before its guest printed {text:?}");
            found.then_some(())
        });
    }

    pub fn type_in(&mut self, text: &str) {
        self.stdin.write_all(text.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid.unwrap(), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        assert!(exits_within(self.pid(), Duration::from_secs(100)), "the VMM does not end");
        reap(self.pid.take().unwrap())
    }

    /// Waits for the process to exit with this code.
    #[track_caller]
    pub fn exits_with(&mut self, code: i32) {
        let status = self.wait();
        assert_eq!(status.code(), Some(code), "{status}");
    }

    fn has_ended(&self) -> bool {
        exits_within(self.pid(), Duration::ZERO)
    }

    fn assert_alive(&self) {
        assert!(!self.has_ended(), "the VMM has ended");
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        // First, since a VMM whose disk is stuck is slow to die.
        if std::thread::panicking() {
            // A FIFO in a file's place would never end.
            for name in ["stdout", "stderr", "log"].into_iter().filter(|n| self.path(n).is_file()) {
                eprintln!("--- its {name}:\n{}", self.read(name));
            }
        }
        if let Some(pid) = self.pid {
            kill_process(pid, Signal::KILL).unwrap();
            reap(pid);
        }
    }
}

fn reap(pid: Pid) -> ExitStatus {
    ExitStatus::from_raw(waitpid(Some(pid), WaitOptions::empty()).unwrap().unwrap().1.as_raw())
}
