//! Provides a blank disk of any size for a new sandbox. The size is a hard limit, since not even
//! the guest's root can write past the end of its drive.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellglass_policy::Size;

use crate::artifact::{Artifact, blank_disk_of};
use crate::cache::Cache;
use crate::disk;
use crate::installation::Installation;

/// Returns the path of the packed disk of `size`, which is made on first use. Without a size, it
/// returns the cache's usual disk.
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
