//! The `density` scenario, which keeps many clones of one snapshot alive and measures what each
//! costs the host.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::message::{Message, send};
use crate::record::name;
use crate::worker::memory::available_kib;
use crate::worker::trial::Trial;
use crate::worker::vm::{PreparedVm, Process, Step, VmFactory};

/// The time that the kernel gets to finish freeing, and to bring its counters up to date.
const SETTLE: Duration = Duration::from_secs(2);

/// Starts the clones one by one, and records the first's and the last's times and the memory of
/// each.
pub fn measure(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    // Each run takes a new snapshot, so that no earlier run has paid for what clones add to its
    // page cache.
    let snapshot = factory.new_snapshot(trial)?;
    for _ in 0..factory.plan.warm_ups {
        clone(factory.prepare_restore(&snapshot)?, trial).context("a clone that warms up")?;
    }
    // Disks would not be in memory but for the benchmark, so they are made before it is counted.
    let count = factory.plan.clones_of(factory.case.scenario);
    let prepared: Vec<_> =
        (0..count).map(|_| factory.prepare_restore(&snapshot)).collect::<Result<_>>()?;

    thread::sleep(SETTLE);
    let before = available_kib()?;
    let mut clones = Vec::new();
    for (number, prepared) in (1..).zip(prepared) {
        let (output, live) = clone(prepared, trial).with_context(|| format!("clone {number}"))?;
        clones.push(live);
        if number == 1 || number == count {
            trial.time(&format!("first output of clone {number}"), output);
        }
        // Messages are rare, since the counted clock races ahead during a message, and the clones
        // age.
        if number % 200 == 0 && number < count {
            send(&Message::Alive)?;
        }
    }
    thread::sleep(SETTLE);
    let taken = before as f64 - available_kib()? as f64;

    for (process, _) in &mut clones {
        ensure!(process.child.try_wait()?.is_none(), "a clone ended before it was counted");
        // Nothing waits here, so that all the clones die at once.
        process.child.kill()?;
    }
    trial.size(name::EACH_CLONE, taken / f64::from(count));
    Ok(())
}

/// Starts a clone, and returns the time to its first output and its process.
fn clone(prepared: PreparedVm, trial: &mut Trial) -> Result<(Duration, (Process, TempDir))> {
    let ready = prepared.ready()?;
    trial.await_quiet();
    let mut vm = ready.start(trial)?;
    let mut output = Duration::ZERO;
    vm.first_command(|step| {
        if matches!(step, Step::Output) {
            output = trial.age();
        }
    })?;
    Ok((output, vm.detach()))
}
