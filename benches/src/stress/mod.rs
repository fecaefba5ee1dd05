//! Puts the sandbox under load and faults, and checks that nothing is lost.
//!
//! Each [`scenario`] gets a [`site::Site`]: a new home with a daemon in it. What it asks and is told
//! goes into a [`ledger`], which the audit logs must then agree with, and the host must return to its
//! [`baseline`]. `docs/development/stress.md` says what "nothing lost" means.

mod baseline;
mod catalog;
mod daemon;
mod ledger;
mod mock;
mod options;
mod pace;
mod requests;
mod scenario;
mod shared;
mod site;
mod tenant;

use std::env;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use bellglass_agent_client::Progress;
use bellglass_machine::host::{EmulatedHost, INSIDE};
use bellglass_protocol::{Exec, Exit};
use bellglass_setup::Installation;
use rustix::process::{getpid, set_child_subreaper};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub use self::options::Options;
use self::options::Task;
use self::site::Site;
use crate::output::print;
use crate::plan::Host;

/// Runs the scenarios, and returns whether nothing was lost.
pub fn run(options: Options) -> Result<bool> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let installation = Installation::from_env()?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::spawn(async move {
            tokio::select!(_ = interrupt.recv() => (), _ = terminate.recv() => ());
            pace::interrupt();
        });
        let host = options.host.for_guests(&installation).await?;
        let is_here = |task: &Task| host == Host::Native || task.scenario.measures_the_daemon();
        let (tasks, emulated_tasks): (Vec<_>, Vec<_>) =
            options.tasks().into_iter().partition(is_here);
        let mut is_sound = true;
        if !emulated_tasks.is_empty() {
            let options = Options { tasks: emulated_tasks, ..options.clone() };
            is_sound &= emulated(&installation, options).await?;
        }
        if !tasks.is_empty() {
            let options = Options { tasks, host, ..options };
            is_sound &= spawn_blocking(move || here(&installation, &options)).await??;
        }
        Ok(is_sound)
    })
}

fn here(installation: &Installation, options: &Options) -> Result<bool> {
    // Every orphaned process becomes our child, and so can be found.
    set_child_subreaper(Some(getpid()))?;
    let mut is_sound = true;
    for task in options.tasks().into_iter().take_while(|_| !pace::is_interrupted()) {
        is_sound &= carry_out(installation, options, task)?;
    }
    Ok(is_sound && !pace::is_interrupted())
}

fn carry_out(installation: &Installation, options: &Options, task: Task) -> Result<bool> {
    let site = Site::open(installation, options, task)?;
    let began = Instant::now();
    let outcome = task.scenario.run(&site);
    let seconds = began.elapsed().as_secs();
    let reached = site.pace.reached();
    let (figures, faults) = site.close(outcome);

    let Task { scenario, count } = task;
    let verdict = if faults.is_empty() { "nothing lost" } else { "FAILED" };
    let unit = scenario.terms().unit;
    print(&format!("{scenario}: {verdict}, {reached} of {count} {unit} in {seconds} s\n"))?;
    for (label, lines) in [("", &figures), ("fault: ", &faults)] {
        lines.iter().try_for_each(|line| print(&format!("  {label}{line}\n")))?;
    }
    Ok(faults.is_empty())
}

/// Runs this program there.
async fn emulated(installation: &Installation, options: Options) -> Result<bool> {
    let this = env::current_exe()?;
    let program = Path::new(INSIDE.programs).join(this.file_name().unwrap_or_default());
    let wanted = options.tasks().iter().map(|task| task.memory_mib()).max().unwrap_or_default();
    let spare = baseline::available_mib()?.saturating_sub(options.reserve_mib());
    let memory_mib = u32::try_from(wanted.min(spare).max(1024))?;
    let host = EmulatedHost { memory_mib, programs: vec![this], ..EmulatedHost::default() };
    print(&format!("On an emulated host with {memory_mib} MiB. Times are not judged there.\n"))?;

    let inside = Options { host: Host::Native, is_emulated: true, ..options };
    let inside = serde_json::to_string(&inside)?;
    let exec = Exec::new([&*program.to_string_lossy(), "stress-inside", &inside]);
    let (emulator, mut execution) = host.run(installation, exec).await?;
    let relay = async {
        loop {
            match execution.events.next().await? {
                Progress::Output(_, bytes) => print(&String::from_utf8_lossy(&bytes))?,
                Progress::Exited(Exit::Code(code @ (0 | 1))) => return Ok(code == 0),
                Progress::Exited(exit) => bail!("it failed on the emulated host ({exit:?})"),
            }
        }
    };
    let stop = async {
        while !pace::is_interrupted() {
            sleep(Duration::from_millis(100)).await;
        }
    };
    let outcome = tokio::select!(outcome = relay => outcome, () = stop => Ok(false));
    emulator.stop().await;
    outcome
}
