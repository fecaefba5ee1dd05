//! Warm pools, as their clients and their operator see them.

use std::collections::BTreeSet;
use std::{fs, thread};

use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::kit::{Sandbox, operate};
use crate::kit::IDENTITY;
use crate::support::cli::{Outcome, bellglass, home};
use crate::support::daemon::{Daemon, KEY, vmms};
use crate::support::images::build;
use crate::support::{eventually, installation, scratch};

tests![long:
    a_pool_follows_demand_and_gives_way_to_memory => 300,
    a_new_generation_replaces_a_pools_spares => 300,
];
tests![pools_that_cannot_be_kept_are_refused];

const HITS: &str = r#"pool_requests_total{outcome="hit"}"#;

fn await_spares(daemon: &Daemon, count: usize) {
    eventually(&format!("{count} spares"), || (daemon.metric("spare_vms") == count).then_some(()));
}

fn evictions(daemon: &Daemon, cause: &str) -> usize {
    daemon.metric(&format!("pool_evictions_total{{cause=\"{cause}\"}}"))
}

fn available_mib() -> usize {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let line = meminfo.lines().find(|line| line.starts_with("MemAvailable")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

fn a_pool_follows_demand_and_gives_way_to_memory() {
    let reserve = format!("--pool-reserve={}", available_mib() - 400);
    let daemon = Daemon::start(&["--warm=minimal:1:48", "--pool-max=3", &reserve]);
    await_spares(&daemon, 1);
    assert!(installation().home.audit_logs().unwrap().list().unwrap().is_empty());
    // One that has died is replaced, and is nobody's sandbox.
    kill_process(vmms()[0].1, Signal::KILL).unwrap();
    eventually("its burial", || (evictions(&daemon, "died") == 1).then_some(()));
    await_spares(&daemon, 1);

    let burst = || {
        let create = |()| Sandbox::create(&daemon, KEY, json!({}));
        thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(move || create(()))).map(|it| it.join().unwrap())
        })
    };
    let first = burst();
    first.iter().for_each(|sandbox| sandbox.write(&daemon, "used"));
    first.iter().for_each(|sandbox| sandbox.kill(&daemon));
    await_spares(&daemon, 3);
    let (hits, second) = (daemon.metric(HITS), burst());
    assert!(hits >= 1 && daemon.metric(HITS) >= hits + 3);

    let script = format!("test ! -e /note && {IDENTITY} && head -c 16 /dev/urandom | xxd -p");
    let lines = String::from_iter(second.iter().map(|sandbox| sandbox.shell(&daemon, &script)));
    assert_eq!(BTreeSet::from_iter(lines.lines()).len(), 12, "{lines}");
    let seconds = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    for sandbox in &second {
        let (before, now) = (seconds(), sandbox.shell(&daemon, "date +%s"));
        assert!((before - 1..=seconds()).contains(&now.trim().parse().unwrap()), "{before} {now}");
    }
    second[1..].iter().for_each(|sandbox| sandbox.kill(&daemon));

    await_spares(&daemon, 3);
    let mut ballast = Vec::new();
    while daemon.metric("spare_vms") > 0 && ballast.len() < 128 {
        if available_mib() + 50 > reserve["--pool-reserve=".len()..].parse().unwrap() {
            ballast.push(vec![1u8; 32 << 20]);
        } else {
            await_spares(&daemon, 0);
        }
    }
    assert!(evictions(&daemon, "memory pressure") >= 3);
    second[0].shell(&daemon, "true");
    drop(ballast);
    await_spares(&daemon, 3);

    second[0].kill(&daemon);
    assert_eq!(second[0].log().end(), "stopped");
    assert_eq!(daemon.end_with(Signal::TERM), Some(0));
    assert_eq!(fs::read_dir(home().join("serve/jails")).unwrap().count(), 0);
}

fn a_new_generation_replaces_a_pools_spares() {
    let folder = scratch();
    let build = |word: &str| {
        fs::write(folder.join("Dockerfile"), format!("FROM minimal\nRUN echo {word} >/note"))
            .unwrap();
        Outcome::of(build("app", &["--memory=48", "-f", "Dockerfile"]).current_dir(&folder))
            .success();
    };
    let daemon = Daemon::start(&["--pool-max=1"]);
    let create = || Sandbox::create(&daemon, KEY, json!({ "templateID": "app" }));
    build("first");
    create().read(&daemon).expect(200, "first");
    await_spares(&daemon, 1);

    build("second");
    eventually("the eviction", || (evictions(&daemon, "new generation") == 1).then_some(()));
    await_spares(&daemon, 1);
    create().read(&daemon).expect(200, "second");
    assert_eq!(daemon.metric(HITS), 1);

    await_spares(&daemon, 1);
    operate("template rm app");
    eventually("the eviction", || (evictions(&daemon, "template removed") == 1).then_some(()));
}

fn pools_that_cannot_be_kept_are_refused() {
    for (options, cause) in [
        ("--warm=missing", "no template named missing"),
        ("--warm=minimal:1", "base:2:1024"),
        ("--warm=minimal:0:48", "give CPUs"),
        ("--warm=minimal --pool-max=0", "above 0"),
        ("--pool-min=3 --pool-max=2", "must not be above"),
    ] {
        let mut serve = bellglass(&["serve", "--listen=127.0.0.1:0"]);
        Outcome::of(serve.args(options.split(' '))).failure(125, &[cause]);
    }
}
