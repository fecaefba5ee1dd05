//! Everything particular to x86-64: the address map, booting, the CPU model and legacy devices.

mod acpi;
pub mod acpi_sleep;
mod boot;
pub mod boot_timer;
mod clocks;
pub mod cpu;
mod cpuid;
mod entry;
pub mod features;
pub mod i8042;
pub mod identity;
pub mod kernel;
pub mod layout;
mod mptable;
pub mod pit;
pub mod pvpanic;
pub mod state;
mod templates;
mod tsc;

pub use boot::{BootError, Platform, prepare_boot};
