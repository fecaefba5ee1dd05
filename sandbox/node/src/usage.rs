//! Asks a running guest how much of its CPUs, memory and disk it uses, and keeps the answers.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bellglass_machine::cpu_limit::cpu_seconds;
use tokio::time::{Instant, sleep, timeout};

use crate::running::RunningSandbox;
use crate::samples::{PERIOD, UsageSample};

/// The time between the two readings that the first sample needs.
const FIRST_INTERVAL: Duration = Duration::from_millis(100);

/// A guest that has had no request is not woken for a reading until its VMM has used this much.
const ACTIVE_SECONDS: f64 = 0.05;

/// Takes a reading in each period, until the sandbox has stopped running.
pub async fn keep_sampling(live: Arc<RunningSandbox>, cpus: u8) {
    let used = || cpu_seconds(&File::open(format!("/proc/{}/stat", live.vmm_pid?)).ok()?).ok();
    let has_slept = |(asked_at, then): (Instant, f64)| {
        live.last_request_inside() < asked_at
            && used().is_some_and(|now| now - then < ACTIVE_SECONDS)
    };
    let sampling = async {
        let mut last = None;
        loop {
            sleep(PERIOD).await;
            if last.is_some_and(has_slept) {
                live.samples.add_idle_period(cpus);
                continue;
            }
            let asked_at = Instant::now();
            // A guest that does not answer has a gap.
            last = sample(&live).await.ok().and_then(|()| Some((asked_at, used()?)));
        }
    };
    tokio::select! { () = live.guest.ended() => {}, never = sampling => never }
}

/// Returns a guest's samples. If there is none yet, it takes one.
pub async fn samples_of(live: &RunningSandbox) -> Vec<UsageSample> {
    if live.samples.is_empty() {
        let _ = timeout(PERIOD, sample(live)).await;
    }
    live.samples.all()
}

async fn sample(live: &RunningSandbox) -> Result<()> {
    loop {
        live.samples.add(live.guest.usage().await?);
        if !live.samples.is_empty() {
            return Ok(());
        }
        sleep(FIRST_INTERVAL).await;
    }
}
