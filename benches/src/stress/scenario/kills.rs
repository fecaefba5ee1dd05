//! SIGKILL at random moments: of a VMM, of the daemon with its proxy, and of both kinds of client.

use std::process::Stdio;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use crate::client::{KEY, Sandbox};
use crate::stress::baseline::{children_of, is_running};
use crate::stress::daemon::vmm_of;
use crate::stress::ledger::Mark;
use crate::stress::requests::{Job, unless_refused};
use crate::stress::shared::lock;
use crate::stress::site::Site;
use crate::stress::tenant::Tenant;
use crate::worker::daemon::wait_for;

const VICTIMS: [&str; 4] = ["a VMM", "the daemon", "`bellglass run`", "`bellglass exec`"];

pub fn run(site: &Site) -> Result<()> {
    let mut rng = site.pace.rng();
    let mut tenants = [(); 2].map(|()| Tenant::default());
    // The delays are in units of this, so that they reach every phase on any host.
    let began = Instant::now();
    site.run(&[], "true", b"")?;
    let whole_run = began.elapsed();

    while let Some(turn) = site.pace.turn() {
        let victim = usize::try_from(turn)? % VICTIMS.len();
        let delay = whole_run.mul_f64(rng.f64());
        let sandbox = tenants[0].ensure_sandbox(site, &mut rng)?;
        match victim {
            0 => kill_vmm(site, &mut tenants, &sandbox, delay * 2),
            1 => kill_daemon(site, &mut tenants, delay * 4),
            2 => kill_client(site, &["run"], delay),
            _ => kill_exec(site, &sandbox, delay / 2, &mut rng),
        }
        .with_context(|| format!("kill {turn}, of {}", VICTIMS[victim]))?;
    }
    tenants.iter().try_for_each(|tenant| tenant.check_snapshot(site))?;
    // This clears away what the last killed one left.
    site.run(&[], "true", b"").map(drop)
}

/// The tenants work until just after `strike`. Only then may they be refused.
fn amid_work(
    site: &Site,
    tenants: &mut [Tenant],
    delay: Duration,
    strike: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let is_struck = AtomicBool::new(false);
    thread::scope(|scope| {
        let striker = scope.spawn(|| {
            thread::sleep(delay);
            is_struck.store(true, Relaxed);
            strike()
        });
        site.pace.run_concurrently(tenants, |tenant, rng| {
            while !is_struck.load(Relaxed) {
                match tenant.step(site, rng) {
                    outcome if is_struck.load(Relaxed) => _ = unless_refused(outcome)?,
                    outcome => outcome?,
                }
            }
            Ok(())
        })?;
        striker.join().map_err(|_| anyhow::anyhow!("the killer panicked"))?
    })
}

fn kill_vmm(site: &Site, tenants: &mut [Tenant], sandbox: &Sandbox, delay: Duration) -> Result<()> {
    let mut doomed = sandbox.id.clone();
    let mut delay = delay;
    // The sandbox's tenant may have paused or killed it by then, and that is no kill.
    loop {
        let mut is_hit = false;
        amid_work(site, tenants, delay, || {
            is_hit = vmm_of(site.home(), &doomed)
                .is_some_and(|vmm| kill_process(vmm, Signal::KILL).is_ok());
            Ok(())
        })?;
        Tenant::check_after_fault(tenants, site, is_hit.then_some(&doomed))?;
        if is_hit {
            return Ok(());
        }
        (doomed, delay) = (tenants[0].ensure_sandbox(site, &mut site.pace.rng())?.id, delay / 2);
    }
}

fn kill_daemon(site: &Site, tenants: &mut [Tenant], delay: Duration) -> Result<()> {
    amid_work(site, tenants, delay, || lock(&site.daemon).end(Signal::KILL).map(drop))?;
    *lock(&site.daemon) = site.place.start_daemon()?;
    Tenant::check_after_fault(tenants, site, None)
}

fn kill_exec(site: &Site, sandbox: &Sandbox, delay: Duration, rng: &mut Rng) -> Result<()> {
    kill_client(site, &["exec", &sandbox.id], delay)?;
    site.check(sandbox, &Job::random(rng))
}

fn kill_client(site: &Site, words: &[&str], delay: Duration) -> Result<()> {
    let name = site.name();
    site.ledger.allow(Mark::Command(name.clone()));
    let mut command = site.place.bellglass(words);
    command.args(["--", "sh", "-c", "seq 1000; read -t 20 line", &name]);
    command.env("E2B_API_URL", format!("http://{}", site.client().address)).env("E2B_API_KEY", KEY);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    thread::sleep(delay);
    let its_own = children_of(child.id());
    ensure!(child.try_wait()?.is_none(), "it ended by itself");
    child.kill()?;
    child.wait()?;
    // As orphans they are ours, and so keep their numbers.
    its_own.into_iter().try_for_each(|(pid, name)| {
        wait_for(&format!("the end of its {name}"), || Ok((!is_running(pid)).then_some(())))
    })
}
