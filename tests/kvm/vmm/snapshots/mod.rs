//! Tests of taking and restoring the VMM's snapshots. `files`, `counter`, `workload`,
//! `fault_handler` and `guest_log` are helpers for the other submodules.

mod clocks;
mod clones;
mod counter;
mod diffs;
mod fault_handler;
mod fctools;
mod files;
mod generations;
mod guest_log;
mod interruptions;
mod layers;
mod lazy;
mod msrs;
mod nics;
mod prefault;
mod refusals;
mod workload;
