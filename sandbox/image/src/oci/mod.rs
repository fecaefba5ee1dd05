//! Gets container images from registries and from files, and checks every digest. All of it blocks.

mod credentials;
pub mod digest;
mod download;
mod local;
pub mod manifest;
mod pace;
mod progress;
mod reference;
mod registry;
mod resolver;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bellglass_core::Home;
use bellglass_core::run_dir::RunDir;
use bellglass_policy::{Policy, Size};

use self::digest::{Digest, Hashing};
use self::manifest::Config;
pub use self::manifest::RunConfig;
use self::progress::progress;
pub use self::reference::Reference;
use crate::builder::{self, Builder, DEFAULT_MAX_SIZE};

/// Real layers shrink to a third or a tenth. Only runs of one byte come near this.
const MAX_RATIO: u64 = 200;
/// The size that any image may unpack to, however well it is compressed.
const ALWAYS_ALLOWED: u64 = 256 << 20;

/// An image whose layers are all on this machine, and match their digests.
pub struct Image {
    config: Config,
    layers: Vec<Blob>,
    /// Holds an archive that had to be decompressed, or a tenant's layers.
    _scratch: Option<RunDir>,
    /// Keeps pulled layers open, so that they can be read after they have left the cache.
    _open_layers: Vec<File>,
    is_quiet: bool,
}

/// A file, or a part of one.
#[derive(Clone)]
struct Blob {
    path: PathBuf,
    offset: u64,
    len: u64,
}

impl Blob {
    fn whole(path: PathBuf) -> io::Result<Self> {
        let file = path.metadata()?;
        if !file.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        Ok(Self { path, offset: 0, len: file.len() })
    }

    fn open(&self) -> io::Result<Take<File>> {
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        Ok(file.take(self.len))
    }

    fn verify(&self, digest: &Digest) -> Result<()> {
        let mut hashing = Hashing::new(self.open()?);
        io::copy(&mut hashing, &mut io::sink())?;
        digest.check(&hashing.finish())
    }
}

impl Image {
    /// Pulls an image from its registry. `max_size` is as for [`Image::max_size`]. A pull for a
    /// `tenant` is quiet, reaches only what that policy allows, and uses neither the operator's
    /// logins nor the cache of layers.
    pub fn pull(
        home: &Home,
        reference: &Reference,
        tenant: Option<&Arc<Policy>>,
        max_size: Option<Size>,
    ) -> Result<Self> {
        download::pull(home, reference, tenant, max_size.unwrap_or(DEFAULT_MAX_SIZE))
    }

    /// Opens an OCI layout, a tar archive of one, or what `docker save` wrote.
    pub fn open(
        home: &Home,
        path: PathBuf,
        tag: Option<&str>,
        max_size: Option<Size>,
    ) -> Result<Self> {
        local::open(home, path, tag, max_size)
    }

    /// Returns the image's settings for commands, or the defaults if it has none.
    pub fn run_config(&self) -> RunConfig {
        self.config.config.clone().unwrap_or_default()
    }

    /// Returns the size that the image may unpack to: as much as was `chosen`, or what its layers
    /// make plausible.
    pub fn max_size(&self, chosen: Option<Size>) -> Size {
        plausible_size(self.layers.iter().map(|layer| layer.len).sum(), chosen)
    }

    /// Applies the image's layers to `builder`, in order.
    pub fn unpack_into(&self, builder: &mut Builder, max_size: Size) -> Result<()> {
        let count = self.layers.len();
        let digests = &self.config.rootfs.diff_ids;
        ensure!(
            digests.len() == count,
            "it has {count} layers, but its config lists {}",
            digests.len()
        );
        let mut room = max_size.0;
        for (number, (layer, digest)) in (1..).zip(self.layers.iter().zip(digests)) {
            let bar =
                progress(format!("Unpacking layer {number} of {count}"), layer.len, self.is_quiet);
            let mut unpack = || {
                let (tar, _) = builder::decompress(bar.wrap_read(layer.open()?))?;
                let mut tar = Hashing::new(tar).take(room.saturating_add(1));
                let added = builder.add_layer(&mut tar);
                let added = added.and_then(|()| Ok(io::copy(&mut tar, &mut io::sink())?));
                room = tar.limit().checked_sub(1).with_context(|| builder::TooLarge(max_size))?;
                added?;
                digest.check(&tar.into_inner().finish())
            };
            unpack().with_context(|| format!("layer {number} of {count}"))?;
        }
        Ok(())
    }
}

fn plausible_size(compressed: u64, chosen: Option<Size>) -> Size {
    let plausible = compressed.saturating_mul(MAX_RATIO).saturating_add(ALWAYS_ALLOWED);
    chosen.unwrap_or(Size(plausible).min(DEFAULT_MAX_SIZE))
}
