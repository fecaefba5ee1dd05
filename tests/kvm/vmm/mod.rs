//! Tests of `bellglass-vmm` by itself, with real guests and real clients of Firecracker's API. Each
//! submodule has one subject, and `helpers` has what they share.

mod bad_requests;
mod balloon;
mod block;
mod boot;
mod confinement;
mod console;
mod contract;
mod cpu_template;
mod ending;
mod entropy;
mod fctools;
mod guest_kernel;
pub mod helpers;
mod huge_pages;
mod idle;
mod machine;
mod mmds;
mod pause;
mod programs;
mod refusal;
mod replays;
mod reports;
mod signals;
mod snapshots;
mod socket_nic;
mod stuck_disk;
mod tap;
mod vsock;
