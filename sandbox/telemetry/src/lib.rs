//! What the daemon tells its operator's systems: [`metrics`] for Prometheus, and every audit log
//! for an OTLP collector. Its own log of events is written through `tracing`, by `bellglass-core`.

pub mod metrics;
mod otlp;

pub use self::otlp::Otlp;
