//! Changes to the machine that the tests run on, made so that none outlasts its test.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use crate::support;

fn shell(script: &str) -> Command {
    let mut shell = Command::new(support::busybox());
    shell.args(["sh", "-ec", script]);
    shell
}

/// Runs a BusyBox script on the host, which must succeed, and returns its output.
#[track_caller]
pub fn host_sh(script: &str) -> String {
    let output = shell(script).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

/// Starts the test afresh with mounts and a network of its own, so it must be the first step.
pub fn enter_namespaces() {
    const ENTERED: &str = "BELLGLASS_TEST_IN_NAMESPACES";
    if env::var_os(ENTERED).is_none() {
        let mut unshare = Command::new(support::busybox());
        unshare.args(["unshare", "--mount", "--net"]).arg(env::current_exe().unwrap());
        panic!("{}", unshare.env(ENTERED, "1").exec());
    }
}

/// A script that runs when this is dropped, or when the test is killed.
pub struct Undo(Child);

impl Undo {
    pub fn by(script: &str) -> Self {
        let mut waiter = shell(&format!("read never || true; {script}"));
        Self(waiter.stdin(Stdio::piped()).process_group(0).spawn().unwrap())
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        // Waiting closes its input.
        assert!(self.0.wait().unwrap().success() || std::thread::panicking());
    }
}
