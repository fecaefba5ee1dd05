//! A `bellglass serve`, and the few requests that an SDK would make of it.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_sandbox::installation::CLI;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::LIMIT;
use super::trial::{Trial, now};
use super::vm::{Process, Rig};

const KEY: &str = "e2b_00000000000000000000000000000000";

pub struct Daemon {
    process: Process,
    address: SocketAddr,
    wish: String,
}

impl Daemon {
    /// With `is_warm` it has a pool of the rig's shape, and otherwise none at all.
    pub fn start(rig: &Rig, trial: &mut Trial, is_warm: bool) -> Result<Self> {
        let home = rig.installation.home.root();
        let (cpus, memory, url) = (rig.case.cpus, rig.case.memory_mib, home.join("serve/url"));
        let mut command = Command::new(rig.installation.program(CLI)?);
        command.args(["--host=native", "serve", "--listen=127.0.0.1:0", "--pool-reserve=0"]);
        command.arg(if is_warm {
            format!("--warm=minimal:{cpus}:{memory}")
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
        let wish = json!({ "templateID": "minimal", "cpuCount": cpus, "memoryMB": memory, "timeout": 3600 });
        Ok(Self {
            process,
            address: url.trim_start_matches("http://").parse()?,
            wish: wish.to_string(),
        })
    }

    /// Creates a sandbox and runs a command in it, as `commands.run("echo")` does. Gives its id.
    pub fn create_and_run(&self) -> Result<String> {
        let created: Value =
            serde_json::from_str(&self.ask("POST /v2/sandboxes", "", self.wish.as_bytes())?)?;
        let [id, token] =
            ["sandboxID", "envdAccessToken"].map(|it| created[it].as_str().unwrap_or_default());
        let headers = format!(
            "E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\nContent-Type: application/connect+json\r\nConnect-Timeout-Ms: 60000\r\n"
        );
        let start = br#"{"process":{"cmd":"/bin/bash","args":["-l","-c","echo"]},"stdin":false}"#;
        let message = [&[0], &u32::try_from(start.len())?.to_be_bytes()[..], start].concat();
        let events = self.ask("POST /process.Process/Start", &headers, &message)?;
        ensure!(
            events.contains(r#""stdout":"Cg==""#) && events.contains("exit status 0"),
            "the command gave {events:?}"
        );
        Ok(id.to_owned())
    }

    pub fn kill(&self, id: &str) -> Result<()> {
        self.ask(&format!("DELETE /sandboxes/{id}"), "", b"").map(drop)
    }

    pub fn hits(&self) -> Result<u32> {
        self.metric(r#"pool_requests_total{outcome="hit"}"#)
    }

    pub fn await_spares(&self, count: u32) -> Result<()> {
        wait_for("a full pool", || Ok((self.metric("spare_vms")? >= count).then_some(())))
    }

    /// Its heap and stacks. The rest is its code, which no sandbox adds to.
    pub fn private_kib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.child.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        Ok(line.context("its status has no RssAnon")?.trim_end_matches("kB").trim().parse()?)
    }

    fn metric(&self, series: &str) -> Result<u32> {
        let (text, start) = (self.ask("GET /metrics", "", b"")?, format!("bellglass_{series} "));
        Ok(text.lines().find_map(|line| line.strip_prefix(&start)).map_or(Ok(0), str::parse)?)
    }

    /// Each request has a connection of its own.
    fn ask(&self, route: &str, headers: &str, body: &[u8]) -> Result<String> {
        let (mut stream, mut answer) = (TcpStream::connect(self.address)?, Vec::new());
        stream.set_read_timeout(Some(LIMIT))?;
        let head = format!(
            "{route} HTTP/1.0\r\nX-API-Key: {KEY}\r\n{headers}Content-Length: {}\r\n\r\n",
            body.len()
        );
        stream.write_all(&[head.as_bytes(), body].concat())?;
        stream.read_to_end(&mut answer).with_context(|| route.to_owned())?;
        let answer = String::from_utf8_lossy(&answer);
        let (head, body) = answer.split_once("\r\n\r\n").context("the daemon did not answer")?;
        ensure!(head.get(9..10) == Some("2"), "{route}: {body}");
        Ok(body.to_owned())
    }
}

/// Its VMMs would outlive a SIGKILL.
impl Drop for Daemon {
    fn drop(&mut self) {
        let listed = self.ask("GET /sandboxes", "", b"").unwrap_or_default();
        for sandbox in serde_json::from_str::<Vec<Value>>(&listed).unwrap_or_default() {
            let _ = self.kill(sandbox["sandboxID"].as_str().unwrap_or_default());
        }
        let _ = kill_process(Pid::from_child(&self.process.child), Signal::TERM);
        let _ = wait_for("the daemon's end", || Ok(self.process.child.try_wait()?));
    }
}

fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = now() + LIMIT;
    loop {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        ensure!(now() < deadline, "{what} did not come in {LIMIT:?}");
        thread::sleep(Duration::from_millis(20));
    }
}
