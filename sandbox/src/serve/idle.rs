//! Decides when a running sandbox is idle: no client is using it, and its guest is not at work.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::live::Live;

/// The guest is examined so many times within the idle limit.
const CHECKS_IN_A_LIMIT: u32 = 4;
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// A guest is at work if it has kept one CPU busy for more than this share of a period.
const BUSY_SHARE: f64 = 0.01;

/// Answering our own questions can take a slow host this much CPU time, beside that share.
const OUR_OWN_SECONDS: f64 = 0.05;

/// A guest that takes longer to answer counts as at work.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
struct Reading {
    /// The CPU time that the guest says it has used. A lie only keeps it running until its timeout.
    busy_seconds: f64,
    network_bytes: u64,
}

/// Returns once the sandbox has been idle for `limit`.
pub async fn wait(live: &Live, limit: Duration) {
    let period = SHORTEST_PERIOD.max(limit / CHECKS_IN_A_LIMIT);
    let mut earlier: Option<Reading> = None;
    loop {
        sleep(period).await;
        let reading = read(live).await;
        let is_at_rest = earlier.zip(reading).is_some_and(|(earlier, now)| {
            now.network_bytes == earlier.network_bytes
                && now.busy_seconds - earlier.busy_seconds
                    <= BUSY_SHARE * period.as_secs_f64() + OUR_OWN_SECONDS
        });
        if !is_at_rest {
            live.note_use();
        } else if live.idle_since() + limit <= Instant::now() {
            return;
        }
        earlier = reading;
    }
}

/// There is no reading of a sandbox that is plainly at work. A command or a watch that only waits
/// counts as work too, since its client would notice a pause.
async fn read(live: &Live) -> Option<Reading> {
    if !live.processes.running().is_empty() || !live.watchers.is_empty() {
        return None;
    }
    let usage = timeout(ANSWER_LIMIT, live.guest.usage()).await.ok()?.ok()?;
    Some(Reading {
        busy_seconds: usage.busy_time as f64 / 100.0,
        network_bytes: live.oversight().egress.bytes_transferred(),
    })
}
