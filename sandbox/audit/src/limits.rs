//! Defines the limits of one log, which the `[audit]` table of a policy sets.

/// The size, rate, retention and durability that the operator has set for one log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogLimits {
    /// The size at which a segment is closed, and the log rolls on to the next.
    pub max_bytes: u64,
    /// The rate to which a guest is held, once its burst is used up.
    pub bytes_per_second: u64,
    /// How many days the log is kept after its end. `None` keeps it for ever.
    pub keep_days: Option<u32>,
    /// Whether each write is synced, and [`Log::wait_for_disk`](crate::Log::wait_for_disk) waits
    /// for that.
    pub sync: bool,
}

impl Default for LogLimits {
    fn default() -> Self {
        Self { max_bytes: 256 << 20, bytes_per_second: 4 << 20, keep_days: Some(90), sync: false }
    }
}

impl LogLimits {
    /// Returns the limits for closing a log whose policy is unknown. They never begin a new
    /// segment.
    pub fn unbounded() -> Self {
        Self { max_bytes: u64::MAX, ..Self::default() }
    }
}
