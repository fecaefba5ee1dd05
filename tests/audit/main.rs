//! `bellglass audit`, on logs that are written here. No guest runs.

#![allow(clippy::unwrap_used, reason = "a helper's panic fails its test")]

mod logs;
mod masks;
mod ocsf;
mod otlp;
mod page;
mod segments;
mod show;
mod verify;

use std::path::PathBuf;
use std::process::{Command, Output};

use bellglass_audit::{EndReason, Log, LogLimits, SandboxId, Store};
use bellglass_core::Home;
use serde_json::Value;
use tempfile::TempDir;

/// A state folder of a test's own.
struct Host {
    scratch: TempDir,
    store: Store,
}

impl Host {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let store = Home::open(&scratch.path().join("home")).unwrap().audit_logs().unwrap();
        Self { scratch, store }
    }

    /// With one log, which has ended.
    fn with(write: impl FnOnce(&Log)) -> (Self, PathBuf) {
        let host = Self::new();
        let log = host.begin();
        write(&log);
        log.end(EndReason::Stopped, None).unwrap();
        let path = host.store.path(log.id());
        (host, path)
    }

    fn begin(&self) -> Log {
        self.store.create(SandboxId::random().unwrap(), LogLimits::default(), None).unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// `words` are split at spaces.
    fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bellglass"));
        command.env_clear().env("BELLGLASS_HOME", self.path("home")).current_dir(self.path(""));
        command.arg("audit").args(words.split(' '));
        command
    }

    fn run(&self, words: &str) -> Ran {
        self.command(words).output().unwrap().into()
    }

    fn stdout(&self, words: &str) -> String {
        self.run(words).exited(0).stdout
    }

    fn json_lines(&self, words: &str) -> Vec<Value> {
        self.stdout(words).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[derive(Debug)]
struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: status.code(), stdout, stderr }
    }
}

impl Ran {
    #[track_caller]
    fn exited(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{self:?}");
        self
    }

    #[track_caller]
    fn says(self, words: &str) -> Self {
        assert!(self.stdout.contains(words) || self.stderr.contains(words), "{words}: {self:?}");
        self
    }
}

#[track_caller]
fn assert_inert(text: &str) {
    let is_active = |it: &char| it.is_control() && *it != '\n' || *it == '\u{202e}';
    assert_eq!(text.chars().find(is_active), None);
}
