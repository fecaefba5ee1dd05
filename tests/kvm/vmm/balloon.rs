//! Tests of the balloon device, which check how much memory the host really gets back.

use super::helpers::*;
use crate::support::{eventually, wait_until};

tests![
    inflating_frees_host_memory_and_deflating_gives_it_back,
    free_pages_are_reported_and_freed,
    a_report_leaves_programs_most_of_the_free_memory => 300,
];

/// A script that fills much of the guest's memory with a file, which [`FREE`] removes.
const FILL: &str = "dd if=/dev/zero of=/dev/shm/fill bs=1M count=48";
const FREE: &str = "rm /dev/shm/fill";

fn resident_mib(vmm: &Vmm) -> u64 {
    status_field(vmm.pid(), "RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

fn inflating_frees_host_memory_and_deflating_gives_it_back() {
    let balloon = json!({"amount_mib": 8, "deflate_on_oom": false, "stats_polling_interval_s": 1});
    let vmm = Vmm::boot(&Config::with_agent().set("balloon", balloon));
    let guest = vmm.guest();
    let mut api = vmm.api();
    let await_statistic = |name: &str, is_right: &dyn Fn(u64) -> bool| {
        let mut api = vmm.api();
        eventually(name, || api.get("/balloon/statistics")[name].as_u64().filter(|&n| is_right(n)))
    };
    await_statistic("actual_mib", &|mib| mib == 8);
    let total = || guest.number("awk '/MemTotal/ {print $2 * 1024}' /proc/meminfo");
    let total_at_first = total();

    guest.sh(&format!("{FILL}; {FREE}"));
    let full = resident_mib(&vmm);
    api.patch("/balloon", json!({"amount_mib": 72}));
    await_statistic("actual_pages", &|pages| pages == 72 * 256);
    let inflated = resident_mib(&vmm);
    println!("resident: {full} MiB, then {inflated} MiB");
    assert!(inflated + 24 <= full);
    assert_eq!(total_at_first - total(), 64 << 20);
    await_statistic("total_memory", &|bytes| bytes == total_at_first - (64 << 20));

    api.patch("/balloon", json!({"amount_mib": 0}));
    await_statistic("actual_pages", &|pages| pages == 0);
    guest.sh(FILL);
    assert!(resident_mib(&vmm) >= inflated + 24);
}

fn free_pages_are_reported_and_freed() {
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
    // Linux reports nothing unless 32 blocks are free, and by default a block is 4 MiB.
    let config = Config::with_agent().boot_args("page_reporting.page_reporting_order=5");
    let vmm = Vmm::boot(&config.set("balloon", balloon));
    let guest = vmm.guest();
    let kept = guest.sh(&format!("seq 50000 | tee /run/kept | sha256sum; {FILL}"));
    let full = resident_mib(&vmm);
    guest.sh(FREE);
    wait_until("the memory to be freed", || resident_mib(&vmm) + 32 <= full);
    assert_eq!(guest.sh("sha256sum </run/kept"), kept);
    assert_eq!(vmm.metrics()["balloon"]["free_page_report_fails"], 0);
}

fn a_report_leaves_programs_most_of_the_free_memory() {
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
    let config = Config::with_agent().machine(json!({"vcpu_count": 2, "mem_size_mib": 128}));
    let config = config.boot_args("page_reporting.page_reporting_order=5");
    let vmm = Vmm::boot(&config.set("balloon", balloon));
    // One vCPU watches `MemFree` for twice the time between two reports, which the other makes.
    let least_kib = vmm.guest().number(
        r#"dd if=/dev/zero of=/dev/null bs=90M count=1 2>/dev/null
        awk 'BEGIN {
            least = 1e9; file = "/proc/meminfo"
            for (end = systime() + 5; systime() < end; close(file)) {
                getline <file; getline <file
                if ($2 < least) least = $2
            }
            print least
        }'"#,
    );
    assert!(least_kib > 56 << 10, "{least_kib}");
}
