//! Many sandboxes: one after another, all at once, and side by side.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, io, iter, thread};

use anyhow::{Context, Result, ensure};
use bellglass_audit::hex;
use bellglass_setup::Artifact;
use fastrand::Rng;
use sha2::{Digest, Sha256};

use crate::client::Sandbox;
use crate::stress::baseline::{available_mib, entries};
use crate::stress::daemon::SPARES;
use crate::stress::mock::{noise, sha256};
use crate::stress::requests::Job;
use crate::stress::shared::lock;
use crate::stress::site::{Site, median};
use crate::stress::tenant::Tenant;

pub fn boots(site: &Site) -> Result<()> {
    let mut rng = site.pace.rng();
    let mut times = Vec::new();
    while site.pace.turn().is_some() {
        let stdin = noise(rng.u64(..), rng.usize(..100_000));
        let mut job = Job::random(&mut rng);
        job.script.insert_str(0, "cat; ");
        job.expected.stdout.splice(..0, stdin.iter().copied());
        let began = Instant::now();
        site.compare(&job, site.run(&["--cold"], &job.script, &stdin)?)?;
        times.push(began.elapsed().as_secs_f64());
    }
    check_drift(site, &mut times)
}

fn check_drift(site: &Site, times: &mut [f64]) -> Result<()> {
    let Some(last @ 100..) = times.len().checked_sub(100) else { return Ok(()) };
    let ratio = median(&mut times[last..]) / median(&mut times[..100]);
    site.judge_time(format!("the last 100 took {ratio:.2} times the first 100 at p50"), ratio < 1.1)
}

pub fn restores(site: &Site) -> Result<()> {
    const IDENTITY: &str = "hostname; cat /etc/machine-id /proc/sys/kernel/random/uuid";
    let seen = Mutex::new(BTreeSet::new());
    // The widest comes first, so that the daemon's memory has no reason to grow.
    for (quarter, lanes) in (1..).zip([32, 8, 2, 1]) {
        site.pace.run_concurrently(0..lanes, |_, _| {
            while site.pace.turn_within(quarter, 4).is_some() {
                let sandbox = site.create()?;
                let identity = site.output_of(&sandbox, IDENTITY)?;
                let new = identity.lines().filter(|line| lock(&seen).insert(line.to_string()));
                ensure!(new.count() == 3, "a sandbox is not unique: {identity:?}");
                site.kill(&sandbox.id)?;
                let jails = entries(&site.home().join("serve/jails")).len();
                ensure!(
                    jails <= 2 * (lanes + SPARES as usize),
                    "{jails} jails for {lanes} clients"
                );
                site.sample_daemon_memory()?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn bursts(site: &Site) -> Result<()> {
    while let burst @ 1.. = iter::from_fn(|| site.pace.turn()).take(100).count() {
        let started = site.pace.run_concurrently(0..burst, |_, rng| start(site, rng))?;
        site.pace.run_concurrently(started, |sandbox, _| site.kill(&sandbox.id))?;
    }
    Ok(())
}

fn start(site: &Site, rng: &mut Rng) -> Result<Sandbox> {
    let sandbox = site.create()?;
    site.check(&sandbox, &Job::random(rng))?;
    Ok(sandbox)
}

pub fn density(site: &Site) -> Result<()> {
    const IDLE: Duration = Duration::from_secs(10);
    let mut rng = site.pace.rng();
    let mut living = Vec::new();
    let before = available_mib()?;
    let mut all_answer = |living: &[Sandbox]| {
        living.iter().try_for_each(|sandbox| site.check(sandbox, &Job::random(&mut rng)))
    };
    while site.has_memory()? && site.pace.turn().is_some() {
        living.push(site.create()?);
        if [50, 100, 250, 500].contains(&living.len()) {
            all_answer(&living)?;
        }
    }
    all_answer(&living)?;
    let each = before.saturating_sub(available_mib()?) as f64 / living.len() as f64;
    let ticks = busy_ticks()?;
    thread::sleep(IDLE);
    let percent = (busy_ticks()? - ticks) / IDLE.as_secs();
    site.report(format!("each took {each:.1} MiB, and all idle on {percent}% of a core"));
    Ok(())
}

/// Returns the host's busy time, in hundredths of a second.
fn busy_ticks() -> Result<u64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks =
        stat.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<Vec<u64>, _>>()?;
    Ok(ticks.iter().sum::<u64>() - ticks.get(3..5).context("no idle time")?.iter().sum::<u64>())
}

pub fn dirty(site: &Site) -> Result<()> {
    const LENGTH: usize = 100 << 20;
    let shared = [
        site.home().join("snapshots"),
        site.place.installation.cache.path(Artifact::MinimalTemplate),
    ];
    let digests = || shared.iter().map(|path| digest_of(path)).collect::<Result<Vec<_>>>();
    let before = digests()?;
    let mut rng = site.pace.rng();
    let mut living = Vec::new();
    // Half of the time is for reading it all back.
    let is_early = |began: Instant| began.elapsed() < site.pace.time / 2;
    let began = Instant::now();
    while site.has_memory()? && is_early(began) && site.pace.turn().is_some() {
        let sandbox = site.create()?;
        let block = noise(rng.u64(..), 1 << 20);
        site.write(&sandbox, &format!("/{}", sandbox.id), &block)?;
        let fill = format!("for _ in $(seq 100); do cat /{}; done >/mnt/all", sandbox.id);
        site.output_of(
            &sandbox,
            &format!("mkdir -p /mnt; mount -t tmpfs -o size=101m none /mnt && {fill}"),
        )?;
        living.push((sandbox, sha256(&block.repeat(LENGTH >> 20))));
    }
    for (sandbox, digest) in &living {
        site.check(sandbox, &Job::printing("sha256sum </mnt/all", format!("{digest}  -\n")))?;
    }
    ensure!(digests()? == before, "the template or its snapshot has changed");
    Ok(())
}

fn digest_of(path: &Path) -> Result<String> {
    let mut digest = Sha256::new();
    if path.is_dir() {
        for name in entries(path) {
            digest.update(digest_of(&path.join(name))?);
        }
    } else {
        io::copy(&mut fs::File::open(path)?, &mut digest)?;
    }
    Ok(hex(&digest.finalize()))
}

pub fn soak(site: &Site) -> Result<()> {
    let mut tenants = [(); 20].map(|()| Tenant::default());
    let mut rng = site.pace.rng();
    let probe = site.create()?;
    let times = Mutex::new(Vec::new());
    tenants.iter_mut().try_for_each(|tenant| tenant.step(site, &mut rng))?;
    site.pace.run_concurrently(tenants.chunks_mut(5), |tenants, rng| {
        while let Some(turn) = site.pace.turn() {
            tenants[rng.usize(..tenants.len())].step(site, rng)?;
            site.sample_daemon_memory()?;
            if turn % 4 == 0 {
                let began = Instant::now();
                site.output_of(&probe, "true")?;
                lock(&times).push(began.elapsed().as_secs_f64());
            }
        }
        Ok(())
    })?;
    Tenant::check_after_fault(&mut tenants, site, None)?;
    check_drift(site, &mut lock(&times))
}
