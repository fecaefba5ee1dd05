//! The VMM as a Unix process: its threads, their confinement, its signals and its end.

mod bpf;
pub mod clock;
pub mod exit;
mod seccomp;
pub mod signals;
pub mod startup;
pub mod terminal;
pub mod threads;
