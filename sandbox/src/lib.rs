//! Runs untrusted commands in bellglass microVMs.
//!
//! A [`Sandbox`] is one guest, made from an [`Installation`]. It runs any number of commands, each
//! an [`Execution`]. The VMM is only ever executed, and driven as any other client would drive it.
//! Whatever comes from a guest is bounded, and is cleaned before it goes into a message.

mod cache;
pub mod child;
mod cli;
pub mod cpio;
pub mod disk;
mod execution;
mod home;
pub mod host;
mod initrd;
pub mod installation;
mod jail;
mod machine;
pub mod refresh;
mod run_dir;
mod sandbox;
pub mod setup;
mod snapshot;
pub mod sparse;
mod text;
pub mod vmm_api;
pub mod working_set;

pub use bellglass_protocol as protocol;

pub use self::cache::Cache;
pub use self::cli::main;
pub use self::execution::{Controls, Events, Execution, Output, Progress, Stdin};
pub use self::home::Home;
pub use self::initrd::agent_initrd;
pub use self::installation::Installation;
pub use self::sandbox::{BOOT_ARGS, NotPaused, Sandbox, SandboxConfig, Template};
