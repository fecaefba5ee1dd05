//! Turns files into [`Piece`](bellglass_protocol::Piece)s and back. All of it blocks.
//!
//! Both ways work from folders' descriptors, one name at a time, so swapping a folder for a link
//! meanwhile leads nowhere.

mod pack;
pub mod unnamed;
mod unpack;

use std::io;
use std::path::Path;

pub use pack::{Packer, describe, names};
pub use unpack::{Existing, Unpacker};

/// How many folders deep a tree may be. Each holds a descriptor while it is copied.
pub const MAX_DEPTH: usize = 128;

/// Whether `name` can only mean an entry of the folder that it is looked up in.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= 255
        && !name.contains(&b'/')
        && !name.contains(&0)
}

/// Adds the path's end to an error, escaped, and keeps the error's kind.
fn at(path: &Path, error: io::Error) -> io::Error {
    let path = format!("{path:?}");
    let start = path.char_indices().nth_back(160).map_or(0, |(index, _)| index);
    let cut = if start > 0 { "…" } else { "" };
    io::Error::new(error.kind(), format!("{cut}{}: {error}", &path[start..]))
}
