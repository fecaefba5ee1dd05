//! Tests that boot real guests, as root on a KVM that works.
//!
//! They run here if this machine can offer that. If not, or if `BELLGLASS_HOST=emulated`, they
//! run on the emulated host.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(unexpected_cfgs, reason = "inventory names a system that this rustc does not know")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod agent;
mod audit;
mod bench;
mod cli;
mod clones;
mod egress;
#[path = "../shared/files.rs"]
mod files;
mod host;
mod jailer;
#[path = "../shared/kit.rs"]
mod kit;
mod limits;
mod readme;
#[path = "../shared/run.rs"]
mod run;
mod sandbox;
mod serve;
mod stress;
mod templates;
mod transfers;
mod vmm;

use std::env;
use std::process::ExitCode;

use bellglass_agent_client::AgentClient;
use bellglass_machine::host::{EmulatedHost, Kvm, probe};
use bellglass_sandbox::Sandbox;

use self::support::emulated;

/// Where the tests of `run` have it run.
const HOST: &str = "native";

/// What the tests of files work on: a guest, and a new folder of its.
async fn agent() -> (impl Sized, AgentClient, String) {
    let sandbox = Sandbox::start(&support::installation(), &Default::default()).await.unwrap();
    let guest = AgentClient::clone(sandbox.guest());
    (sandbox, guest, "/work".to_owned())
}

fn main() -> ExitCode {
    emulated::main(|installation| {
        let native = env::var("BELLGLASS_HOST").as_deref() != Ok("emulated")
            && rustix::process::geteuid().is_root()
            && support::block_on(probe(installation)).unwrap() == Kvm::Works;
        // QEMU takes only what is touched, and some guests are given more than 4 GiB.
        (!native).then(|| EmulatedHost { memory_mib: 8192, ..EmulatedHost::default() })
    })
}
