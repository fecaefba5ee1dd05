//! Runs untrusted commands in bellglass microVMs.
//!
//! A [`Sandbox`] is one guest, made from an [`Installation`] and a [`Template`]. Its [`Guest`] runs
//! commands, each an [`Execution`], and moves files. All of that goes into its [`audit`] log, and its
//! [`Policy`] says what it may reach.
//!
//! The VMM is only ever executed, and driven as any other client would drive it.
//! Whatever comes from a guest is bounded, and is cleaned before it goes into a message.

mod cache;
pub mod child;
mod cli;
mod clock;
mod connection;
pub mod cpio;
mod denials;
pub mod disk;
mod execution;
mod freezer;
pub mod guest;
mod home;
pub mod host;
mod image;
mod initrd;
pub mod installation;
#[cfg(feature = "fuzzing")]
pub mod internals;
mod jail;
pub mod limits;
mod machine;
mod oci;
mod oversight;
pub mod refresh;
mod run_dir;
mod sandbox;
mod sealing;
mod serve;
pub mod setup;
mod snapshot;
pub mod sparse;
pub mod template;
mod text;
mod versioned;
mod vm;
pub mod vmm_api;
pub mod working_set;

pub use bellglass_audit as audit;
pub use bellglass_policy as policy;
pub use bellglass_policy::{Policy, Size};
pub use bellglass_protocol as protocol;

pub use self::cache::Cache;
pub use self::cli::main;
pub use self::execution::{Controls, Events, Execution, Output, Progress, Stdin};
pub use self::guest::Guest;
pub use self::home::Home;
pub use self::initrd::agent_initrd;
pub use self::installation::Installation;
pub use self::sandbox::{NotPaused, Sandbox, SandboxConfig};

pub use self::template::Template;
pub use self::vm::BOOT_ARGS;

/// Property tests try the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
