//! Blank disks of any size. A guest cannot write past the end of its drive, whoever it is.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellglass_policy::Size;

use crate::artifact::{Artifact, blank_disk_of};
use crate::cache::Cache;
use crate::disk;
use crate::installation::Installation;

/// Returns the packed disk of that size, made on first use, or else the usual one.
pub fn find(installation: &Installation, size: Option<Size>) -> Result<PathBuf> {
    let Installation { cache, home, .. } = installation;
    let Some(size) = size else { return cache.require(Artifact::BlankDisk) };
    let path =
        home.blank_disks().join(format!("{}-{}", Artifact::BlankDisk.recipe_digest(), size.0));
    if !path.exists() {
        home.make_folder(&home.blank_disks())?;
        let packed = blank_disk_of(size, home.create_run_dir()?.path());
        home.write(&path, &packed.with_context(|| format!("cannot make a disk of {size}"))?)?;
    }
    Ok(path)
}

/// Makes the empty file `disk` a sparse, blank ext4 file system.
pub fn format(cache: &Cache, disk: &File) -> Result<()> {
    disk::format_from(&cache.require(Artifact::BlankDisk)?, disk)
}
