//! Clock readings for the start-up metrics and the boot timer. They can be compared with the
//! jailer's.

use rustix::time::{ClockId, clock_gettime};

/// A moment on the monotonic clock and on the process's CPU clock, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct StartTime {
    pub wall: u64,
    pub cpu: u64,
}

impl StartTime {
    /// Reads both clocks.
    pub fn now() -> Self {
        Self { wall: micros(ClockId::Monotonic), cpu: micros(ClockId::ProcessCPUTime) }
    }

    /// Returns the wall time and the CPU time since this moment, in microseconds.
    pub fn elapsed_micros(self) -> (u64, u64) {
        let now = Self::now();
        (now.wall.saturating_sub(self.wall), now.cpu.saturating_sub(self.cpu))
    }
}

fn micros(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    (time.tv_sec * 1_000_000 + time.tv_nsec / 1000).cast_unsigned()
}
