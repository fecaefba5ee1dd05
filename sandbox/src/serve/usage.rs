//! A running sandbox's use of its CPUs, memory and disk, as its guest tells it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_protocol::Usage;
use hyper::StatusCode;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::body::{Request, json_reply, query};
use super::entry::Entry;
use super::live::Live;
use super::lock;
use super::problem::{Outcome, Problem};

const PERIOD: Duration = Duration::from_secs(5);

/// An hour's.
const KEPT: usize = 720;

/// For the first sample's share of the CPUs, which takes two readings.
const MOMENT: Duration = Duration::from_millis(100);

/// Readings, oldest first. Each but the first makes a sample with the one before it.
#[derive(Default)]
pub struct Samples(Mutex<VecDeque<(Timestamp, Usage)>>);

/// Returns when the sandbox has stopped running.
pub async fn keep_sampling(live: Arc<Live>) {
    let sampling = async {
        loop {
            sleep(PERIOD).await;
            // A guest that does not answer has a gap.
            drop(sample(&live).await);
        }
    };
    tokio::select! { () = live.ended() => {}, never = sampling => never }
}

async fn sample(live: &Live) -> Result<()> {
    loop {
        let usage = live.guest.usage().await?;
        let count = {
            let mut readings = lock(&live.samples.0);
            if readings.len() > KEPT {
                readings.pop_front();
            }
            readings.push_back((Timestamp::now(), usage));
            readings.len()
        };
        if count > 1 {
            return Ok(());
        }
        sleep(MOMENT).await;
    }
}

/// A paused sandbox has none.
pub async fn answer(entry: &Entry, request: Request) -> Outcome {
    let mut query = query(&request);
    let mut bound = |name, otherwise| {
        let seconds = query.remove(name).map_or(Ok(otherwise), |text| text.parse::<u64>());
        seconds.map_err(|_| Problem::invalid(format!("{name} must be seconds since 1970")))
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
