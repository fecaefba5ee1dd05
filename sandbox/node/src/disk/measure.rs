//! Measures how much of the host's disk a folder takes. All of it blocks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bellglass_storage::snapshot::IMAGE;

/// Returns how many bytes the files below `folder` take. Each link to a file counts for its part of it, so
/// an image that a template shares with paused sandboxes is counted once.
pub fn size_of_folder(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| size_of(&entry)).sum()
}

/// Returns how many bytes a saved guest's memory and disk take, without its image.
pub fn size_of_saved_guest(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name() != IMAGE).map(|entry| size_of(&entry)).sum()
}

/// Measures one entry. A file that has just been deleted takes nothing.
fn size_of(entry: &fs::DirEntry) -> u64 {
    match entry.metadata() {
        Ok(found) if found.is_dir() => size_of_folder(&entry.path()),
        Ok(found) => found.blocks() * 512 / found.nlink().max(1),
        Err(_) => 0,
    }
}
