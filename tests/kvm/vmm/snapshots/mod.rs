//! Taking and restoring snapshots.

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
mod lazy;
mod msrs;
mod nics;
mod prefault;
mod refusals;
mod workload;
