//! Builds templates from container images, Dockerfiles and lists of steps.
//!
//! A [`Build`] unpacks its [`Origin`] into an image, runs its steps in a sandbox, and publishes the
//! result in the store of `bellglass-storage`. The command line and the daemon both use it.

mod builder;
mod context;
mod dockerfile;
mod ignore;
#[cfg(feature = "fuzzing")]
pub mod internals;
mod origin;
mod pattern;
mod progress;
pub mod steps;

pub use self::builder::{Build, for_image};
pub use self::dockerfile::{Dockerfile, expand_variables};
pub use self::origin::Origin;
