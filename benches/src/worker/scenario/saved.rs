//! The `pause` scenario, which times what saving an idle sandbox of the `base` template costs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::client::Sandbox;
use crate::worker::daemon::Daemon;
use crate::worker::trial::Trial;
use crate::worker::vm::VmFactory;

/// Times a fork, a pause and a wake of a sandbox that has run one command.
pub fn measure(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let daemon = Daemon::start(factory, trial, false)?;
    let call = |sandbox: &Sandbox, action: &str| {
        let route = format!("POST /sandboxes/{}/{action}", sandbox.id);
        let body = if action == "pause" { Value::Null } else { json!({ "timeout": 3600 }) };
        daemon.client.call(&route, &body)
    };
    let wake = |sandbox: &Sandbox| daemon.run_echo(&Sandbox::of(call(sandbox, "connect")?)?);
    let fork = |sandbox: &Sandbox| Sandbox::of(call(sandbox, "fork")?[0]["sandbox"].take());

    // A daemon's first request of each kind also pays for its own page faults.
    let first = daemon.create_and_run()?;
    daemon.kill(&fork(&first)?)?;
    call(&first, "pause")?;
    wake(&first)?;
    daemon.kill(&first)?;

    let sandbox = daemon.create_and_run()?;
    let child = trial.span("fork", || fork(&sandbox))?;
    daemon.run_echo(&child).context("in the fork")?;
    daemon.kill(&child)?;
    trial.span("pause", || call(&sandbox, "pause"))?;
    let folder = factory.installation.home.daemon().join("paused").join(&sandbox.id);
    let mut blocks = 0;
    for file in fs::read_dir(folder)? {
        blocks += file?.metadata()?.blocks();
    }
    trial.size("paused sandbox", blocks as f64 / 2.0);
    trial.span("wake to first result", || wake(&sandbox))
}
