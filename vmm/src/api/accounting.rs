//! Records API requests in the metrics: their counts, their latencies and their use of deprecated
//! fields.

use crate::config::{MachinePatch, MmdsVersion, SnapshotType};
use crate::control::{Operation, Request, Setting};
use crate::report::{COUNTERS, Gauge};

/// Returns whether the request uses something that Firecracker has deprecated.
pub fn is_deprecated(request: &Request) -> bool {
    match request {
        Request::Configure(Setting::Vsock(vsock)) => vsock.vsock_id.is_some(),
        Request::Configure(Setting::Machine(machine)) => !machine.cpu_template.is_none(),
        Request::Configure(Setting::MachinePatch(MachinePatch { cpu_template, .. })) => {
            cpu_template.is_some()
        }
        Request::Configure(Setting::Mmds(mmds)) => mmds.version == MmdsVersion::V1,
        Request::LoadSnapshot(load) => load.mem_file_path.is_some() || load.enable_diff_snapshots,
        _ => false,
    }
}

/// Returns the gauge that records how long this kind of request takes, if there is one.
pub fn latency_gauge(request: &Request) -> Option<&'static Gauge> {
    let latencies = &COUNTERS.latencies_us;
    match request {
        Request::Operate(Operation::Pause) => Some(&latencies.pause_vm),
        Request::Operate(Operation::Resume) => Some(&latencies.resume_vm),
        Request::Operate(Operation::CreateSnapshot(create)) => Some(match create.snapshot_type {
            SnapshotType::Full => &latencies.full_create_snapshot,
            SnapshotType::Diff | SnapshotType::Layer => &latencies.diff_create_snapshot,
        }),
        Request::LoadSnapshot(_) => Some(&latencies.load_snapshot),
        _ => None,
    }
}

/// Adds one finished request to the counters of its route.
pub fn count(method: &str, path: &[&str], succeeded: bool, deprecated: bool) {
    if deprecated {
        COUNTERS.deprecated_api.deprecated_http_api_calls.increment();
    }
    let get = &COUNTERS.get_api_requests;
    let put = &COUNTERS.put_api_requests;
    let patch = &COUNTERS.patch_api_requests;
    let (requests, failures) = match (method, path.first().copied().unwrap_or_default()) {
        ("GET", "") => return get.instance_info_count.increment(),
        ("GET", "machine-config") => return get.machine_cfg_count.increment(),
        ("GET", "mmds") => return get.mmds_count.increment(),
        ("GET", "version") => return get.vmm_version_count.increment(),
        ("PUT", "actions") => (&put.actions_count, &put.actions_fails),
        ("PUT", "boot-source") => (&put.boot_source_count, &put.boot_source_fails),
        ("PUT", "cpu-config") => (&put.cpu_cfg_count, &put.cpu_cfg_fails),
        ("PUT", "drives") => (&put.drive_count, &put.drive_fails),
        ("PUT", "logger") => (&put.logger_count, &put.logger_fails),
        ("PUT", "machine-config") => (&put.machine_cfg_count, &put.machine_cfg_fails),
        ("PUT", "metrics") => (&put.metrics_count, &put.metrics_fails),
        ("PUT", "mmds") => (&put.mmds_count, &put.mmds_fails),
        ("PUT", "network-interfaces") => (&put.network_count, &put.network_fails),
        ("PUT", "serial") => (&put.serial_count, &put.serial_fails),
        ("PUT", "vsock") => (&put.vsock_count, &put.vsock_fails),
        ("PATCH", "drives") => (&patch.drive_count, &patch.drive_fails),
        ("PATCH", "machine-config") => (&patch.machine_cfg_count, &patch.machine_cfg_fails),
        ("PATCH", "mmds") => (&patch.mmds_count, &patch.mmds_fails),
        ("PATCH", "network-interfaces") => (&patch.network_count, &patch.network_fails),
        _ => return,
    };
    requests.increment();
    if !succeeded {
        failures.increment();
    }
}
