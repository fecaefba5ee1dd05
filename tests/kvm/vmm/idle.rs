//! A VM with nothing to do costs nothing.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::kit::network::{GUEST, GUEST_MAC, HOST};
use super::kit::*;

tests![an_idle_vm_sleeps_even_while_frames_arrive_at_a_nic_that_is_down];

/// More than the guest's queue and the TAP device's hold together.
const FLOOD: usize = 2500;

fn an_idle_vm_sleeps_even_while_frames_arrive_at_a_nic_that_is_down() {
    network::set_up();
    let config = network::config(json!({}))
        .set("entropy", json!({}))
        .set("balloon", json!({"amount_mib": 0, "deflate_on_oom": false}));
    let vmm = Vmm::boot(&config);
    let guest = vmm.guest();
    host_sh(&format!("arp -s {GUEST} {GUEST_MAC}"));
    let socket = UdpSocket::bind((HOST, 0)).unwrap();
    let send = || _ = socket.send_to(&[0; 1400], (GUEST, 9)).unwrap();

    network::join(&guest);
    // Open connections are no reason to wake either.
    let (_api, _job) = (vmm.api(), guest.start("cat"));
    guest.sh("sync");
    assert_sleeps(&vmm, || {});

    guest.sh("ip link set eth0 down");
    (0..FLOOD).for_each(|_| send());
    assert_sleeps(&vmm, send);

    guest.sh("ip link set eth0 up");
    network::exchange(&guest, 100_000);
}

/// Watches the VMM while `meanwhile` happens 200 times.
#[track_caller]
fn assert_sleeps(vmm: &Vmm, meanwhile: impl Fn()) {
    sleep(Duration::from_secs(1));
    let threads = vmm.threads();
    let before = Vec::from_iter(threads.iter().map(|thread| (thread.wake_ups(), thread.ticks())));
    let start = Instant::now();
    for _ in 0..200 {
        meanwhile();
        sleep(Duration::from_millis(10));
    }
    let window = u64::try_from(start.elapsed().as_millis() / 10).unwrap();
    for (thread, before) in threads.iter().zip(before) {
        let used = (thread.wake_ups() - before.0, thread.ticks() - before.1);
        println!("{}: {used:?} in {window} ticks", thread.name);
        // A guest has timers of its own. One that kept ticking would wake ten times a tick.
        let allowed = if thread.is_vcpu() { (window / 2, window / 2) } else { (10, 5) };
        assert!(used.0 <= allowed.0 && used.1 <= allowed.1, "{} is not idle", thread.name);
    }
}
