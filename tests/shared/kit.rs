//! Small sandboxes under a policy.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use bellglass_agent_client::{Execution, Progress};
use bellglass_core::limits::Limits;
use bellglass_policy::{Policy, Size};
use bellglass_protocol::{Exec, Exit, Stream};
use bellglass_sandbox::{Sandbox, SandboxConfig};

use crate::support::{installation, scratch};

pub const IDENTITY: &str = "hostname; cat /etc/machine-id";

/// Leaves a process that answers each line on `/run/ask` with a count that only its memory holds.
pub const COUNTER: &str = "mkfifo /run/ask /run/answer; \
    (n=0; while read _ </run/ask; do n=$((n + 1)); echo $n >/run/answer; done) >/dev/null 2>&1 &";
pub const COUNT: &str = "echo >/run/ask; cat /run/answer";

/// In a new folder. Only pinned names lead anywhere: the resolver is a closed port on loopback.
pub fn policy_file(text: &str) -> PathBuf {
    let path = scratch().join("policy.toml");
    fs::write(&path, format!("{text}\n[network]\nresolvers = ['127.0.0.1:9']\n")).unwrap();
    path
}

pub fn config(policy: Policy) -> SandboxConfig {
    let limits = Limits { disk_size: Some(Size(16 << 20)), ..Limits::default() };
    SandboxConfig {
        memory_mib: 48,
        cold: true,
        limits,
        policy: Arc::new(policy),
        ..SandboxConfig::default()
    }
}

pub async fn start(policy: &str) -> Sandbox {
    Sandbox::start(&installation(), &config(Policy::read(&policy_file(policy)).unwrap()))
        .await
        .unwrap()
}

pub fn script(text: &str) -> Exec {
    Exec::new(["sh", "-c", text])
}

/// Its standard output, given that it succeeded.
pub async fn shell(sandbox: &Sandbox, text: &str) -> String {
    let output = sandbox.exec(script(text)).await.unwrap().output(b"").await.unwrap();
    assert_eq!(output.exit, Exit::Code(0), "{text}: {}", output.stderr.escape_ascii());
    String::from_utf8(output.stdout).unwrap()
}

/// Standard output up to `end`, after which the command must write nothing for now.
pub async fn read_until(execution: &mut Execution, end: &str) -> String {
    let (mut text, mut errors) = (String::new(), Vec::new());
    while !text.ends_with(end) {
        match execution.events.next().await.unwrap() {
            Progress::Output(Stream::Stdout, bytes) => text += str::from_utf8(&bytes).unwrap(),
            Progress::Output(Stream::Stderr, bytes) => errors.extend(bytes),
            Progress::Exited(exit) => panic!("{exit:?} after {text:?}: {}", errors.escape_ascii()),
        }
    }
    text
}
