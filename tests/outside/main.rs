//! Tests that must run on this machine as it is: the choice of host, the way through the emulated
//! host, and set-up.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(unexpected_cfgs, reason = "inventory names a system that this rustc does not know")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod hosts;
#[path = "../shared/run.rs"]
mod run;
mod setup;
mod usage;

/// Where the tests of `run` have it run.
const HOST: &str = "emulated";

fn main() -> std::process::ExitCode {
    support::harness::main(support::harness::here)
}
