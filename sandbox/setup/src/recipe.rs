//! Embeds the recipes from which artifacts are built, so that an installed `bellglass` needs no
//! checkout.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use sha2::{Digest, Sha256};

/// The embedded files from which an artifact is built.
pub struct Recipe {
    pub files: Dir<'static>,
    /// The digest of every file's name and contents, which `build.rs` works out.
    pub digest: &'static str,
}

/// The files of both guest kernels. The small one uses none of those in the folder `full`.
const KERNEL_FILES: Dir<'static> = include_dir!("$CARGO_MANIFEST_DIR/../../guest-kernel");

pub static KERNEL: Recipe = Recipe { files: KERNEL_FILES, digest: env!("DIGEST:kernel") };
pub static FULL_KERNEL: Recipe = Recipe { files: KERNEL_FILES, digest: env!("DIGEST:full-kernel") };
pub static MINIMAL: Recipe = Recipe {
    files: include_dir!("$CARGO_MANIFEST_DIR/../../rootfs/minimal"),
    digest: env!("DIGEST:rootfs/minimal"),
};
pub static BASE: Recipe = Recipe {
    files: include_dir!("$CARGO_MANIFEST_DIR/../../rootfs/base"),
    digest: env!("DIGEST:rootfs/base"),
};
pub static INTERPRETER: Recipe = Recipe {
    files: include_dir!("$CARGO_MANIFEST_DIR/../../rootfs/code-interpreter"),
    digest: env!("DIGEST:rootfs/code-interpreter"),
};
pub static DOCKER: Recipe = Recipe {
    files: include_dir!("$CARGO_MANIFEST_DIR/../../rootfs/docker"),
    digest: env!("DIGEST:rootfs/docker"),
};
pub static BLANK_DISK: Recipe = Recipe {
    files: include_dir!("$CARGO_MANIFEST_DIR/../../rootfs/blank-disk"),
    digest: env!("DIGEST:rootfs/blank-disk"),
};
pub static STOCK_KERNEL: Recipe = Recipe {
    files: include_dir!("$CARGO_MANIFEST_DIR/../../rootfs/stock-kernel"),
    digest: env!("DIGEST:rootfs/stock-kernel"),
};

/// The digest of the small guest kernel's patches, taken when this crate was compiled.
pub const KERNEL_PATCHES_DIGEST: &str = env!("DIGEST:kernel-patches");
/// The digest of the full guest kernel's patches.
pub const FULL_KERNEL_PATCHES_DIGEST: &str = env!("DIGEST:full-kernel-patches");

/// Returns a shortened SHA-256 digest of a file.
pub fn digest_file(path: &Path) -> Result<String> {
    hash_file(path).map(shorten)
}

/// Returns the whole SHA-256 digest of a file, in hexadecimal.
pub fn sha256_of_file(path: &Path) -> Result<String> {
    hash_file(path).map(|hash| format!("{:x}", hash.finalize()))
}

fn hash_file(path: &Path) -> Result<Sha256> {
    let mut hash = Sha256::new();
    File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut hash))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(hash)
}

/// Returns a shortened SHA-256 digest of `text`.
pub fn digest_text(text: &str) -> String {
    shorten(Sha256::new_with_prefix(text))
}

/// Returns the start of a digest. Sixty-four bits tell apart all the builds that one cache will
/// ever see.
fn shorten(hash: Sha256) -> String {
    format!("{:.16x}", hash.finalize())
}
