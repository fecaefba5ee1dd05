//! Asks a running guest how much of its CPUs, memory and disk it uses, and keeps the answers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::lock;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use crate::registry::Registry;
use crate::running::RunningSandbox;
use crate::samples::{PERIOD, Sampling, UsageSample};

/// The time between the two readings that the first sample needs.
const FIRST_INTERVAL: Duration = Duration::from_millis(100);

/// A guest that has had no request is not woken for a reading until its VMM has used this much.
const ACTIVE_TIME: Duration = Duration::from_millis(50);

/// Takes a reading of every running sandbox in each period. One pass serves them all, so an idle
/// sandbox has no timer of its own.
pub async fn keep_sampling(registry: &Arc<Registry>) -> Infallible {
    loop {
        sleep(PERIOD).await;
        let registry = registry.clone();
        let pass = move || {
            for sandbox in registry.all() {
                if let Some(live) = sandbox.owner.live() {
                    begin_reading(live, sandbox.record().cpus);
                }
            }
        };
        let _ = spawn_blocking(pass).await;
    }
}

/// Notes a period in which the guest has slept, or else starts to ask it. It blocks.
fn begin_reading(live: Arc<RunningSandbox>, cpus: u8) {
    let state = *lock(&live.sampling);
    match state {
        Sampling::New => {
            *lock(&live.sampling) = Sampling::Due;
            return;
        }
        // A guest that does not answer has a gap.
        Sampling::UnderWay => return,
        Sampling::Answered(asked_at, used)
            if live.last_request_inside() < asked_at
                && live.vmm_cpu_time().is_some_and(|now| now < used + ACTIVE_TIME) =>
        {
            return live.samples.add_idle_period(cpus);
        }
        _ => *lock(&live.sampling) = Sampling::UnderWay,
    }
    tokio::spawn(async move {
        let asked_at = Instant::now();
        let outcome = tokio::select! {
            () = live.guest.ended() => return,
            outcome = sample(&live) => outcome,
        };
        let used = outcome.ok().and_then(|()| live.vmm_cpu_time());
        *lock(&live.sampling) =
            used.map_or(Sampling::Due, |used| Sampling::Answered(asked_at, used));
    });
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
