//! Defines the VMM's metrics, under the names that Firecracker's clients parse. `metrics` writes
//! them out.
//!
//! Strict parsers want every name, so those that count something with no counterpart here are
//! present and stay zero.

use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The metrics of the whole process. Each drive and each NIC also has counters of its own.
pub static COUNTERS: Counters = Counters::new();

/// A value, or a group of values, in a line of metrics.
pub trait Metric {
    /// Appends the value as JSON, adds it to `total`, and starts a new period.
    fn drain(&self, json: &mut String, total: Option<&Self>);
}

/// A count of the events since the last line of metrics.
pub struct Counter(AtomicU64);

impl Counter {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Counts one event.
    pub fn increment(&self) {
        self.add(1);
    }

    /// Counts several events, or bytes.
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    /// Returns the count without resetting it.
    #[cfg(test)]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Metric for Counter {
    fn drain(&self, json: &mut String, total: Option<&Self>) {
        let count = self.0.swap(0, Relaxed);
        if let Some(total) = total {
            total.0.fetch_add(count, Relaxed);
        }
        let _ = write!(json, "{count}");
    }
}

/// A metric that reports the last value that was set.
pub struct Gauge(AtomicU64);

impl Gauge {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Sets the value.
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Sets the value to a duration in microseconds.
    pub fn set_micros(&self, duration: Duration) {
        self.set(micros(duration));
    }
}

impl Metric for Gauge {
    fn drain(&self, json: &mut String, _: Option<&Self>) {
        let _ = write!(json, "{}", self.0.load(Relaxed));
    }
}

/// The shortest, the longest and the sum of the durations since the last line of metrics.
pub struct Timing {
    /// The minimum is stored inverted, so that zero means "none yet" and the counters need no
    /// initial data.
    shortest: AtomicU64,
    longest: AtomicU64,
    sum: AtomicU64,
}

impl Timing {
    const fn new() -> Self {
        Self { shortest: AtomicU64::new(0), longest: AtomicU64::new(0), sum: AtomicU64::new(0) }
    }

    /// Runs `work`, and records how long it took.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        let elapsed = micros(start.elapsed());
        self.merge(!elapsed, elapsed, elapsed);
        result
    }

    fn merge(&self, inverted_shortest: u64, longest: u64, sum: u64) {
        self.shortest.fetch_max(inverted_shortest, Relaxed);
        self.longest.fetch_max(longest, Relaxed);
        self.sum.fetch_add(sum, Relaxed);
    }
}

impl Metric for Timing {
    fn drain(&self, json: &mut String, total: Option<&Self>) {
        let [inverted, max, sum] =
            [&self.shortest, &self.longest, &self.sum].map(|value| value.swap(0, Relaxed));
        if let Some(total) = total {
            total.merge(inverted, max, sum);
        }
        let min = (!inverted).min(max);
        let _ = write!(json, "{{\"min_us\":{min},\"max_us\":{max},\"sum_us\":{sum}}}");
    }
}

fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}

/// Appends one `"name":value,` member. Inlined for each of the members, this would be the largest
/// function in the program.
#[inline(never)]
fn drain_member<M: Metric>(json: &mut String, name: &str, member: &M, total: Option<&M>) {
    let _ = write!(json, "\"{name}\":");
    member.drain(json, total);
    json.push(',');
}

/// Declares JSON objects. A member without a type is a [`Counter`].
macro_rules! groups {
    (@type) => { Counter };
    (@type $type:ty) => { $type };
    ($($group:ident { $($member:ident $(: $type:ty)?),+ $(,)? })+) => {$(
        /// A group of metrics, which is written as one JSON object.
        pub struct $group {
            $(pub $member: groups!(@type $($type)?)),+
        }

        impl $group {
            /// Creates the group with every metric at zero.
            pub const fn new() -> Self {
                Self { $($member: <groups!(@type $($type)?)>::new()),+ }
            }

            /// Appends the members as JSON, without the braces around them.
            pub(super) fn drain_members(&self, json: &mut String, total: Option<&Self>) {
                $(
                    let member_total = total.map(|total| &total.$member);
                    drain_member(json, stringify!($member), &self.$member, member_total);
                )+
                json.pop();
            }
        }

        impl Metric for $group {
            fn drain(&self, json: &mut String, total: Option<&Self>) {
                json.push('{');
                self.drain_members(json, total);
                json.push('}');
            }
        }
    )+};
}

groups! {
    Counters {
        api_server: ApiServer, balloon: Balloon, block: BlockCounters,
        deprecated_api: DeprecatedApi, get_api_requests: GetRequests, i8042: I8042,
        latencies_us: Latencies, logger: Logger, mmds: Mmds, net: NetCounters,
        patch_api_requests: PatchRequests, put_api_requests: PutRequests, seccomp: Seccomp,
        vcpu: Vcpu, vmm: Vmm, uart: Uart, signals: Signals, vsock: Vsock, entropy: Entropy,
        interrupts: Interrupts, pmem: Pmem, memory_hotplug: MemoryHotplug,
    }
    ApiServer { process_startup_time_us: Gauge, process_startup_time_cpu_us: Gauge }
    Balloon {
        activate_fails, inflate_count, stats_updates_count, stats_update_fails, deflate_count,
        event_fails, free_page_report_count, free_page_report_freed, free_page_report_fails,
    }
    BlockCounters {
        activate_fails, cfg_fails, no_avail_buffer, event_fails, execute_fails, invalid_reqs_count,
        flush_count, queue_event_count, rate_limiter_event_count, update_count, update_fails,
        read_bytes, write_bytes, read_count, write_count, read_agg: Timing, write_agg: Timing,
        rate_limiter_throttled_events, io_engine_throttled_events, remaining_reqs_count,
    }
    DeprecatedApi { deprecated_http_api_calls }
    GetRequests { instance_info_count, machine_cfg_count, mmds_count, vmm_version_count }
    PatchRequests {
        drive_count, drive_fails, network_count, network_fails, machine_cfg_count,
        machine_cfg_fails, mmds_count, mmds_fails,
    }
    PutRequests {
        actions_count, actions_fails, boot_source_count, boot_source_fails, drive_count,
        drive_fails, logger_count, logger_fails, machine_cfg_count, machine_cfg_fails,
        cpu_cfg_count, cpu_cfg_fails, metrics_count, metrics_fails, network_count, network_fails,
        mmds_count, mmds_fails, vsock_count, vsock_fails, serial_count, serial_fails,
    }
    I8042 { error_count, missed_read_count, missed_write_count, read_count, write_count, reset_count }
    Uart {
        error_count, flush_count, missed_read_count, missed_write_count, read_count, write_count,
        rate_limiter_dropped_bytes,
    }
    Latencies {
        full_create_snapshot: Gauge, diff_create_snapshot: Gauge, load_snapshot: Gauge,
        pause_vm: Gauge, resume_vm: Gauge, vmm_full_create_snapshot: Gauge,
        vmm_diff_create_snapshot: Gauge, vmm_load_snapshot: Gauge, vmm_pause_vm: Gauge,
        vmm_resume_vm: Gauge,
    }
    Logger { missed_metrics_count, metrics_fails, missed_log_count, rate_limited_log_count }
    Mmds {
        rx_accepted, rx_accepted_err, rx_accepted_unusual, rx_bad_eth, rx_invalid_token,
        rx_no_token, rx_count, tx_bytes, tx_count, tx_errors, tx_frames, connections_created,
        connections_destroyed,
    }
    NetCounters {
        activate_fails, cfg_fails, mac_address_updates, no_rx_avail_buffer, no_tx_avail_buffer,
        event_fails, rx_queue_event_count, rx_event_rate_limiter_count, rx_rate_limiter_throttled,
        rx_tap_event_count, rx_bytes_count, rx_packets_count, rx_fails, rx_count, tap_read_fails,
        tap_write_fails, tap_write_agg: Timing, tx_bytes_count, tx_malformed_frames, tx_fails,
        tx_count, tx_packets_count, tx_queue_event_count, tx_rate_limiter_event_count,
        tx_rate_limiter_throttled, tx_spoofed_mac_count, tx_remaining_reqs_count,
    }
    Interrupts { triggers, config_updates }
    Pmem {
        activate_fails, cfg_fails, event_fails, queue_event_count, rate_limiter_throttled_events,
        rate_limiter_event_count,
    }
    MemoryHotplug {
        activate_fails, queue_event_fails, queue_event_count, plug_agg: Timing, plug_count,
        plug_bytes, plug_fails, unplug_agg: Timing, unplug_count, unplug_bytes, unplug_fails,
        unplug_discard_fails, unplug_all_agg: Timing, unplug_all_count, unplug_all_fails,
        state_agg: Timing, state_count, state_fails,
    }
    Seccomp { num_faults: Gauge }
    Vcpu {
        exit_io_in, exit_io_out, exit_mmio_read, exit_mmio_write, failures,
        exit_io_in_agg: Timing, exit_io_out_agg: Timing, exit_mmio_read_agg: Timing,
        exit_mmio_write_agg: Timing,
    }
    Vmm { panic_count: Gauge }
    Signals {
        sigbus: Gauge, sigsegv: Gauge, sigxfsz: Gauge, sigxcpu: Gauge, sigpipe, sighup: Gauge,
        sigill: Gauge,
    }
    Vsock {
        activate_fails, cfg_fails, rx_queue_event_fails, tx_queue_event_fails,
        ev_queue_event_fails, muxer_event_fails, conn_event_fails, rx_queue_event_count,
        tx_queue_event_count, rx_bytes_count, tx_bytes_count, rx_packets_count, tx_packets_count,
        conns_added, conns_killed, conns_removed, killq_resync, tx_flush_fails, tx_write_fails,
        rx_read_fails,
    }
    Entropy {
        activate_fails, entropy_event_fails, entropy_event_count, entropy_bytes, host_rng_fails,
        entropy_rate_limiter_throttled, rate_limiter_event_count,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn drained(counters: &BlockCounters, total: Option<&BlockCounters>) -> Value {
        let mut json = String::new();
        counters.drain(&mut json, total);
        serde_json::from_str(&json).unwrap()
    }

    #[test]
    fn lines_hold_changes_and_totals_hold_sums() {
        let [first, second, total] = [const { BlockCounters::new() }; 3];
        first.read_bytes.add(512);
        first.read_agg.merge(!7, 7, 7);
        second.read_bytes.add(1024);
        second.read_agg.merge(!3, 5, 8);
        assert_eq!(drained(&first, Some(&total))["read_bytes"], 512);
        assert_eq!(drained(&second, Some(&total))["read_bytes"], 1024);

        let sum = drained(&total, None);
        assert_eq!(sum["read_bytes"], 1536);
        assert_eq!(sum["read_agg"], serde_json::json!({"min_us": 3, "max_us": 7, "sum_us": 15}));
        let next = drained(&first, None);
        assert_eq!((&next["read_bytes"], &next["read_agg"]["min_us"]), (&0.into(), &0.into()));
    }
}
