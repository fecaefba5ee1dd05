//! A running sandbox's use of its CPUs, memory and disk, as its guest tells it.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_machine::cpu_limit::cpu_seconds;
use bellglass_protocol::Usage;
use hyper::StatusCode;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use super::body::{Request, json_reply, query};
use super::error::{ApiError, ApiResult};
use super::handle::SandboxHandle;
use super::lock;
use super::running::RunningSandbox;

const PERIOD: Duration = Duration::from_secs(5);

/// An hour's.
const KEPT: usize = 720;

/// For the first sample's share of the CPUs, which takes two readings.
const MOMENT: Duration = Duration::from_millis(100);

/// A guest that has had no request is not woken for a reading until its VMM has used this much.
const STIRRING_SECONDS: f64 = 0.05;

/// Readings, oldest first. Each but the first makes a sample with the one before it.
#[derive(Default)]
pub struct Samples(Mutex<VecDeque<(Timestamp, Usage)>>);

impl Samples {
    /// Says how many there are.
    fn add(&self, usage: Usage) -> usize {
        let mut readings = lock(&self.0);
        if readings.len() > KEPT {
            readings.pop_front();
        }
        readings.push_back((Timestamp::now(), usage));
        readings.len()
    }

    fn add_idle_period(&self, cpus: u8) {
        let Some((_, last)) = lock(&self.0).back().copied() else { return };
        let idle_time = last.idle_time.saturating_add(100 * PERIOD.as_secs() * u64::from(cpus));
        self.add(Usage { idle_time, ..last });
    }
}

/// Returns when the sandbox has stopped running.
pub async fn keep_sampling(live: Arc<RunningSandbox>, vmm: Option<u32>, cpus: u8) {
    let used = || cpu_seconds(&File::open(format!("/proc/{}/stat", vmm?)).ok()?).ok();
    let has_slept = |(asked_at, then): (Instant, f64)| {
        live.last_request_inside() < asked_at
            && used().is_some_and(|now| now - then < STIRRING_SECONDS)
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
    tokio::select! { () = live.ended() => {}, never = sampling => never }
}

async fn sample(live: &RunningSandbox) -> Result<()> {
    while live.samples.add(live.guest.usage().await?) < 2 {
        sleep(MOMENT).await;
    }
    Ok(())
}

/// A paused sandbox has none.
pub async fn answer(entry: &SandboxHandle, request: Request) -> ApiResult {
    let mut query = query(&request);
    let mut bound = |name, otherwise| {
        let seconds = query.remove(name).map_or(Ok(otherwise), |text| text.parse::<u64>());
        seconds.map_err(|_| ApiError::invalid(format!("{name} must be seconds since 1970")))
    };
    let span = bound("start", 0)?..=bound("end", u64::MAX)?;
    let Some(live) = entry.live() else { return Ok(json_reply(StatusCode::OK, &json!([]))) };
    if lock(&live.samples.0).len() < 2 {
        drop(timeout(PERIOD, sample(&live)).await);
    }
    let (readings, cpus) = (lock(&live.samples.0), lock(&entry.facts).cpus);
    let samples =
        readings.iter().zip(readings.iter().skip(1)).filter_map(|((_, before), (at, now))| {
            let busy = now.busy_time.saturating_sub(before.busy_time) as f64;
            let idle = now.idle_time.saturating_sub(before.idle_time) as f64;
            let seconds = at.0 / 1_000_000_000;
            span.contains(&seconds).then(|| {
                json!({
                    "timestamp": at,
                    "timestampUnix": seconds,
                    "cpuCount": cpus,
                    "cpuUsedPct": (10_000.0 * busy / (busy + idle).max(1.0)).round() / 100.0,
                    "memTotal": now.memory,
                    "memUsed": now.memory_used,
                    "memCache": now.memory_cached,
                    "diskTotal": now.disk,
                    "diskUsed": now.disk_used,
                })
            })
        });
    Ok(json_reply(StatusCode::OK, &samples.collect()))
}
