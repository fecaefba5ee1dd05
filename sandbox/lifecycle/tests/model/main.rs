//! Checks that only a kill, or a timeout that asked for one, destroys a sandbox.
//!
//! Each seed makes a script of overlapping requests, waits and restarts, which runs against the
//! real owner on a [`Fake`] back end with a paused clock. The script runs once as it is, and then
//! once with a crash at each step of the back end. Every daemon has a runtime of its own, and a
//! crash drops that runtime.

mod fake;
mod world;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bellglass_lifecycle::{
    Handle, JailFinding, Phase, Recovered, RecoveryAction, Refusal, Schedule, Shares, StopCause,
    WriteFailure,
};
use fastrand::Rng;
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep};

use self::fake::{Error, Fake, FakeRecord, Vm};
use self::world::{Plant, World, timestamp};

const SEEDS: u64 = 60;
const REQUESTS_IN_A_SCRIPT: usize = 20;
const FIRST_TIMEOUT: Duration = Duration::from_secs(60);
const DOWNTIME: Duration = Duration::from_secs(5);

type Sandbox = Arc<Handle<Fake>>;

#[derive(Clone, Copy)]
enum Request {
    Write,
    Pause,
    Connect(Duration),
    SetTimeout(Duration),
    UpdateRecord,
    Fork,
    Kill,
    /// The daemon is told to stop, and another starts.
    Restart,
}

/// Makes a script: each request with the time that passes before it is sent.
fn script(rng: &mut Rng) -> Vec<(Duration, Request)> {
    let mut script = Vec::new();
    for _ in 0..REQUESTS_IN_A_SCRIPT {
        let wait = Duration::from_millis([0, 200, 1000, 3000, 10_000, 45_000][rng.usize(..6)]);
        let timeout = Duration::from_secs([10, 100, 140][rng.usize(..3)]);
        let request = match rng.u32(0..50) {
            0..14 => Request::Write,
            14..22 => Request::Pause,
            22..34 => Request::Connect(timeout),
            34..41 => Request::SetTimeout(timeout),
            41..43 => Request::UpdateRecord,
            43..46 => Request::Fork,
            46..49 => Request::Restart,
            _ => Request::Kill,
        };
        script.push((wait, request));
    }
    script
}

/// Sends one request, and notes what its client has been promised.
async fn send(fake: Fake, sandbox: Sandbox, request: Request) {
    match request {
        Request::Write => {
            if let Ok(id) = sandbox.enter(|id, _| *id).await {
                fake.change("a write", |world| {
                    if let Some(guest) =
                        world.guest(id).filter(|guest| !guest.is_saved && !guest.is_frozen)
                    {
                        guest.contents += 1;
                        world.acknowledged += 1;
                    }
                });
            }
        }
        Request::Pause => promise(&fake, Duration::MAX, sandbox.pause()).await,
        Request::Connect(timeout) => promise(&fake, timeout, sandbox.connect(timeout)).await,
        Request::SetTimeout(timeout) => promise(&fake, timeout, sandbox.set_timeout(timeout)).await,
        Request::UpdateRecord => _ = sandbox.update(WriteFailure::Refuse, |_| true).await,
        Request::Fork => {
            let copy = |_vm| async {
                sleep(Duration::from_secs(15)).await;
                Ok(())
            };
            let _ = sandbox.run(copy).await;
        }
        Request::Kill => {
            fake.world().is_kill_requested = true;
            if sandbox.kill(StopCause::Request).await.is_ok() && fake.world().guest.is_some() {
                fake.world().violation = Some("a guest has outlived its kill".to_owned());
            }
        }
        Request::Restart => unreachable!("the daemon's own loop restarts it"),
    }
}

/// Makes a request that keeps a timeout off for `time`. It may shorten the sandbox's life as soon
/// as it is sent, but lengthens it only once it is acknowledged and no later one has been sent.
async fn promise<T>(fake: &Fake, time: Duration, request: impl Future<Output = Result<T, Error>>) {
    let until = fake.time().saturating_add(time);
    let number = {
        let mut world = fake.world();
        world.promised_until = world.promised_until.min(until);
        world.timed_requests += 1;
        world.timed_requests
    };
    if request.await.is_ok() {
        let mut world = fake.world();
        if world.timed_requests == number && !world.is_daemon_dead {
            world.promised_until = until;
        }
    }
}

fn shares() -> Shares {
    Shares { slot: Box::new(()), compute: Some(Box::new(())) }
}

async fn create(fake: &Fake) -> Sandbox {
    let mut schedule = Schedule::default();
    schedule.begin_run(timestamp(fake.time()), FIRST_TIMEOUT);
    schedule.pauses_at_deadline = fake.world().pauses_at_deadline;
    fake.world().promised_until = FIRST_TIMEOUT;
    let id = fake.world().start_guest(0);
    let vm = Vm { id, fake: fake.clone() };
    let admitted =
        bellglass_lifecycle::admit(fake.clone(), vm, FakeRecord(schedule), shares()).await;
    Arc::new(admitted.expect("the fake stores every new sandbox"))
}

/// Takes over what the last daemon left, as the node does.
fn recover(fake: &Fake) -> Option<Sandbox> {
    let record = fake.world().record.clone()?;
    let has_folder = fake.world().folder.is_some();
    let guest = fake.world().guest.as_ref().map(|guest| guest.id);
    let jail = if guest.is_some() { JailFinding::Alive } else { JailFinding::Ended };
    let found = match RecoveryAction::choose(has_folder, jail) {
        RecoveryAction::KeepSaved => {
            fake.change("recovery", |world| world.guest = None);
            Recovered::Saved
        }
        RecoveryAction::Adopt => Recovered::Orphan(guest?),
        RecoveryAction::Leave => return None,
        RecoveryAction::Forget => {
            fake.change("recovery", |world| world.record = None);
            return None;
        }
    };
    Some(Arc::new(bellglass_lifecycle::recover(fake.clone(), found, FakeRecord(record), shares())))
}

/// Runs one daemon, until `work` ends or the daemon crashes.
fn run_daemon(world: &Arc<Mutex<World>>, work: impl AsyncFnOnce(&Fake, Sandbox)) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime can be made").block_on(async {
        let fake = Fake::new(world);
        let is_first = {
            let mut world = fake.world();
            world.is_daemon_dead = false;
            world.is_draining = false;
            world.guests_started == 0
        };
        let sandbox = if is_first { Some(create(&fake).await) } else { recover(&fake) };
        if let Some(sandbox) = sandbox {
            tokio::select! {
                biased;
                () = fake.crashed.notified() => {}
                () = work(&fake, sandbox) => {}
            }
        }
        let next_start = fake.time() + DOWNTIME;
        let mut world = fake.world();
        world.is_daemon_dead = true;
        world.daemon_started_at = next_start;
    });
}

/// Runs a seed's script. It returns how many steps the back end took, or the rule that was broken.
fn run_script(seed: u64, crash_at_step: Option<u64>, plant: Option<Plant>) -> Result<u64, String> {
    let mut rng = Rng::with_seed(seed);
    let mut requests = script(&mut rng).into_iter();
    let world = Arc::new(Mutex::new(World {
        pauses_at_deadline: rng.bool(),
        failure_percent: [0, 10, 30][rng.usize(..3)],
        rng,
        crash_at_step,
        plant,
        ..World::default()
    }));
    let lock = || world.lock().expect("no step has panicked");

    while requests.len() > 0 && !lock().is_destroyed {
        run_daemon(&world, async |fake, sandbox| {
            for (wait, request) in requests.by_ref() {
                sleep(wait).await;
                if let Request::Restart = request {
                    fake.world().is_draining = true;
                    sandbox.suspend().await;
                    return;
                }
                tokio::spawn(send(fake.clone(), sandbox.clone(), request));
            }
            sleep(Duration::from_secs(30)).await;
        });
    }
    let steps = lock().steps;

    // With no more faults, whatever has not been destroyed must work.
    lock().failure_percent = 0;
    lock().crash_at_step = None;
    run_daemon(&world, async |fake, sandbox| {
        let connect = async {
            let connected = sandbox.connect(FIRST_TIMEOUT).await;
            if connected.is_err() && !fake.world().is_destroyed {
                fake.world().violation = Some(format!("the last connect gave {connected:?}"));
            }
            connected
        };
        promise(fake, FIRST_TIMEOUT, connect).await;
    });
    match lock().violation.take() {
        Some(violation) => Err(format!("seed {seed}, crash at {crash_at_step:?}: {violation}")),
        None => Ok(steps),
    }
}

fn run_every_script_with_every_crash(plant: Option<Plant>) -> Result<(), String> {
    for seed in 0..SEEDS {
        let steps = run_script(seed, None, plant)?;
        for step in 1..=steps {
            run_script(seed, Some(step), plant)?;
        }
    }
    Ok(())
}

#[test]
fn only_a_kill_or_a_timeout_that_asked_for_one_destroys_a_sandbox() {
    assert_eq!(run_every_script_with_every_crash(None), Ok(()));
}

#[test]
fn the_model_finds_each_planted_fault() {
    for plant in [
        Plant::FailedSaveReportsSuccess,
        Plant::FolderIsNeverDiscarded,
        Plant::FailedAdoptionEndsTheGuest,
        Plant::RecordIsNeverWritten,
    ] {
        let outcome = run_every_script_with_every_crash(Some(plant));
        assert!(
            outcome.as_ref().is_err_and(|violation| violation.contains("lost the sandbox")),
            "{plant:?}: {outcome:?}"
        );
    }
}

#[test]
fn a_kill_is_heard_during_a_pause_that_cannot_end() {
    let world = Arc::new(Mutex::new(World { do_saves_hang: true, ..World::default() }));
    run_daemon(&world, async |_, sandbox| {
        let kill = async {
            sleep(Duration::from_secs(5)).await;
            let began = Instant::now();
            assert_eq!(sandbox.kill(StopCause::Request).await, Ok(()));
            began.elapsed()
        };
        let (paused, waited) = tokio::join!(sandbox.pause(), kill);
        assert_eq!(paused, Err(Error::Failed("the VMM has ended")));
        assert!(waited < Duration::from_secs(15), "{waited:?}");
        assert_eq!(sandbox.phase(), Phase::Stopped);
    });
}

#[test]
fn a_panic_in_a_job_or_in_the_owner_leaves_the_sandbox_running() {
    for step in ["save", "write_record"] {
        let world = Arc::new(Mutex::new(World { panics_in: Some(step), ..World::default() }));
        run_daemon(&world, async |fake, sandbox| {
            assert_eq!(sandbox.pause().await, Err(Error::Refused(Refusal::Panicked)), "{step}");
            assert_eq!(sandbox.enter(|id, _| *id).await, Ok(1), "{step}");

            fake.world().panics_in = None;
            assert_eq!(sandbox.pause().await, Ok(()), "{step}");
            assert!(!fake.world().is_destroyed, "{step}");
        });
    }
}

#[test]
fn a_new_timeout_that_has_waited_for_a_job_still_counts() {
    run_daemon(&Arc::default(), async |_, sandbox| {
        let outlast_the_timeout = |_vm| async {
            sleep(2 * FIRST_TIMEOUT).await;
            Ok(())
        };
        let extend = async {
            sleep(Duration::from_secs(1)).await;
            sandbox.set_timeout(FIRST_TIMEOUT).await
        };
        assert_eq!(tokio::join!(sandbox.run(outlast_the_timeout), extend), (Ok(()), Ok(())));
        sleep(Duration::from_secs(10)).await;
        assert_eq!(sandbox.phase(), Phase::Running);
    });
}
