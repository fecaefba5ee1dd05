//! The part of a sandbox's stored record that decides what happens to it as time passes.

use std::time::Duration;

use bellglass_audit::Timestamp;
use serde::{Deserialize, Serialize};

/// What is stored about a sandbox. The lifecycle reads and changes only its [`Schedule`].
pub trait Record: Clone + Send + Sync + 'static {
    /// Returns the record's schedule.
    fn schedule(&self) -> &Schedule;

    /// Returns the record's schedule, for a change.
    fn schedule_mut(&mut self) -> &mut Schedule;
}

/// A sandbox's deadlines, and how a daemon is to treat it when it finds it saved.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Schedule {
    /// Whether its timeout pauses the sandbox. Otherwise the timeout kills it.
    pub pauses_at_deadline: bool,
    /// When its timeout falls due.
    pub ends_at: Timestamp,
    /// How long it ran from a client's last create or resume until it was last suspended.
    pub has_run_for: Duration,
    /// When it was started or last resumed, which may have been under an earlier daemon.
    pub running_since: Timestamp,
    /// Whether a daemon that finds its paused folder is to resume it unasked.
    pub was_drained: bool,
    /// Whether the next request is to resume it, if it has a paused folder.
    #[serde(default)]
    pub was_idle: bool,
}

impl Schedule {
    /// Returns how long a running sandbox has run since a client created or resumed it.
    pub fn lifetime(&self, now: Timestamp) -> Duration {
        self.has_run_for + Duration::from_nanos(now.0.saturating_sub(self.running_since.0))
    }

    /// Returns the time until the timeout, which is zero once that has passed.
    pub fn time_left(&self, now: Timestamp) -> Duration {
        Duration::from_nanos(self.ends_at.0.saturating_sub(now.0))
    }

    /// Starts the count of the sandbox's lifetime anew, and has it run for `timeout`.
    pub fn begin_run(&mut self, now: Timestamp, timeout: Duration) {
        self.ends_at = later_by(now, timeout);
        self.running_since = now;
        self.has_run_for = Duration::ZERO;
    }
}

/// Adds a duration to a time, and stops at the latest time that can be stored.
pub fn later_by(time: Timestamp, duration: Duration) -> Timestamp {
    let nanoseconds = u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
    Timestamp(time.0.saturating_add(nanoseconds))
}
