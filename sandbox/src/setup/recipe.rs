//! The recipes, embedded so that an installed `bellglass` needs no checkout.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use include_dir::{Dir, DirEntry, include_dir};
use sha2::{Digest, Sha256};

pub static KERNEL: Dir = include_dir!("$CARGO_MANIFEST_DIR/../guest-kernel");
pub static MINIMAL: Dir = include_dir!("$CARGO_MANIFEST_DIR/../rootfs/minimal");
pub static BASE: Dir = include_dir!("$CARGO_MANIFEST_DIR/../rootfs/base");
pub static BLANK_DISK: Dir = include_dir!("$CARGO_MANIFEST_DIR/../rootfs/blank-disk");
pub static STOCK_KERNEL: Dir = include_dir!("$CARGO_MANIFEST_DIR/../rootfs/stock-kernel");

/// Covers the name and contents of every file in the recipe.
pub fn digest_recipe(recipe: &Dir) -> String {
    fn absorb(hash: &mut Sha256, folder: &Dir) {
        for entry in folder.entries() {
            match entry {
                DirEntry::Dir(folder) => absorb(hash, folder),
                DirEntry::File(file) => {
                    for part in [file.path().as_os_str().as_bytes(), file.contents()] {
                        hash.update(part.len().to_le_bytes());
                        hash.update(part);
                    }
                }
            }
        }
    }
    let mut hash = Sha256::new();
    absorb(&mut hash, recipe);
    shorten(hash)
}

pub fn digest_file(path: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    File::open(path)
        .and_then(|mut file| io::copy(&mut file, &mut hash))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(shorten(hash))
}

pub fn digest_text(text: &str) -> String {
    shorten(Sha256::new_with_prefix(text))
}

/// Sixty-four bits tell apart all the builds that one cache will ever see.
fn shorten(hash: Sha256) -> String {
    format!("{:.16x}", hash.finalize())
}
