//! Writes the counters to the metrics file as lines of JSON: periodically, on request and at exit.

use std::fmt::Write;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use super::counters::Metric;
use super::{BlockCounters, COUNTERS, NetCounters, Sink};
use crate::bus::lock;
use crate::config;

/// The time between periodic lines of metrics.
pub const PERIOD: Duration = Duration::from_secs(60);

/// The size of the line's buffer, which holds the line of a VM with every device slot in use.
const LINE_CAPACITY: usize = 64 << 10;

static WRITER: Mutex<Writer> = Mutex::new(Writer::new());

struct Writer {
    sink: Option<Sink>,
    /// The JSON members that are the same on every line.
    labels: String,
    /// Each device's counters, under their JSON key.
    drives: Vec<(String, Arc<BlockCounters>)>,
    nics: Vec<(String, Arc<NetCounters>)>,
    line: String,
}

/// Returns whether a metrics file has been opened.
pub fn is_configured() -> bool {
    lock(&WRITER).sink.is_some()
}

/// Opens the metrics file, and reserves the buffer so that a flush never allocates.
pub fn configure(config: &config::Metrics, id: &str) -> io::Result<()> {
    let sink = Sink::open(&config.metrics_path)?;
    let mut writer = lock(&WRITER);
    writer.sink = Some(sink);
    writer.line.reserve(LINE_CAPACITY);
    if config.emit_id {
        writer.labels += &format!("\"id\":{},", serde_json::json!(id));
    }
    if let Some(properties) = &config.properties {
        writer.labels += &format!("\"properties\":{},", serde_json::json!(properties));
    }
    Ok(())
}

/// Names the devices that have counters of their own.
pub fn set_devices<'a>(
    drives: impl Iterator<Item = (&'a str, Arc<BlockCounters>)>,
    nics: impl Iterator<Item = (&'a str, Arc<NetCounters>)>,
) {
    let key = |kind: &str, id: &str| serde_json::json!(format!("{kind}_{id}")).to_string();
    let mut writer = lock(&WRITER);
    writer.drives = drives.map(|(id, counters)| (key("block", id), counters)).collect();
    writer.nics = nics.map(|(id, counters)| (key("net", id), counters)).collect();
}

/// Writes one line, if metrics are configured. Returns false if it was lost.
pub fn flush() -> bool {
    // The lock is never waited for, because its holder may be the very thread that a signal
    // interrupted.
    let written = WRITER.try_lock().is_ok_and(|mut writer| writer.flush());
    if !written {
        COUNTERS.logger.missed_metrics_count.increment();
    }
    written
}

impl Writer {
    const fn new() -> Self {
        Self {
            sink: None,
            labels: String::new(),
            drives: Vec::new(),
            nics: Vec::new(),
            line: String::new(),
        }
    }

    fn flush(&mut self) -> bool {
        let Self { sink: Some(sink), labels, drives, nics, line } = self else { return true };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        line.clear();
        let _ = write!(line, "{{\"utc_timestamp_ms\":{now},{labels}");
        drain_devices(line, drives, &COUNTERS.block);
        drain_devices(line, nics, &COUNTERS.net);
        COUNTERS.drain_members(line, None);
        line.push_str("}\n");
        sink.write_line(line.as_bytes())
    }
}

fn drain_devices<M: Metric>(line: &mut String, devices: &[(String, Arc<M>)], total: &M) {
    for (key, counters) in devices {
        let _ = write!(line, "{key}:");
        counters.drain(line, Some(total));
        line.push(',');
    }
}
