//! Reads and writes EROFS, the read-only file system of templates' images.
//!
//! `format` has the layout and its constants, `write` completes a new image, and `read` adds an
//! existing image to a new one.

pub mod format;
mod read;
pub mod write;
