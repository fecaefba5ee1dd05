//! Checks what a sandbox costs its host: on disk when it is saved, in memory once it has freed some,
//! and in wake-ups while it is idle.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::client::Sandbox;
use crate::support::cli::home;
use crate::support::daemon::{Daemon, KEY, vmms};
use crate::support::wait_until;
use crate::vmm::helpers::{Thread, status_field};

tests![
    saved_sandboxes_hold_what_changed_and_share_bases_that_outlive_the_template => 300,
    freed_memory_returns_to_the_host => 300,
];
tests![long:
    an_idle_sandbox_never_wakes => 400,
    a_base_goes_with_its_last_sandbox_even_beside_a_damaged_folder_in_the_quarantine => 300,
];

fn files_in(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn mib_on_disk(folder: &Path) -> u64 {
    files_in(folder).iter().map(|file| file.metadata().unwrap().blocks()).sum::<u64>() / 2048
}

fn the_vmm() -> u32 {
    let [(_, pid)] = vmms().try_into().unwrap();
    pid.as_raw_pid().cast_unsigned()
}

fn saved_sandboxes_hold_what_changed_and_share_bases_that_outlive_the_template() {
    let daemon = Daemon::start(&[]);
    let sandboxes = ["first", "second"].map(|note| {
        let sandbox = Sandbox::create(&daemon, KEY, json!({}));
        sandbox.write(&daemon, note);
        sandbox.act(&daemon, "pause").expect(204, "");
        // The template's memory alone is more than twice this.
        assert!(mib_on_disk(&home().join("serve/paused").join(&sandbox.id)) < 8);
        (sandbox, note)
    });
    let stored =
        || [".operator", "default"].map(|it| files_in(&home().join("serve/bases").join(it)));
    let bases = stored();
    let [image, memory] = Vec::from_iter(bases.iter().flatten()).try_into().unwrap();
    assert!(image.to_str().unwrap().contains("/sha256-"), "{bases:?}");
    assert!(memory.to_str().unwrap().contains("/sparse-sha256-"), "{bases:?}");

    assert_eq!(daemon.end_with(Signal::TERM), Some(0));
    fs::remove_dir_all(home().join("snapshots")).unwrap();
    let daemon = Daemon::start(&[]);
    let aside = home().join("aside");
    fs::rename(memory, &aside).unwrap();
    let (first, _) = &sandboxes[0];
    assert!(first.act(&daemon, "connect").status >= 500);
    assert_eq!(first.state(&daemon), "paused");
    fs::rename(&aside, memory).unwrap();

    // A sandbox that has been woken is saved over the same bases again.
    for (sandbox, note) in &sandboxes {
        for _ in 0..2 {
            sandbox.act(&daemon, "connect").expect(201, "");
            sandbox.read(&daemon).expect(200, note);
            sandbox.act(&daemon, "pause").expect(204, "");
        }
    }
    assert_eq!(stored(), bases);
}

fn a_base_goes_with_its_last_sandbox_even_beside_a_damaged_folder_in_the_quarantine() {
    let daemon = Daemon::start(&[]);
    let damaged = home().join("serve/quarantine/damaged");
    fs::create_dir_all(&damaged).unwrap();
    fs::write(damaged.join("sandbox.json"), "").unwrap();
    let sandbox = Sandbox::create(&daemon, KEY, json!({}));
    sandbox.act(&daemon, "pause").expect(204, "");
    let store = home().join("serve/bases/default");
    assert_eq!(files_in(&store).len(), 1);
    sandbox.kill(&daemon);
    wait_until("the base to go", || files_in(&store).is_empty());
}

fn freed_memory_returns_to_the_host() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, KEY, json!({ "memoryMB": 128 }));
    let vmm = the_vmm();
    let own_mib =
        || status_field(vmm, "RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap() >> 10;
    sandbox.shell(&daemon, "dd if=/dev/zero of=/dev/shm/fill bs=1M count=48");
    let full = own_mib();
    sandbox.shell(&daemon, "rm /dev/shm/fill");
    wait_until("the memory to return", || own_mib() + 40 <= full);
}

fn an_idle_sandbox_never_wakes() {
    let daemon = Daemon::start(&[]);
    let sandbox = Sandbox::create(&daemon, KEY, json!({ "timeout": 3600 }));
    sandbox.shell(&daemon, "true");
    let threads = Thread::all_of(the_vmm());
    let wake_ups = || threads.iter().map(Thread::wake_ups).sum::<u64>();
    // Time is the subject here. The guest first writes back its disk, and the span is longer than
    // the daemon's time between two samples, or between two checks for idle sandboxes.
    let sleeps_through = |_| {
        let before = wake_ups();
        sleep(Duration::from_secs(35));
        wake_ups() == before
    };
    assert!((0..8).any(sleeps_through));
    assert_eq!(sandbox.shell(&daemon, "echo awake"), "awake\n");
}
