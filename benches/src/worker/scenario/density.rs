//! Many live clones of one snapshot, each of which has run a command.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::message::{Message, send};
use crate::record::name;
use crate::worker::memory::unheld_kib;
use crate::worker::trial::Trial;
use crate::worker::vm::{Process, Rig, Staged, Step};

/// The time that the kernel gets to finish freeing, and to bring its counters up to date.
const SETTLE: Duration = Duration::from_secs(2);

pub fn measure(rig: &Rig, trial: &mut Trial) -> Result<()> {
    // A new snapshot, so that no earlier run has paid for what clones add to its page cache.
    let snapshot = rig.new_snapshot(trial)?;
    for _ in 0..rig.plan.warm_ups {
        clone(rig.stage_restore(&snapshot)?, trial).context("a clone that warms up")?;
    }
    // Disks would not be in memory but for the benchmark, so they are made before it is counted.
    let count = rig.plan.clones;
    let staged: Vec<_> = (0..count).map(|_| rig.stage_restore(&snapshot)).collect::<Result<_>>()?;

    thread::sleep(SETTLE);
    let before = unheld_kib()?;
    let mut clones = Vec::new();
    for (number, staged) in (1..).zip(staged) {
        let (output, live) = clone(staged, trial).with_context(|| format!("clone {number}"))?;
        clones.push(live);
        if number == 1 || number == count {
            trial.time(&format!("first output of clone {number}"), output);
        }
        // Seldom, since the counted clock races ahead during a message, and the clones age.
        if number % 200 == 0 && number < count {
            send(&Message::Alive)?;
        }
    }
    thread::sleep(SETTLE);
    let taken = before as f64 - unheld_kib()? as f64;

    for (process, _) in &mut clones {
        ensure!(process.child.try_wait()?.is_none(), "a clone ended before it was counted");
        // The clones die side by side.
        process.child.kill()?;
    }
    trial.size(name::EACH_CLONE, taken / f64::from(count));
    Ok(())
}

/// Starts a clone, and returns the time to its first output and its process.
fn clone(staged: Staged, trial: &mut Trial) -> Result<(Duration, (Process, TempDir))> {
    let armed = staged.arm()?;
    trial.line_up();
    let mut vm = armed.start(trial)?;
    let mut output = Duration::ZERO;
    vm.first_command(|step| {
        if matches!(step, Step::Output) {
            output = trial.age();
        }
    })?;
    Ok((output, vm.let_be()))
}
