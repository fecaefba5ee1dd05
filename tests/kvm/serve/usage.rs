//! What `get_metrics` costs a guest.

use std::thread;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::kit::Sandbox;
use crate::support::daemon::{Daemon, KEY, vmms};

tests![long: an_idle_guest_has_samples_without_being_woken => 240];

/// Enough for one sample.
const WAIT: Duration = Duration::from_secs(6);

fn an_idle_guest_has_samples_without_being_woken() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, KEY, json!({}));
    let route = format!("GET /sandboxes/{}/metrics", sandbox.id);
    let samples = || match daemon.call(KEY, &route, Value::Null).expect(200, "") {
        Value::Array(samples) => samples,
        other => panic!("{other}"),
    };
    let (_, vmm) = vmms().remove(0);
    // A guest stirs now and then by itself, and is then asked.
    let grows_while_stopped = |_| {
        thread::sleep(WAIT);
        kill_process(vmm, Signal::STOP).unwrap();
        let before = samples().len();
        thread::sleep(WAIT);
        let after = samples();
        kill_process(vmm, Signal::CONT).unwrap();
        after.len() > before && after.last().unwrap()["cpuUsedPct"] == 0.0
    };
    assert!((0..10).any(grows_while_stopped), "{:#?}", samples());
}
