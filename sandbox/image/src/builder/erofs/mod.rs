//! The part of EROFS that templates use: no compression, and no shared attributes.
//!
//! ```text
//! block 0   the superblock, at byte 1024
//! then      files' contents, each from the start of a block, in the order that they came
//! then      inodes, each followed by its extended attributes
//! then      folders' entries and links' targets
//! ```

mod read;
mod write;

use anyhow::{Context, Result, bail, ensure};
use bellglass_protocol::{Attributes, Kind};

pub use self::read::read;
pub use self::write::write;
use super::tree::Body;

/// The size of a block of the image, in bytes.
pub const BLOCK: u64 = 1 << BLOCK_BITS;
const BLOCK_BITS: u8 = 12;
const SUPERBLOCK_AT: u64 = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;

/// An inode's number is its offset in these units.
const SLOT: u64 = 32;
const EXTENDED_INODE: usize = 64;
const XATTR_HEADER: usize = 12;
const DIRENT: usize = 12;

const FIFO: u16 = 0o010_000;
const CHAR_DEVICE: u16 = 0o020_000;
const FOLDER: u16 = 0o040_000;
const BLOCK_DEVICE: u16 = 0o060_000;
const FILE: u16 = 0o100_000;
const SYMLINK: u16 = 0o120_000;
const SOCKET: u16 = 0o140_000;

/// An attribute's name is stored as one of these indexes, and the rest of it.
const XATTR_PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

/// Drops the attributes that mean nothing in a guest, or that its overlay would take for its own.
pub fn fit(attributes: &mut Attributes) -> Result<()> {
    attributes.mode &= 0o7777;
    attributes.modified.1 = attributes.modified.1.min(999_999_999);
    attributes.xattrs.retain(|(name, _)| {
        XATTR_PREFIXES.iter().any(|(_, prefix)| name.starts_with(prefix))
            && !name.starts_with(b"trusted.overlay.")
            && name != b"security.selinux"
    });
    let sizes = attributes.xattrs.iter().map(|(name, value)| (name.len(), value.len()));
    ensure!(
        sizes.clone().all(|(name, value)| name <= 255 && value <= 0xffff)
            && sizes.map(|(name, value)| 8 + name + value).sum::<usize>() <= 128 << 10,
        "its extended attributes are too large"
    );
    Ok(())
}

/// Returns the node of a special file, such as a device.
pub fn special(kind: &Kind) -> Result<Body> {
    let (format, major, minor) = match *kind {
        Kind::Fifo => (FIFO, 0, 0),
        Kind::Socket => (SOCKET, 0, 0),
        Kind::CharDevice { major, minor } => (CHAR_DEVICE, major, minor),
        Kind::BlockDevice { major, minor } => (BLOCK_DEVICE, major, minor),
        _ => bail!("it is not a special file"),
    };
    ensure!(major < 1 << 12 && minor < 1 << 20, "its device number is out of range");
    Ok(Body::Special { format, device: minor & 0xff | major << 8 | (minor & !0xff) << 12 })
}

/// Returns the first free block after `size` bytes from `block`.
pub fn advance(block: u32, size: u64) -> Result<u32> {
    let blocks = u32::try_from(size.div_ceil(BLOCK)).ok();
    blocks.and_then(|blocks| block.checked_add(blocks)).context("the image is too large for EROFS")
}
