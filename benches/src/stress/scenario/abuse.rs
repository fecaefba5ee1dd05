//! Guests that run wild, beside one that must go on answering.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::client::Refusal;
use crate::stress::requests::Job;
use crate::stress::site::Site;

const TIME_LIMIT: Duration = Duration::from_secs(2);

/// Each with the statuses that it may end with. That of a kill is -1, and of a dead guest 125.
const ABUSES: [(&str, &[i64]); 5] = [
    ("exec tail /dev/zero", &[-1, 124]),
    ("storm() { storm | storm & }; storm 2>&-; while :; do :; done", &[-1, 124]),
    ("while :; do :; done", &[124]),
    ("echo c >/proc/sysrq-trigger", &[125, 124]),
    ("exec yes", &[-1, 124]),
];

pub fn run(site: &Site) -> Result<()> {
    let neighbour = site.create()?;
    let is_over = AtomicBool::new(false);
    site.pace.run_concurrently([true, false], |is_abuser, rng| {
        if is_abuser {
            let outcome = abuse(site);
            is_over.store(true, Relaxed);
            return outcome;
        }
        let mut answers = 0;
        while !is_over.load(Relaxed) {
            site.check(&neighbour, &Job::random(rng))?;
            answers += 1;
        }
        site.report(format!("the neighbour answered {answers} commands meanwhile"));
        Ok(())
    })?;
    Ok(())
}

fn abuse(site: &Site) -> Result<()> {
    let timeout = format!("--timeout={}", TIME_LIMIT.as_secs());
    let mut latest = Duration::ZERO;
    for (script, statuses) in ABUSES.iter().cycle().take_while(|_| site.pace.turn().is_some()) {
        let began = Instant::now();
        let status = match site.run(&[&timeout, "--max-output=64M"], script, b"") {
            Err(error) if error.is::<Refusal>() && error.to_string().contains("panicked") => 125,
            outcome => outcome.with_context(|| format!("after `{script}`"))?.status,
        };
        ensure!(statuses.contains(&status), "`{script}` ended with {status}");
        latest = latest.max(began.elapsed().saturating_sub(TIME_LIMIT));
    }
    let figure = format!("a whole run ended at most {:.1} s after its limit", latest.as_secs_f64());
    site.judge_time(figure, latest < Duration::from_secs(1))
}
