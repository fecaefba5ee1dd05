//! What the fuzz targets reach into.

pub use crate::builder::{Builder, Changes, decompress, tar, tree};
pub use crate::oci::digest::Digest;
pub use crate::oci::{Reference, manifest};
