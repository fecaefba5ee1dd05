//! The serial port.

use std::fs;

use super::kit::*;
use crate::support::eventually;

tests![text_goes_both_ways_whole, output_can_go_to_a_file_of_its_own];

fn text_goes_both_ways_whole() {
    let mut vmm = Vmm::boot(&Config::with_agent());
    let guest = vmm.guest();
    // Many times the size of the port's FIFO.
    let text = String::from_iter((1..=400).map(|number| format!("{number}\n")));

    let mut reader = guest.start("exec </dev/ttyS0; stty -echo; echo ready; head -n 400");
    assert_eq!(reader.line(), "ready");
    vmm.type_in(&text);
    assert_eq!(reader.output(), text.trim_end());

    guest.sh("seq 400 >/dev/ttyS0");
    vmm.await_console(&text);
}

fn output_can_go_to_a_file_of_its_own() {
    let vmm = Vmm::launch(&[]);
    let mut api = vmm.api();
    api.configure(&Config::with_agent().set("serial", json!({"serial_out_path": "serial"})));
    api.act("InstanceStart");
    vmm.guest().sh("echo to the file >/dev/ttyS0");
    let written = || fs::read_to_string(vmm.path("serial")).unwrap();
    eventually("the line", || written().ends_with("to the file\r\n").then_some(()));
    assert_eq!(vmm.console(), "");
}
