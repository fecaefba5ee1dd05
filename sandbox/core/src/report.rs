//! What the operator sees: a JSON line for each event, and metrics for Prometheus.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use bellglass_audit::{Timestamp, inert_json};
use serde_json::{Value, json};

/// Past this many, lines are dropped. A stuck reader of the log must not stop the daemon.
const WAITING_LINES: usize = 4096;

enum Entry {
    Line(Vec<u8>),
    Flushed(SyncSender<()>),
}

static LINES: LazyLock<SyncSender<Entry>> = LazyLock::new(|| {
    let (sender, entries) = sync_channel(WAITING_LINES);
    thread::spawn(|| {
        entries.into_iter().for_each(|entry| match entry {
            Entry::Line(line) => drop(io::stderr().write_all(&line)),
            Entry::Flushed(waiter) => drop(waiter.send(())),
        });
    });
    sender
});

/// Each counter by its name, and then by its labels.
static COUNTERS: Mutex<BTreeMap<&str, BTreeMap<String, f64>>> = Mutex::new(BTreeMap::new());

pub fn event(name: &str, mut fields: Value) {
    (fields["time"], fields["event"]) = (json!(Timestamp::now()), json!(name));
    let mut line = Vec::new();
    inert_json(&mut line, &fields).expect("a vector takes any write");
    line.push(b'\n');
    if LINES.try_send(Entry::Line(line)).is_err() {
        count("dropped_log_lines_total", "", 1.0);
    }
}

/// For a failure that no client hears of.
pub fn error(error: &anyhow::Error) {
    event("error", json!({ "error": format!("{error:#}") }));
}

/// Gives the lines so far a moment to be written.
pub fn flush() {
    let (waiter, flushed) = sync_channel(1);
    if LINES.try_send(Entry::Flushed(waiter)).is_ok() {
        let _ = flushed.recv_timeout(Duration::from_secs(2));
    }
}

/// `labels` are ours, and never a client's.
pub fn count(name: &'static str, labels: &str, amount: f64) {
    *counters().entry(name).or_default().entry(labels.to_owned()).or_default() += amount;
}

/// In Prometheus's text format. Nothing in it tells one project from another.
pub fn metrics(running: usize, paused: usize, spares: usize) -> String {
    let mut text = format!(
        "# TYPE bellglass_sandboxes gauge\n\
         bellglass_sandboxes{{state=\"running\"}} {running}\n\
         bellglass_sandboxes{{state=\"paused\"}} {paused}\n\
         # TYPE bellglass_spare_vms gauge\n\
         bellglass_spare_vms {spares}\n"
    );
    for (name, series) in &*counters() {
        let _ = writeln!(text, "# TYPE bellglass_{name} counter");
        for (labels, value) in series {
            let _ = writeln!(text, "bellglass_{name}{{{labels}}} {value}");
        }
    }
    text
}

fn counters() -> MutexGuard<'static, BTreeMap<&'static str, BTreeMap<String, f64>>> {
    COUNTERS.lock().unwrap_or_else(PoisonError::into_inner)
}
