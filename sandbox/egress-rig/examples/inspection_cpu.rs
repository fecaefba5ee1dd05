//! Measures the real CPU time that a sandbox's egress worker spends on an inspected download.
//!
//! The worker is a process of the `bellglass` program that is named as the argument, and runs on this
//! machine's own CPU. The guest is simulated, so no KVM is needed.
#![allow(clippy::unwrap_used, reason = "a panic is how a measurement fails")]

use std::{env, fs};

use bellglass_egress::Launcher;
use bellglass_egress_rig::{Rig, Server, ok};

const DOWNLOAD_MIB: usize = 8;
const RUNS: usize = 21;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let program = env::args_os().nth(1).expect("name a release build of bellglass");
    let server = Server::web(Some("a.test"), |_| ok("", vec![b'x'; DOWNLOAD_MIB << 20])).await;
    let policy = format!("allow = 'a.test'\npins.'a.test' = '{}'", server.address);
    let launcher = Launcher::Program(program.into());
    let reconnect = Box::new(|| panic!("the worker has failed"));
    let rig = Rig::start(&policy, None, Vec::new(), launcher, reconnect).await;

    let mut client = rig.inspected("a.test").await;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let before = children_cpu_ms();
        assert_eq!(client.get("a.test", "/", "").await.body.len(), DOWNLOAD_MIB << 20);
        times.push(children_cpu_ms() - before);
    }
    times.sort_by(f64::total_cmp);
    println!("{:.1} ms of CPU for {DOWNLOAD_MIB} MiB, the median of {RUNS}", times[RUNS / 2]);
}

/// Returns the CPU time of all threads of this process's children, of which the worker is the only one.
fn children_cpu_ms() -> f64 {
    let of_each_thread = |pid: &str, file: &'static str| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        threads.filter_map(move |thread| fs::read_to_string(thread.ok()?.path().join(file)).ok())
    };
    let children = String::from_iter(of_each_thread("self", "children"));
    let statistics = children.split_whitespace().flat_map(|pid| of_each_thread(pid, "schedstat"));
    statistics.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>()
        / 1e6
}
