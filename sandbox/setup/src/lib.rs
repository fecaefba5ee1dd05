//! Finds the parts of an installation, and builds those that are missing.
//!
//! An [`Installation`] names our programs, the state folder and the [`Cache`]. The cache holds each
//! [`Artifact`], such as the guest kernel, which this crate builds from the recipes that it embeds.
//! The crates that store templates and start VMs get their files from here.

mod apt;
mod artifact;
pub mod blank_disk;
mod builds;
mod busybox;
mod cache;
pub mod disk;
mod distribution;
pub mod installation;
mod job;
mod kernel;
mod packages;
pub mod progress;
mod prune;
pub mod qemu;
mod recipe;
mod script;
pub mod shipping;
mod tools;
mod updates;

pub use self::artifact::{Artifact, Sources};
pub use self::builds::{
    build, build_missing, find_updates, is_current, is_intact, prune, rebuild, recorded_sha256,
    slowness,
};
pub use self::cache::Cache;
pub use self::installation::Installation;
pub use self::packages::Packages;
pub use self::tools::{Tool, is_static};
