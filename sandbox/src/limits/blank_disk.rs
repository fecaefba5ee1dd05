//! Blank disks of any size. A guest cannot write past the end of its drive, whoever it is.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::Installation;
use crate::Size;
use crate::run_dir::RunDir;
use crate::setup::{self, Artifact};

/// The packed disk of that size, made on first use, or else the usual one.
pub fn find(installation: &Installation, size: Option<Size>) -> Result<PathBuf> {
    let Installation { cache, home, .. } = installation;
    let Some(size) = size else { return cache.require(Artifact::BlankDisk) };
    let path =
        home.blank_disks().join(format!("{}-{}", Artifact::BlankDisk.recipe_digest(), size.0));
    if !path.exists() {
        home.make_folder(&home.blank_disks())?;
        let packed = setup::blank_disk_of(size, RunDir::create(home)?.path());
        home.write(&path, &packed.with_context(|| format!("cannot make a disk of {size}"))?)?;
    }
    Ok(path)
}
