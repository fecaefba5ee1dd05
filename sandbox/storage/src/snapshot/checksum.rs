//! Computes the checksums of a saved sandbox's files, which show that a file has decayed or been
//! cut short.
//!
//! A checksum is no signature: whoever can change a file can change its checksum too.

use std::fs::File;
use std::io;
use std::path::Path;

use bellglass_core::sparse;

/// Returns the CRC-32 of a file's length, and of each block that is not all zeros with its offset.
pub fn of_file(path: &Path) -> io::Result<u32> {
    let mut crc = crc32fast::Hasher::new();
    sparse::describe_contents(&File::open(path)?, |bytes| crc.update(bytes))?;
    Ok(crc.finalize())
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
