//! Measures what a sandbox's supervision costs: each job is timed in a bare VM, and then in a whole
//! sandbox.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::{env, thread};

use anyhow::{Result, ensure};
use bellglass_agent_client::Import;
use bellglass_policy::Policy;
use bellglass_protocol::{Exec, Exit};
use bellglass_sandbox::{Sandbox, SandboxConfig};
use tokio::runtime::{Builder, Runtime};

use super::tasks::{accept_tcp, await_done, download, over_tap};
use crate::wait::{LIMIT, first_is_ready};
use crate::worker::network;
use crate::worker::trial::Trial;
use crate::worker::vm::{Route, VmFactory};

/// Returns a script that runs the smallest programs there are, and nothing else, so that the log's
/// share is at its largest.
fn spawn_programs(count: u32) -> String {
    format!("i=0; while [ $((i += 1)) -le {count} ]; do /bin/true one two $i; done")
}

/// Measures the `audit` scenario.
pub fn audit(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let warm_up = spawn_programs(20);
    let job = spawn_programs(300);
    let vm = factory.boot(Route::File, trial)?;
    let bare = |script| vm.exec(script)?.finish(|| {});
    bare(&warm_up)?;
    trial.span("300 programs, with no log", || bare(&job))?;
    drop(vm);

    let sandbox = BlockingSandbox::start(factory, Policy::default())?;
    sandbox.run(&warm_up)?;
    trial.span("300 programs, on record", || sandbox.run(&job))?;
    trial.ratio_of_last_two("on record, to no log");
    sandbox.stop();
    Ok(())
}

/// Measures the plain downloads of the `egress` scenario.
pub fn egress(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    over_tap(factory, trial, |guest, trial| download(guest, trial, "8 MiB download, by TAP"))?;

    let listener = TcpListener::bind((network::host_address(trial.lane), 0))?;
    let server = listener.local_addr()?;
    let sandbox =
        BlockingSandbox::start(factory, Policy::allowing(vec![server.to_string().parse()?]))?;
    sandbox.run_workload(&format!("--joined --tcp {server}"), || {
        first_is_ready(listener.as_fd(), listener.as_fd(), "the workload's call")?;
        let mut guest = accept_tcp(&listener)?;
        await_done(&mut guest)?;
        download(&mut guest, trial, "8 MiB download, through the stack")
    })?;
    trial.ratio_of_last_two("the stack, to TAP");
    Ok(())
}

/// A sandbox as `bellglass run --cold` makes it, with a runtime that lets the worker call it. It is
/// booted, as the bare VM is.
pub struct BlockingSandbox {
    pub sandbox: Sandbox,
    pub runtime: Runtime,
}

impl BlockingSandbox {
    /// Starts a sandbox of the `minimal` template under `policy`.
    pub fn start(factory: &VmFactory, policy: Policy) -> Result<Self> {
        Self::start_with(factory, SandboxConfig { policy: Arc::new(policy), ..Default::default() })
    }

    /// Starts a sandbox that has the size of the factory's case, and the rest of `config`.
    pub fn start_with(factory: &VmFactory, config: SandboxConfig) -> Result<Self> {
        let cpus = factory.case.cpus;
        let memory_mib = factory.case.memory_mib;
        let config = SandboxConfig { cpus, memory_mib, cold: true, ..config };
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            sandbox: runtime.block_on(Sandbox::start(factory.installation, &config))?,
            runtime,
        })
    }

    /// Runs a script, and returns once it has succeeded and all that it ran is in the log.
    pub fn run(&self, script: &str) -> Result<()> {
        let exec = Exec { time_limit: Some(LIMIT), ..Exec::new(["sh", "-c", script]) };
        let output =
            self.runtime.block_on(async { self.sandbox.exec(exec).await?.output(b"").await })?;
        let errors = output.stderr.escape_ascii();
        ensure!(
            output.exit == Exit::Code(0),
            "the guest's command ended with {:?}: {errors}",
            output.exit
        );
        Ok(())
    }

    /// Runs the workload with these flags while `serve` answers it, and then ends the sandbox.
    pub fn run_workload(
        self,
        flags: &str,
        serve: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        let copy = Import::new(env::current_exe()?, "/run/bellglass-bench");
        self.runtime.block_on(self.sandbox.guest().copy_in(copy))?;
        // The stack runs on this thread, for as long as it waits for the workload.
        thread::scope(|scope| {
            let served = scope.spawn(serve);
            self.run(&format!("exec /run/bellglass-bench workload {flags}"))?;
            served.join().expect("the server panicked")
        })?;
        self.stop();
        Ok(())
    }

    /// Ends the sandbox.
    pub fn stop(self) {
        self.runtime.block_on(self.sandbox.stop());
    }
}
