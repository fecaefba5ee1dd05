//! A VM's start, its snapshot and its end.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellglass_setup::installation::CLI;

use crate::message::note;
use crate::plan::{Scenario, Side};
use crate::record::name;
use crate::wait::first_is_ready;
use crate::worker::memory::resident_beside_guest_kib;
use crate::worker::trial::{Trial, now};
use crate::worker::vm::{MEMORY, Process, Rig, Route, Staged, Step};

pub fn boot(rig: &Rig, trial: &mut Trial) -> Result<()> {
    start_to_end(rig, rig.stage_boot(&rig.config(), Route::File)?, trial)
}

pub fn restore(rig: &Rig, trial: &mut Trial) -> Result<()> {
    let snapshot = rig.snapshot.get().context("no snapshot was taken")?;
    start_to_end(rig, rig.stage_restore(snapshot)?, trial)
}

fn start_to_end(rig: &Rig, staged: Staged, trial: &mut Trial) -> Result<()> {
    let armed = staged.arm()?;
    trial.line_up();
    let mut vm = armed.start(trial)?;
    let mut init = None;
    let mut exited = Default::default();
    vm.first_command(|step| {
        let age = trial.age();
        let name = match step {
            Step::Greeted(guest) => {
                if rig.case.scenario == Scenario::Boot {
                    // The host cannot see init start, but the agent says how long ago it did.
                    let since = guest.ready_at.saturating_sub(guest.init_at);
                    trial.time(name::INIT, *init.insert(age.saturating_sub(since)));
                }
                name::AGENT_READY
            }
            Step::Refreshed => name::OWN_IDENTITY,
            Step::Output => name::FIRST_OUTPUT,
            Step::Exited => name::EXIT,
        };
        trial.time(name, age);
        exited = age;
    })?;

    // The clock stands still while memory is counted.
    trial.wait_for_others();
    let resident = resident_beside_guest_kib(vm.process.child.id(), rig.case.memory_mib);
    trial.wait_for_others();
    let killed = now();
    vm.process.kill()?;
    trial.time(name::REAPED, exited + (now() - killed));
    trial.wait_for_others();

    if let Some((init, requests)) = init.zip(vm.requests) {
        trial.time("InstanceStart to init", init.saturating_sub(requests.last_sent));
    }
    trial.size(name::RESIDENT, resident? as f64);
    note_console_output(rig, trial)
}

/// A line on a serial console takes hundreds of exits, and can pass for a slow VMM.
fn note_console_output(rig: &Rig, trial: &Trial) -> Result<()> {
    let printed = trial.printed();
    let mut from_kernel =
        printed.iter().filter_map(|line| line.strip_prefix("[ ")?.split_once("] "));
    match from_kernel.next().filter(|_| trial.lane == 0) {
        Some((_, line)) => note(format!(
            "In `{}`, the times of {} include its guest's console output, such as {line:?}. \
            Add loglevel=1 to the boot arguments to see what that costs.",
            rig.case.scenario,
            if rig.vmm.side == Side::Ours { "ours" } else { "the peer" },
        )),
        None => Ok(()),
    }
}

pub fn run(rig: &Rig, trial: &mut Trial) -> Result<()> {
    trial.line_up();
    run_true(rig, trial)?;
    trial.mark(name::EXIT);
    Ok(())
}

/// Runs `true` in a new sandbox. The first one with these CPUs and this memory also makes the
/// template's snapshot.
pub fn run_true(rig: &Rig, trial: &mut Trial) -> Result<()> {
    let mut command = Command::new(rig.installation.program(CLI)?);
    command.args(["--host=native", "run", &format!("--cpus={}", rig.case.cpus)]);
    command.args([&format!("--memory={}", rig.case.memory_mib), "--", "true"]);
    let mut process = Process::new(trial.spawn(command)?)?;
    first_is_ready(process.ended.as_fd(), process.ended.as_fd(), "the end of `bellglass run`")?;
    let status = process.child.wait()?;
    ensure!(status.success(), "`bellglass run` failed ({status})");
    Ok(())
}

pub fn start(rig: &Rig, trial: &mut Trial) -> Result<()> {
    let armed = rig.stage_boot(&rig.config(), Route::Api)?.arm()?;
    trial.line_up();
    let vm = armed.start(trial)?;
    let answered = trial.age();
    let requests = vm.requests.context("no request was made")?;
    trial.time("API socket", requests.connected);
    trial.time("InstanceStart sent", requests.last_sent);
    trial.time(name::STARTED, answered);
    // The answer can come before the vCPU has run, which a trace must see.
    trial.line_up();
    Ok(())
}

pub fn snapshot(rig: &Rig, trial: &mut Trial) -> Result<()> {
    let vm = rig.boot(Route::FileAndApi, trial)?;
    let snapshot = vm.into_snapshot(|take| trial.span(name::SNAPSHOT, take))?;
    trial.size("memory file", fs::metadata(snapshot.file(MEMORY))?.blocks() as f64 / 2.0);
    let mut clone = rig.stage_restore(&snapshot)?.arm()?.start(trial)?;
    clone.first_command(|_| {}).context("the snapshot does not restore")
}

pub fn teardown(rig: &Rig, trial: &mut Trial) -> Result<()> {
    let mut vm = rig.boot(Route::File, trial)?;
    trial.span("SIGKILL to reaped", || vm.process.kill())
}
