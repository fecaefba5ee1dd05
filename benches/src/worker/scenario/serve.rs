//! The `serve`, `interpreter` and `burst` scenarios, which time the daemon as a user of an SDK waits for it.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::client::Sandbox;
use crate::message::{Message, send};
use crate::plan::BURST;
use crate::worker::daemon::Daemon;
use crate::worker::trial::{Trial, now};
use crate::worker::vm::VmFactory;

/// How long the sandboxes stay idle, which is long enough for each one's usage to be sampled.
const IDLE: Duration = Duration::from_secs(11);

/// Prepares the daemon's scenarios. The first sandbox makes the template's snapshot.
pub fn prepare(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    Daemon::start(factory, trial, false)?.create_and_run().map(drop)
}

/// Measures the `serve` or the `interpreter` scenario, with a warm pool and then with none.
pub fn first_result(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    for (is_warm, name) in [(true, "with a warm pool"), (false, "with an empty pool")] {
        let daemon = Daemon::start(factory, trial, is_warm)?;
        // A daemon's first request also pays for its own page faults.
        daemon.await_warm_vms(is_warm.into())?;
        daemon.kill(&daemon.create_and_run()?)?;
        daemon.await_warm_vms(is_warm.into())?;
        trial.span(name, || daemon.create_and_run())?;
        ensure!(daemon.hits()? == 2 * u32::from(is_warm), "the pool was not as it is named");
    }
    Ok(())
}

/// Measures the `burst` scenario, and then the daemon's memory for each idle sandbox.
pub fn burst(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let daemon = Daemon::start(factory, trial, true)?;
    // The first burst meets a pool of one, and makes the pool grow in time for the second.
    for (name, spares) in [("first burst", 1), ("second burst", BURST)] {
        daemon.await_warm_vms(spares.into())?;
        let hits = daemon.hits()?;
        trial.await_quiet();
        let mut results = all_at_once(&daemon)?;
        results.sort_by_key(|(time, _)| *time);
        for (rank, name) in [50, 99].map(|rank| (rank, format!("{name}, p{rank}"))) {
            trial.time(&name, results[(results.len() * rank).div_ceil(100) - 1].0);
        }
        trial.ratio(
            &format!("{name}, hit rate"),
            f64::from(daemon.hits()? - hits) / f64::from(BURST),
        );
        results.iter().try_for_each(|(_, sandbox)| daemon.kill(sandbox))?;
    }
    drop(daemon);
    // The message is sent only now, since the counted clock races ahead during a message.
    send(&Message::Alive)?;

    // This takes a new daemon, so that no memory that the bursts freed is there to be used again.
    let daemon = Daemon::start(factory, trial, false)?;
    daemon.create_and_run()?;
    let before = daemon.private_kib()?;
    (0..BURST).try_for_each(|_| daemon.create_and_run().map(drop))?;
    thread::sleep(IDLE);
    trial.size(
        "daemon's memory for each idle sandbox",
        (daemon.private_kib()? - before) / f64::from(BURST),
    );
    Ok(())
}

/// Creates a burst of sandboxes. Returns each one's time to its result, from when all of them
/// began, and the sandbox.
fn all_at_once(daemon: &Daemon) -> Result<Vec<(Duration, Sandbox)>> {
    let ready = Barrier::new(usize::from(BURST) + 1);
    let client = || {
        ready.wait();
        daemon.create_and_run().map(|sandbox| (now(), sandbox))
    };
    thread::scope(|scope| {
        let clients = Vec::from_iter((0..BURST).map(|_| scope.spawn(client)));
        let began = now();
        ready.wait();
        let results = clients.into_iter().map(|client| client.join().expect("a client panicked"));
        results.map(|result| result.map(|(ended, sandbox)| (ended - began, sandbox))).collect()
    })
}
