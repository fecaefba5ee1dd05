//! Computes the checksums of a saved sandbox's files, which show that a file has decayed or been
//! cut short.
//!
//! A checksum is no signature: whoever can change a file can change its checksum too.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{LazyLock, Mutex, PoisonError};

use bellglass_core::sparse;

/// How many images' checksums this process remembers.
const REMEMBERED_IMAGES: usize = 1024;

/// Returns the CRC-32 of a file's length, and of each block that is not all zeros with its offset.
pub fn of_file(path: &Path) -> io::Result<u32> {
    let mut crc = crc32fast::Hasher::new();
    sparse::describe_contents(&File::open(path)?, |bytes| crc.update(bytes))?;
    Ok(crc.finalize())
}

/// Returns the checksum of the image in a folder of format 3 or 4, like [`of_file`]. An image is large,
/// never written to, and shared by many sandboxes, so this process reads it only once unless its size or
/// its time changes.
pub fn of_image(path: &Path) -> io::Result<u32> {
    type Identity = (u64, u64, u64, i64, i64);
    static KNOWN: LazyLock<Mutex<HashMap<Identity, u32>>> = LazyLock::new(Mutex::default);
    let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);

    let file = path.metadata()?;
    let identity = (file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    if let Some(checksum) = known().get(&identity) {
        return Ok(*checksum);
    }
    let checksum = of_file(path)?;
    let mut known = known();
    if known.len() >= REMEMBERED_IMAGES {
        known.clear();
    }
    known.insert(identity, checksum);
    Ok(checksum)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_checksum_follows_the_contents_but_not_the_holes() {
        let folder = tempfile::tempdir().unwrap();
        let sparse = folder.path().join("sparse");
        let dense = folder.path().join("dense");
        let file = File::create_new(&sparse).unwrap();
        file.write_all_at(b"data", 3 << 20).unwrap();
        let checksum = of_file(&sparse).unwrap();
        fs::write(&dense, fs::read(&sparse).unwrap()).unwrap();
        assert_eq!(of_file(&dense).unwrap(), checksum);

        file.write_all_at(&[1], 5000).unwrap();
        assert_ne!(of_file(&sparse).unwrap(), checksum);
        file.write_all_at(&[0], 5000).unwrap();
        assert_eq!(of_file(&sparse).unwrap(), checksum);
        file.set_len(4 << 20).unwrap();
        assert_ne!(of_file(&sparse).unwrap(), checksum);
    }
}
