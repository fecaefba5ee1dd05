//! Makes a template's EROFS image from layers, as a stream. Every call here blocks.
//!
//! Files' contents go straight into the image, and everything else into a tree in memory. No name
//! from an archive ever reaches the host's file system, so none can lead out of the image.

mod bundle;
mod changes;
mod compression;
mod erofs;
mod image_builder;
mod layer;
pub mod tar;
pub mod tree;

pub use self::bundle::Bundle;
pub use self::changes::Changes;
pub use self::compression::decompress;
pub use self::image_builder::{Builder, DEFAULT_MAX_SIZE, TooLarge};

#[cfg(test)]
mod tests;
