//! The ways in which a guest ends the process.

use super::kit::*;

tests![a_reboot_exits_0, a_triple_fault_exits_0, a_poweroff_exits_0, a_panic_exits_1_and_says_so];

fn end_by(args: &str, script: &str) -> Vmm {
    let config = Config::with_agent().machine(json!({"vcpu_count": 2})).boot_args(args);
    let vmm = Vmm::boot(&config);
    let _job = vmm.guest().start(script);
    vmm
}

fn a_reboot_exits_0() {
    let mut vmm = end_by("reboot=k", "reboot -f");
    vmm.exits_with(0);
    assert_eq!(vmm.last_metrics()["i8042"]["reset_count"], 1);
    assert_eq!(vmm.stderr(), "");
}

fn a_triple_fault_exits_0() {
    let mut vmm = end_by("reboot=t", "reboot -f");
    vmm.exits_with(0);
    assert_eq!(vmm.last_metrics()["i8042"]["reset_count"], 0);
    assert_eq!(vmm.stderr(), "");
}

fn a_poweroff_exits_0() {
    let mut vmm = end_by("", "poweroff -f");
    vmm.exits_with(0);
    assert_has(&vmm.log(), "the guest powered off");
    assert_eq!(vmm.stderr(), "");
}

fn a_panic_exits_1_and_says_so() {
    let mut vmm = end_by("", "echo c >/proc/sysrq-trigger");
    vmm.exits_with(1);
    assert_eq!(vmm.stderr(), "bellglass-vmm: the guest kernel panicked; its console says why\n");
    assert_has(&vmm.console(), "Kernel panic - not syncing: sysrq triggered crash");
}
