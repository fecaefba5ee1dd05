//! The VMM with real guests and real clients.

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
mod huge_pages;
mod idle;
mod kit;
mod machine;
mod mmds;
mod pause;
mod programs;
mod refusal;
mod replays;
mod reports;
mod signals;
mod socket_nic;
mod stuck_disk;
mod tap;
mod vsock;
