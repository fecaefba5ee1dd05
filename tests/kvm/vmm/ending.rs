//! The ways in which a guest ends the process.

use super::kit::*;

tests![
    a_reboot_exits_0,
    a_triple_fault_exits_0,
    a_poweroff_exits_0,
    a_panic_exits_1_and_says_so,
    ctrl_alt_del_reboots
];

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

fn ctrl_alt_del_reboots() {
    // Firecracker's own arguments for the keyboard, and none.
    for args in ["i8042.noaux i8042.nomux i8042.dumbkbd", "acpi=off"] {
        let mut vmm = Vmm::boot(&Config::with_agent().boot_args(args));
        let guest = vmm.guest();
        let has_keyboard = || guest.sh("cat /proc/bus/input/devices").contains("Handlers=");
        crate::support::eventually("the keyboard", || has_keyboard().then_some(()));
        vmm.api().act("SendCtrlAltDel");
        vmm.exits_with(0);
        assert_has(&vmm.log(), "the guest rebooted");
    }
}
