//! Makes a template's EROFS image from layers, as a stream. All of it blocks.
//!
//! Files' contents go straight into the image, and everything else into a tree in memory. No name
//! from an archive ever reaches the host's file system, so none can lead out of the image.

mod bundle;
mod changes;
mod compression;
mod erofs;
mod layer;
pub mod tar;
pub mod tree;

use std::fmt;
use std::fs::{File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bellglass_core::text::path_text;
use bellglass_policy::Size;
use bellglass_protocol::{Attributes, Kind};

pub use self::bundle::Bundle;
pub use self::changes::Changes;
pub use self::compression::decompress;
use self::erofs::BLOCK;
use self::tree::{Body, Tree};

/// The most that an image may ever hold, unless its builder allows more.
pub const DEFAULT_MAX_SIZE: Size = Size(32 << 30);

const MAX_ENTRIES: usize = 2_000_000;

/// Bounds the memory that names, links' targets and extended attributes take.
const MAX_METADATA: usize = 256 << 20;
/// About what keeping one more name costs, beside its bytes.
const OVERHEAD: usize = 64;

/// A writer of an EROFS image, to which layers are added in order.
pub struct Builder {
    file: File,
    tree: Tree,
    next_block: u32,
    max_size: Size,
    size: u64,
    metadata: usize,
}

/// Where in the image a file's contents go.
#[derive(Clone, Copy, Default)]
struct Extent {
    start: u64,
    size: u64,
}

impl Builder {
    /// Starts an empty image. `max_size` bounds the sizes of all the files that are added, even
    /// those later removed.
    pub fn create(path: &Path, max_size: Size) -> Result<Self> {
        let file = File::create_new(path)?;
        // The folder keeps others out. A jailed VMM is shown the file itself, as another user.
        file.set_permissions(Permissions::from_mode(0o444))?;
        Ok(Self { file, tree: Tree::new(), next_block: 1, max_size, size: 0, metadata: 0 })
    }

    /// Adds all that another template's image holds, as one layer.
    pub fn add_image(&mut self, path: &Path) -> Result<()> {
        self.tree.begin_layer();
        erofs::read(&File::open(path)?, self)
            .with_context(|| format!("cannot read {}", path.display()))
    }

    /// Makes a folder, unless something is there.
    pub fn ensure_folder(&mut self, path: &[u8]) -> Result<()> {
        self.tree.ensure_folder(path).with_context(|| path_text(path))
    }

    /// Returns whether `folder` exists in the image and holds anything.
    pub fn has_contents(&mut self, folder: &[u8]) -> bool {
        self.tree.has_contents(folder)
    }

    /// Returns the tree of the files added so far.
    #[cfg(feature = "fuzzing")]
    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Writes the metadata, which completes the image.
    pub fn finish(self) -> Result<()> {
        erofs::write(&self.file, &self.tree, self.next_block).context("cannot write the image")
    }

    /// Adds an entry, and returns the extent for its contents. The extent is empty for anything but
    /// a file.
    fn add(&mut self, path: &[u8], kind: Kind, attributes: Attributes) -> Result<Extent> {
        self.try_add(path, kind, attributes).with_context(|| path_text(path))
    }

    fn try_add(&mut self, path: &[u8], kind: Kind, mut attributes: Attributes) -> Result<Extent> {
        erofs::fit(&mut attributes)?;
        let xattrs =
            attributes.xattrs.iter().map(|(name, value)| OVERHEAD + name.len() + value.len());
        self.charge(path.len() + xattrs.sum::<usize>())?;

        let mut extent = Extent::default();
        let body = match kind {
            Kind::Removed => return self.tree.hide(path).map(|()| extent),
            Kind::HardLink { target } => return self.tree.link(path, &target).map(|()| extent),
            Kind::Folder => Body::Folder(Default::default()),
            Kind::File { size } => {
                let block = self.reserve(size)?;
                extent = Extent { start: u64::from(block) * BLOCK, size };
                Body::File { block, size }
            }
            Kind::Symlink { target } => {
                let is_valid = (1..4096).contains(&target.len()) && !target.contains(&0);
                ensure!(is_valid, "it is a link to something that cannot be a path");
                self.metadata += target.len();
                Body::Symlink(target)
            }
            special => erofs::special(&special)?,
        };
        self.tree.put(path, body, attributes).map(|()| extent)
    }

    /// Accounts for the memory of one more entry.
    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.metadata += OVERHEAD + bytes;
        ensure!(self.tree.len() < MAX_ENTRIES, "an image may hold at most {MAX_ENTRIES} entries");
        ensure!(self.metadata < MAX_METADATA, "the image's names and attributes are over 256 MiB");
        Ok(())
    }

    fn reserve(&mut self, size: u64) -> Result<u32> {
        self.size = self.size.saturating_add(size);
        if self.size > self.max_size.0 {
            bail!(TooLarge(self.max_size));
        }
        let block = self.next_block;
        self.next_block = erofs::advance(block, size)?;
        Ok(block)
    }

    /// Zeros are left as holes.
    fn write(&self, extent: Extent, offset: u64, bytes: &[u8]) -> Result<()> {
        let end = offset.saturating_add(bytes.len() as u64);
        ensure!(end <= extent.size, "a file has more data than its size");
        if bytes.iter().any(|&byte| byte != 0) {
            self.file
                .write_all_at(bytes, extent.start + offset)
                .context("cannot write the image")?;
        }
        Ok(())
    }
}

/// The error for an image that unpacks to more than this size.
#[derive(Debug)]
pub struct TooLarge(pub Size);

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "it unpacks to more than {}, and may be a decompression bomb \
             (`template build --max-size` sets the limit)",
            self.0
        )
    }
}

impl std::error::Error for TooLarge {}

#[cfg(test)]
mod tests;
