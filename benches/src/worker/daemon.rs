//! Starts and drives the `bellglass serve` that some scenarios measure. The
//! stress tests share its helpers for waiting and for reading a process's memory.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use bellglass_setup::installation::CLI;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::trial::{Trial, now};
use super::vm::{Process, VmFactory};
use crate::client::{Client, KEY, Sandbox};
use crate::plan::Scenario;
use crate::wait::LIMIT;

/// The option that lets a daemon admit guests with more memory than the host has. Our guests touch
/// little of theirs.
pub const ANY_MEMORY: &str = "--max-memory=2000000";

const ANY_NUMBER_OF_SANDBOXES: [&str; 2] = ["--max-sandboxes=1000", "--max-memory=2000000"];

/// A daemon that is being measured.
pub struct Daemon {
    process: Process,
    pub client: Client,
    request_body: Value,
    /// Whether a sandbox's first result is that of a cell of Python, instead of a command.
    runs_cells: bool,
}

impl Daemon {
    /// Starts a daemon. With `is_warm` it has a pool of the case's guests, and otherwise no pool at
    /// all.
    pub fn start(factory: &VmFactory, trial: &mut Trial, is_warm: bool) -> Result<Self> {
        let home = factory.installation.home.root();
        let cpus = factory.case.cpus;
        let memory = factory.case.guest_memory_mib();
        let (template, _) = factory.case.scenario.template();
        let url = home.join("serve/url");
        let mut command = Command::new(factory.installation.program(CLI)?);
        command.args(["--host=native", "serve", "--listen=127.0.0.1:0", "--pool-reserve=0"]);
        command.arg(ANY_MEMORY);
        command.arg(if is_warm {
            format!("--warm={template}:{cpus}:{memory}")
        } else {
            "--pool-max=0".into()
        });
        command.env("BELLGLASS_API_KEY", KEY);
        let _ = fs::remove_file(&url);
        let mut process = Process::new(trial.spawn_ending_by(Signal::TERM, command)?)?;
        let url = wait_for("the daemon", || {
            ensure!(process.child.try_wait()?.is_none(), "the daemon ended");
            Ok(fs::read_to_string(&url).ok())
        })?;
        let request_body = json!({ "templateID": template, "cpuCount": cpus, "memoryMB": memory, "timeout": 3600 });
        let runs_cells = factory.case.scenario == Scenario::Interpreter;
        let daemon = Self { process, client: Client::at(&url)?, request_body, runs_cells };
        if factory.case.scenario == Scenario::Idle {
            let mut command = Command::new(factory.installation.program(CLI)?);
            command.args(["project", "set", "default"]).args(ANY_NUMBER_OF_SANDBOXES);
            let output = command.output()?;
            ensure!(output.status.success(), "{}", output.stderr.escape_ascii());
        }
        Ok(daemon)
    }

    /// Creates a sandbox, and waits for its first result.
    pub fn create_and_run(&self) -> Result<Sandbox> {
        let sandbox = Sandbox::of(self.client.call("POST /v2/sandboxes", &self.request_body)?)?;
        if self.runs_cells { self.run_cell(&sandbox) } else { self.run_echo(&sandbox) }?;
        Ok(sandbox)
    }

    /// Does what `commands.run("echo")` does.
    pub fn run_echo(&self, sandbox: &Sandbox) -> Result<()> {
        let result = self.client.run(sandbox, "/bin/bash", &["-l", "-c", "echo"])?;
        ensure!(
            result.stdout == b"\n" && result.status == 0,
            "the command gave status {}",
            result.status
        );
        Ok(())
    }

    /// Does what `run_code("6 * 7")` does.
    fn run_cell(&self, sandbox: &Sandbox) -> Result<()> {
        let headers = sandbox.headers() + "E2b-Sandbox-Port: 49999\r\n";
        let answer = self.client.ask("POST /execute", &headers, br#"{"code": "6 * 7"}"#)?;
        let events = serde_json::Deserializer::from_slice(&answer).into_iter::<Value>();
        let has_result = events.flatten().any(|event| event["text"] == "42");
        ensure!(has_result, "the cell gave {}", answer.escape_ascii());
        Ok(())
    }

    /// Kills one of the daemon's sandboxes.
    pub fn kill(&self, sandbox: &Sandbox) -> Result<()> {
        self.kill_by_id(&sandbox.id)
    }

    fn kill_by_id(&self, id: &str) -> Result<()> {
        self.client.call(&format!("DELETE /sandboxes/{id}"), &Value::Null).map(drop)
    }

    /// Returns the ids of the processes that the daemon has started.
    pub fn children(&self) -> Result<Vec<u32>> {
        let mut children = Vec::new();
        for thread in fs::read_dir(format!("/proc/{}/task", self.process.child.id()))? {
            let listed = fs::read_to_string(thread?.path().join("children"))?;
            children.extend(listed.split_whitespace().filter_map(|pid| pid.parse::<u32>().ok()));
        }
        Ok(children)
    }

    /// Returns how many creates were served from the warm pool.
    pub fn hits(&self) -> Result<u32> {
        self.client.metric(r#"pool_requests_total{outcome="hit"}"#)
    }

    /// Waits until the pool holds `count` warm VMs.
    pub fn await_warm_vms(&self, count: u32) -> Result<()> {
        wait_for("a full pool", || Ok((self.client.metric("spare_vms")? >= count).then_some(())))
    }

    /// Returns the size of the daemon's heap and stacks.
    pub fn private_kib(&self) -> Result<f64> {
        private_kib(self.process.child.id())
    }
}

/// The daemon is asked to end, since its VMMs would outlive a SIGKILL.
impl Drop for Daemon {
    fn drop(&mut self) {
        let listed = self.client.call("GET /sandboxes", &Value::Null).unwrap_or_default();
        for sandbox in listed.as_array().into_iter().flatten() {
            let _ = self.kill_by_id(sandbox["sandboxID"].as_str().unwrap_or_default());
        }
        let _ = kill_process(Pid::from_child(&self.process.child), Signal::TERM);
        let _ = wait_for("the daemon's end", || Ok(self.process.child.try_wait()?));
    }
}

/// Returns a process's heap and stacks. The rest of the daemon is its code, which no sandbox adds
/// to.
pub fn private_kib(pid: u32) -> Result<f64> {
    status_kib(pid, "RssAnon")
}

/// Reads one of the sizes in a process's `status` file.
pub fn status_kib(pid: u32, field: &str) -> Result<f64> {
    status_field(format!("/proc/{pid}/status").as_ref(), field)
}

/// Reads one of the numbers in the `status` file of a process or a thread.
pub fn status_field(path: &Path, field: &str) -> Result<f64> {
    let status = fs::read_to_string(path)?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let line = line.with_context(|| format!("its status has no {field}"))?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

/// Calls `probe` until it gives a value, or [`LIMIT`] has passed.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = now() + LIMIT;
    loop {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        ensure!(now() < deadline, "{what} did not come in {LIMIT:?}");
        thread::sleep(Duration::from_millis(20));
    }
}
