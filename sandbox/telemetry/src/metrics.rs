//! The daemon's metrics, for Prometheus. Nothing in them tells one project from another.
//!
//! Every label is a word of ours, and never a client's. `docs/operations/monitoring.md` lists them.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bellglass_core::report;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

/// The media type of the text that has the metrics.
pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels<const N: usize> = [(&'static str, &'static str); N];

/// The metrics of this process.
pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// Every series that the daemon has.
pub struct Metrics {
    registry: Registry,
    sandboxes: Family<Labels<1>, Gauge>,
    spare_vms: Gauge,
    /// Counts the changes of sandboxes' states, by event and cause.
    pub changes: Family<Labels<2>, Counter>,
    starts: Counter,
    start_seconds: Counter<f64, AtomicU64>,
    start_duration: Histogram,
    /// Records how long it takes to save a guest.
    pub pause_duration: Histogram,
    /// Records how long it takes to restore one.
    pub resume_duration: Histogram,
    /// Counts the creates from a template, by whether a pool had a spare.
    pub pool_requests: Family<Labels<1>, Counter>,
    /// Counts the VMs that left a pool unused, by cause.
    pub pool_evictions: Family<Labels<1>, Counter>,
    requests: Family<[(&'static str, u16); 1], Counter>,
    request_duration: Histogram,
    evicted_connections: Counter,
    pub(crate) otlp_records: Family<Labels<1>, Counter>,
    pub(crate) otlp_failures: Counter,
    /// Counts what could not be recovered.
    pub set_aside: Counter,
    dropped_log_lines: Counter,
}

impl Metrics {
    fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        /// The buckets double from a quarter of a millisecond to about a minute.
        fn add_timer(registry: &mut Registry, name: &str, help: &str) -> Histogram {
            let histogram = Histogram::new(exponential_buckets(0.000_25, 2.0, 19));
            registry.register(name, help, histogram.clone());
            histogram
        }
        let mut registry = Registry::with_prefix("bellglass");
        let all = &mut registry;
        Self {
            sandboxes: add(all, "sandboxes", "Sandboxes that exist"),
            spare_vms: add(all, "spare_vms", "VMs in all pools"),
            changes: add(all, "changes", "Changes of sandboxes' states"),
            starts: add(all, "starts", "Sandboxes that were created"),
            start_seconds: add(all, "start_seconds", "The time of all creates"),
            start_duration: add_timer(all, "start_duration_seconds", "The time of a create"),
            pause_duration: add_timer(all, "pause_duration_seconds", "The time to save a guest"),
            resume_duration: add_timer(all, "resume_duration_seconds", "The time of a restore"),
            pool_requests: add(all, "pool_requests", "Creates from a template"),
            pool_evictions: add(all, "pool_evictions", "VMs that left a pool unused"),
            requests: add(all, "requests", "Requests that were answered"),
            request_duration: add_timer(all, "request_duration_seconds", "The time to an answer"),
            evicted_connections: add(all, "evicted_connections", "Connections closed to make room"),
            otlp_records: add(all, "otlp_records", "Records that the collector answered for"),
            otlp_failures: add(all, "otlp_failures", "Failures to send to the collector"),
            set_aside: add(all, "set_aside", "Items that could not be recovered"),
            dropped_log_lines: add(all, "dropped_log_lines", "Log lines that were dropped"),
            registry,
        }
    }

    /// Counts a create that has taken `duration`, including its wait in the queue.
    pub fn count_start(&self, duration: Duration) {
        self.starts.inc();
        self.start_seconds.inc_by(duration.as_secs_f64());
        self.start_duration.observe(duration.as_secs_f64());
    }

    /// Returns all metrics as text, with the present values of the gauges.
    pub fn render(&self, running: usize, paused: usize, spare_vms: usize) -> String {
        let gauge = |count: usize| i64::try_from(count).unwrap_or(i64::MAX);
        self.sandboxes.get_or_create(&[("state", "running")]).set(gauge(running));
        self.sandboxes.get_or_create(&[("state", "paused")]).set(gauge(paused));
        self.spare_vms.set(gauge(spare_vms));
        self.dropped_log_lines.inner().store(report::dropped_lines(), Ordering::Relaxed);

        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any write");
        // Every counter has braces, even if they are empty, so that scripts can match all alike.
        let with_braces = |line: &str| match line.starts_with('#') {
            true => format!("{line}\n"),
            false => format!("{}\n", line.replacen("_total ", "_total{} ", 1)),
        };
        text.lines().map(with_braces).collect()
    }
}

/// Counts a request that a front has answered with `status`, and the time until its answer began.
pub fn count_request(status: u16, duration: Duration) {
    METRICS.requests.get_or_create(&[("status", status)]).inc();
    METRICS.request_duration.observe(duration.as_secs_f64());
}

/// Counts a waiting connection that was closed to make room.
pub fn count_evicted_connection() {
    METRICS.evicted_connections.inc();
}
