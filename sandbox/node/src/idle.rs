//! Decides when a running sandbox is idle: no client is using it, and its guest is not at work.

use std::mem;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::running::RunningSandbox;

/// The guest is examined so many times within the idle limit.
const CHECKS_IN_A_LIMIT: u32 = 4;
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);

/// A guest is at work if it has kept one CPU busy for more than this share of a period.
const BUSY_SHARE: f64 = 0.01;

/// Answering the host is no work of the guest's own. On a slow or a busy host that takes noticeable
/// CPU time, so this many times the duration of a reading is left out, up to a part of the period.
const OWN_READINGS: u32 = 4;
const LARGEST_OWN_SHARE: f64 = 0.3;

/// The guest counts CPU time in ticks of this length, and any period may catch a few by chance.
const TICK: Duration = Duration::from_millis(10);
const CHANCE_TICKS: u32 = 5;

/// A guest that takes longer to answer counts as at work.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// What the host can tell of a guest without waking it.
#[derive(Clone, Copy)]
struct Outside {
    vmm_cpu_time: Option<Duration>,
    network_bytes: u64,
}

impl Outside {
    fn of(live: &RunningSandbox) -> Self {
        let network_bytes = live.context().egress.bytes_transferred();
        Self { vmm_cpu_time: live.vmm_cpu_time(), network_bytes }
    }

    /// Says whether the VMM has used so little CPU time that its guest cannot have been at work.
    fn has_slept_since(&self, earlier: &Self, period: Duration) -> bool {
        let times = self.vmm_cpu_time.zip(earlier.vmm_cpu_time);
        times.is_some_and(|(now, then)| now.saturating_sub(then) <= period.mul_f64(BUSY_SHARE))
    }
}

#[derive(Clone, Copy)]
struct Reading {
    /// The CPU time that the guest says it has used. A lie only keeps it running until its timeout.
    busy: Duration,
    /// How long the guest took to answer.
    took: Duration,
}

impl Reading {
    fn shows_work_since(&self, earlier: &Self, period: Duration) -> bool {
        let answering = OWN_READINGS * self.took.max(earlier.took);
        let answering = answering.min(period.mul_f64(LARGEST_OWN_SHARE));
        let at_rest = period.mul_f64(BUSY_SHARE) + CHANCE_TICKS * TICK + answering;
        self.busy.saturating_sub(earlier.busy) > at_rest
    }
}

/// Returns once the sandbox has been idle for `limit`.
pub async fn wait(live: &RunningSandbox, limit: Duration) {
    let period = SHORTEST_PERIOD.max(limit / CHECKS_IN_A_LIMIT);
    let mut earlier_outside = Outside::of(live);
    let mut earlier: Option<Reading> = None;
    loop {
        sleep(period).await;
        let outside = Outside::of(live);
        // A command or a watch that only waits counts as work, since its client would notice a pause.
        let is_awaited = !live.commands.running().is_empty() || !live.watches.is_empty();
        // A frozen guest uses no CPU, but may have work that is to continue.
        let is_at_rest = if is_awaited || live.freezer.reason().is_some() {
            earlier = None;
            false
        } else if outside.has_slept_since(&earlier_outside, period) {
            true
        } else {
            let reading = read(live).await;
            let readings = mem::replace(&mut earlier, reading).zip(reading);
            readings.is_some_and(|(earlier, now)| !now.shows_work_since(&earlier, period))
        };
        if !is_at_rest || outside.network_bytes != earlier_outside.network_bytes {
            live.note_use();
        } else if live.idle_since() + limit <= Instant::now() {
            return;
        }
        earlier_outside = outside;
    }
}

async fn read(live: &RunningSandbox) -> Option<Reading> {
    let asked_at = Instant::now();
    let usage = timeout(ANSWER_LIMIT, live.guest.usage()).await.ok()?.ok()?;
    let busy = Duration::from_millis(usage.busy_time.saturating_mul(10));
    Some(Reading { busy, took: asked_at.elapsed() })
}
