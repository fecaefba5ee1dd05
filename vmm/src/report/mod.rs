//! Reports to the VMM's operator, in log lines and metrics.
//!
//! Writing either allocates nothing and never waits for a reader, so both are safe on a vCPU's
//! path and in a signal handler.

mod counters;
pub mod logger;
pub mod metrics;
mod sink;

pub use counters::{BlockCounters, COUNTERS, Counter, Gauge, NetCounters};
pub use sink::Sink;
