//! Packs a blank disk for the cache, and unpacks it into each sandbox's writable disk.
//!
//! An empty file system is gigabytes of zeros around a few blocks. The cache keeps only those
//! blocks, so a new disk costs a few writes and the image can travel where holes cannot.
//!
//! The packed form is [`MAGIC`], the disk's length, then each block after its offset.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use bellglass_core::sparse;

const MAGIC: &[u8; 8] = b"bgdisk1\n";
const BLOCK: usize = 4096;

/// Makes the empty file `disk` a sparse copy of the packed disk at `path`.
pub fn format_from(path: &Path, disk: &File) -> Result<()> {
    let packed = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    unpack(&packed, disk).context("cannot make a writable disk")
}

fn unpack(packed: &[u8], disk: &File) -> Result<()> {
    let (len, mut blocks) = packed
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
        .filter(|(_, blocks)| !blocks.is_empty() && blocks.len().is_multiple_of(8 + BLOCK))
        .context("the cached blank disk is damaged (`bellglass setup` builds it again)")?;
    disk.set_len(u64::from_le_bytes(*len))?;
    while let Some((offset, rest)) = blocks.split_first_chunk() {
        disk.write_all_at(&rest[..BLOCK], u64::from_le_bytes(*offset))?;
        blocks = &rest[BLOCK..];
    }
    Ok(())
}

/// Returns the packed form of the disk in the file `image`.
pub fn pack(image: &Path) -> Result<Vec<u8>> {
    let image = File::open(image)?;
    let len = image.metadata()?.len();
    let mut packed = [*MAGIC, len.to_le_bytes()].concat();
    for extent in sparse::extents(&image, len) {
        let extent = extent?;
        for offset in (extent.start - extent.start % BLOCK as u64..extent.end).step_by(BLOCK) {
            let mut block = [0; BLOCK];
            image.read_exact_at(&mut block, offset)?;
            if block != [0; BLOCK] {
                packed.extend(offset.to_le_bytes());
                packed.extend(block);
            }
        }
    }
    Ok(packed)
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    #[test]
    fn packing_drops_only_zeros() {
        let image = NamedTempFile::new().unwrap();
        image.as_file().set_len(1 << 20).unwrap();
        image.as_file().write_all_at(&[0; 3 * BLOCK], 0).unwrap();
        image.as_file().write_all_at(b"across two blocks", 5 * 4096 - 4).unwrap();
        image.as_file().write_all_at(b"end", (1 << 20) - 3).unwrap();

        let packed = pack(image.path()).unwrap();
        assert_eq!(packed.len(), 16 + 3 * (8 + BLOCK));
        let copy = NamedTempFile::new().unwrap();
        unpack(&packed, copy.as_file()).unwrap();
        assert!(fs::read(copy.path()).unwrap() == fs::read(image.path()).unwrap());
    }

    #[test]
    fn a_truncated_disk_is_refused() {
        let image = NamedTempFile::new().unwrap();
        image.as_file().write_all_at(&[1; BLOCK], 0).unwrap();
        let packed = pack(image.path()).unwrap();
        let copy = NamedTempFile::new().unwrap();
        for cut in [0, 12, 16, packed.len() - 1] {
            let error = unpack(&packed[..cut], copy.as_file()).unwrap_err();
            assert!(error.to_string().contains("is damaged"), "{cut}: {error}");
        }
    }
}
