//! Tests of how long things take. They run on the counted clock, which no load can disturb.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(unexpected_cfgs, reason = "inventory names a system that this rustc does not know")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod emulator;
#[path = "../kvm/vmm/kit/mod.rs"]
mod kit;
mod old_snapshots;
mod rate_limits;

use std::process::ExitCode;

use bellglass_machine::host::EmulatedHost;

fn main() -> ExitCode {
    support::emulated::main(|_| {
        Some(EmulatedHost { counted_clock: true, ..EmulatedHost::default() })
    })
}
