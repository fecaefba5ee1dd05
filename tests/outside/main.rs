//! Tests that must run on this machine as it is: the choice of host, the way through the emulated
//! host, set-up, and all that needs no guest.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(unexpected_cfgs, reason = "inventory names a system that this rustc does not know")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod clients;
mod copies;
mod daemon_limits;
mod daemon_state;
mod emulator_jail;
#[path = "../shared/files.rs"]
mod files;
mod hosts;
mod images;
#[allow(dead_code, reason = "few tests here use the library")]
#[path = "../shared/kit.rs"]
mod kit;
mod native_agent;
mod policy;
mod registries;
#[path = "../shared/run.rs"]
mod run;
mod sdks;
mod setup;
mod usage;
mod workloads;

use self::native_agent::agent;

/// Where the tests of `run` have it run.
const HOST: &str = "emulated";

fn main() -> std::process::ExitCode {
    support::harness::main(support::harness::here)
}
