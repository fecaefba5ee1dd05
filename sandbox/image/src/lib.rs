//! Makes the read-only EROFS images that guests mount, from container images and tar archives.
//!
//! [`oci`] gets container images from registries and files, and a [`Builder`] turns their layers
//! into an image. `bellglass-setup` uses this crate for the built-in templates, and
//! `bellglass-build` for all others. Every call blocks, and all input may be hostile.

mod builder;
#[cfg(feature = "fuzzing")]
pub mod internals;
pub mod oci;

pub use self::builder::{Builder, Bundle, Changes, DEFAULT_MAX_SIZE, TooLarge, decompress};
