//! Exposes this crate's private parsers to the fuzz targets.

pub use crate::builder::{Builder, Changes, decompress, tar, tree};
pub use crate::oci::digest::Digest;
pub use crate::oci::{Reference, manifest};
