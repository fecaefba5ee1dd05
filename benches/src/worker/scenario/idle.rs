//! The `idle` and `reclaim` scenarios, which measure what sandboxes cost the host while they do
//! nothing.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use crate::manifest::Unit;
use crate::message::{Message, send};
use crate::plan::FREED_MIB;
use crate::worker::daemon::{Daemon, status_field};
use crate::worker::memory::available_kib;
use crate::worker::trial::{Trial, now};
use crate::worker::vm::VmFactory;

const MINUTE: Duration = Duration::from_secs(60);

/// The time that the host gets to take back what a guest has freed.
const RECLAIM_TIME: Duration = Duration::from_secs(10);

/// The time that the kernel gets to finish freeing, and to bring its counters up to date.
const SETTLE: Duration = Duration::from_secs(5);

/// Keeps many sandboxes that have run one command, and measures the whole host meanwhile.
pub fn idle(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let daemon = Daemon::start(factory, trial, false)?;
    daemon.kill(&daemon.create_and_run()?)?;
    thread::sleep(SETTLE);
    let before = available_kib()?;
    let count = factory.plan.clones_of(factory.case.scenario);
    for number in 1..=count {
        daemon.create_and_run().with_context(|| format!("sandbox {number}"))?;
        // Messages are rare, since the counted clock races ahead during a message.
        if number % 250 == 0 && number < count {
            send(&Message::Alive)?;
        }
    }

    // In the first minute each guest still writes out what its start has changed.
    for minute in ["first", "second"] {
        let wakeups_before = vmm_wakeups(&daemon, count)?;
        trial.await_quiet();
        let (start, idle_before) = (now(), idle_time()?);
        thread::sleep(MINUTE);
        let (elapsed, idle) = (now() - start, idle_time()? - idle_before);
        let cpus = thread::available_parallelism()?.get() as f64;
        let busy = cpus - idle / elapsed.as_secs_f64();
        trial.record(
            &format!("CPU of {count} sandboxes, {minute} minute"),
            Unit::Percent,
            100.0 * busy,
        );
        let each = (vmm_wakeups(&daemon, count)? - wakeups_before) / f64::from(count);
        trial.record(&format!("wake-ups of each VMM, {minute} minute"), Unit::Events, each);
    }
    let taken = before as f64 - available_kib()? as f64;
    trial.size("host memory for each sandbox", taken / f64::from(count));
    Ok(())
}

/// Returns the seconds that the host's CPUs together have been idle.
fn idle_time() -> Result<f64> {
    let uptime = fs::read_to_string("/proc/uptime")?;
    Ok(uptime.split_whitespace().nth(1).context("/proc/uptime has no idle time")?.parse()?)
}

/// Counts how often the threads of the daemon's VMMs have gone to sleep. There must be `count` VMMs.
fn vmm_wakeups(daemon: &Daemon, count: u16) -> Result<f64> {
    let vmms = daemon.children()?;
    ensure!(vmms.len() == usize::from(count), "{} of {count} VMMs are alive", vmms.len());
    let mut sleeps = 0.0;
    for pid in vmms {
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            sleeps += status_field(&thread?.path().join("status"), "voluntary_ctxt_switches")?;
        }
    }
    Ok(sleeps)
}

/// Has a guest fill memory and free it, and measures how much of that the host gets back.
pub fn reclaim(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let daemon = Daemon::start(factory, trial, false)?;
    let sandbox = daemon.create_and_run()?;
    let run = |script: &str| {
        let result = daemon.client.run(&sandbox, "/bin/sh", &["-c", script])?;
        ensure!(result.status == 0, "`{script}` failed: {}", result.stderr.escape_ascii());
        Ok(())
    };
    thread::sleep(SETTLE);
    let before = available_kib()? as f64;
    run(&format!("dd if=/dev/zero of=/dev/null bs={FREED_MIB}M count=1"))?;
    let after_freeing = available_kib()? as f64;
    thread::sleep(RECLAIM_TIME);
    let returned = available_kib()? as f64 - after_freeing;
    trial.size("taken from the host", before - after_freeing);
    trial.record("returned after 10 s", Unit::Percent, 100.0 * returned / (before - after_freeing));
    Ok(())
}
