//! Holds the rules on names and depth that packing and unpacking share, and puts paths in their
//! errors.

use std::io;
use std::path::Path;

/// How many folders deep a tree may be. Each holds a descriptor while it is copied.
pub const MAX_DEPTH: usize = 128;

/// Returns whether `name` can only mean an entry of the folder that it is looked up in.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
        && name.len() <= 255
        && !name.contains(&b'/')
        && !name.contains(&0)
}

/// Adds the path's end to an error, escaped, and keeps the error's kind.
pub fn with_path(path: &Path, error: io::Error) -> io::Error {
    let path = format!("{path:?}");
    let start = path.char_indices().nth_back(160).map_or(0, |(index, _)| index);
    let cut = if start > 0 { "…" } else { "" };
    io::Error::new(error.kind(), format!("{cut}{}: {error}", &path[start..]))
}
