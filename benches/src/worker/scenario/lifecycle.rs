//! The scenarios that time a VM's start, its snapshot and its end.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use bellglass_setup::installation::CLI;

use crate::message::note;
use crate::plan::{Scenario, Side};
use crate::record::name;
use crate::wait::first_is_ready;
use crate::worker::memory::resident_beside_guest_kib;
use crate::worker::trial::{Trial, now};
use crate::worker::vm::{MEMORY, PreparedVm, Process, Route, Step, VmFactory};

/// Measures the `boot` scenario.
pub fn boot(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    start_to_end(factory, factory.prepare_boot(&factory.config(), Route::File)?, trial)
}

/// Measures the `restore` scenario.
pub fn restore(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let snapshot = factory.snapshot.get().context("no snapshot was taken")?;
    start_to_end(factory, factory.prepare_restore(snapshot)?, trial)
}

/// Starts a VM, and times each step up to its first command's exit and its own end.
fn start_to_end(factory: &VmFactory, prepared: PreparedVm, trial: &mut Trial) -> Result<()> {
    let ready = prepared.ready()?;
    trial.await_quiet();
    let mut vm = ready.start(trial)?;
    let mut init = None;
    let mut exited = Default::default();
    vm.first_command(|step| {
        let age = trial.age();
        let name = match step {
            Step::Greeted(guest) => {
                if factory.case.scenario == Scenario::Boot {
                    // The host cannot see init start, but the agent says how long ago it did.
                    let since = guest.ready_at.saturating_sub(guest.init_at);
                    let init_age = age.saturating_sub(since);
                    trial.time(name::INIT, init_age);
                    init = Some(init_age);
                }
                name::AGENT_READY
            }
            Step::Refreshed => name::OWN_IDENTITY,
            Step::Output => name::FIRST_OUTPUT,
            Step::Exited => name::EXIT,
        };
        trial.time(name, age);
        if name == name::FIRST_OUTPUT {
            trial.count(name);
        }
        exited = age;
    })?;

    // The clock stands still while memory is counted.
    trial.wait_for_others();
    let resident = resident_beside_guest_kib(vm.process.child.id(), factory.case.memory_mib);
    trial.wait_for_others();
    let killed = now();
    vm.process.kill()?;
    trial.time(name::REAPED, exited + (now() - killed));
    trial.wait_for_others();

    if let Some((init, requests)) = init.zip(vm.requests) {
        trial.time("InstanceStart to init", init.saturating_sub(requests.last_sent));
    }
    trial.size(name::RESIDENT, resident? as f64);
    note_console_output(factory, trial)
}

/// Adds a note if the guest printed while it was timed. A line on a serial console takes hundreds
/// of exits, and can pass for a slow VMM.
fn note_console_output(factory: &VmFactory, trial: &Trial) -> Result<()> {
    let printed = trial.printed();
    let mut from_kernel =
        printed.iter().filter_map(|line| line.strip_prefix("[ ")?.split_once("] "));
    match from_kernel.next().filter(|_| trial.lane == 0) {
        Some((_, line)) => note(format!(
            "In `{}`, the times of {} include its guest's console output, such as {line:?}. \
            Add loglevel=1 to the boot arguments to see what that costs.",
            factory.case.scenario,
            if factory.vmm.side == Side::Ours { "ours" } else { "the peer" },
        )),
        None => Ok(()),
    }
}

/// Measures the `run` scenario.
pub fn run(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    trial.await_quiet();
    run_true(factory, trial)?;
    trial.mark(name::EXIT);
    trial.count(name::EXIT);
    Ok(())
}

/// Adds to the `run` scenario a run from a snapshot that has not been used for a minute.
pub fn run_after_a_minute(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    // The time of a snapshot's folder is that of its last use, so there is no need to wait.
    for snapshot in fs::read_dir(factory.installation.home.snapshots())? {
        File::open(snapshot?.path())?.set_modified(SystemTime::now() - Duration::from_secs(61))?;
    }
    trial.await_quiet();
    run_true(factory, trial)?;
    trial.mark("exit, after a minute without use");
    Ok(())
}

/// Runs `true` in a new sandbox. The first one with these CPUs and this memory also makes the
/// template's snapshot.
pub fn run_true(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let mut command = Command::new(factory.installation.program(CLI)?);
    command.args(["--host=native", "run", &format!("--cpus={}", factory.case.cpus)]);
    command.args([&format!("--memory={}", factory.case.memory_mib), "--", "true"]);
    let mut process = Process::new(trial.spawn(command)?)?;
    first_is_ready(process.ended.as_fd(), process.ended.as_fd(), "the end of `bellglass run`")?;
    let status = process.child.wait()?;
    ensure!(status.success(), "`bellglass run` failed ({status})");
    Ok(())
}

/// Measures the `start` scenario.
pub fn start(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let ready = factory.prepare_boot(&factory.config(), Route::Api)?.ready()?;
    trial.await_quiet();
    let vm = ready.start(trial)?;
    let answered = trial.age();
    let requests = vm.requests.context("no request was made")?;
    trial.time("API socket", requests.connected);
    trial.time("InstanceStart sent", requests.last_sent);
    trial.time(name::STARTED, answered);
    // The answer can come before the vCPU has run, which a trace must see.
    trial.await_quiet();
    Ok(())
}

/// Measures the `snapshot` scenario, and checks that the snapshot restores.
pub fn snapshot(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let vm = factory.boot(Route::FileAndApi, trial)?;
    let snapshot = vm.into_snapshot(|take| trial.span(name::SNAPSHOT, take))?;
    trial.size("memory file", fs::metadata(snapshot.file(MEMORY))?.blocks() as f64 / 2.0);
    let mut clone = factory.prepare_restore(&snapshot)?.ready()?.start(trial)?;
    clone.first_command(|_| {}).context("the snapshot does not restore")
}

/// Measures the `teardown` scenario.
pub fn teardown(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let mut vm = factory.boot(Route::File, trial)?;
    trial.span("SIGKILL to reaped", || vm.process.kill())
}
