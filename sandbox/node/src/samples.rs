//! The last hour's readings of a guest's use of its CPUs, memory and disk.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use bellglass_audit::{Timestamp, lock};
use bellglass_protocol::Usage;
use tokio::time::Instant;

/// The time between two readings.
pub const PERIOD: Duration = Duration::from_secs(5);

/// How many samples are kept, which cover an hour.
const KEPT: usize = 720;

/// A guest counts CPU time in so many ticks a second.
const TICKS_A_SECOND: u64 = 100;

/// What a guest said of itself at one time.
pub struct UsageSample {
    /// When the reading was taken.
    pub at: Timestamp,
    /// How busy its CPUs were since the reading before, in percent.
    pub cpu_percent: f64,
    /// The reading itself.
    pub usage: Usage,
}

/// How far the periodic readings of one guest have come.
#[derive(Clone, Copy, Default)]
pub enum Sampling {
    /// The guest has only just started, and is left to its first command for one period.
    #[default]
    New,
    /// The guest is to be asked in the next period.
    Due,
    /// The guest has been asked, and has not answered.
    UnderWay,
    /// The guest has answered. This holds when it was asked, and its VMM's CPU time after the answer.
    Answered(Instant, Duration),
}

/// Readings, oldest first. Each but the first makes a sample with the one before it.
#[derive(Default)]
pub struct Samples(Mutex<VecDeque<(Timestamp, Usage)>>);

impl Samples {
    /// Adds a reading that has just been taken.
    pub fn add(&self, usage: Usage) {
        let mut readings = lock(&self.0);
        if readings.len() > KEPT {
            readings.pop_front();
        }
        readings.push_back((Timestamp::now(), usage));
    }

    /// Adds the reading of a guest that has slept since the last one.
    pub fn add_idle_period(&self, cpus: u8) {
        let Some((_, last)) = lock(&self.0).back().copied() else { return };
        let ticks = TICKS_A_SECOND * PERIOD.as_secs() * u64::from(cpus);
        self.add(Usage { idle_time: last.idle_time.saturating_add(ticks), ..last });
    }

    /// Says whether there are too few readings for a sample.
    pub fn is_empty(&self) -> bool {
        lock(&self.0).len() < 2
    }

    /// Returns the samples, oldest first.
    pub fn all(&self) -> Vec<UsageSample> {
        let readings = lock(&self.0);
        let mut samples = Vec::new();
        for ((_, before), &(at, usage)) in readings.iter().zip(readings.iter().skip(1)) {
            let busy = usage.busy_time.saturating_sub(before.busy_time) as f64;
            let idle = usage.idle_time.saturating_sub(before.idle_time) as f64;
            let cpu_percent = (10_000.0 * busy / (busy + idle).max(1.0)).round() / 100.0;
            samples.push(UsageSample { at, cpu_percent, usage });
        }
        samples
    }
}
