//! Puts the images of large templates into an emulated host's cache. They arrive as drives, since they
//! would not fit in its initrd, and are copied to memory, since waiting for a drive makes the counted
//! clock jump.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};

use crate::plan::Plan;

/// Copies each image from its drive, and links to it from where the cache looks for it.
pub fn install(plan: &Plan) -> Result<()> {
    for (number, image) in plan.images.iter().enumerate() {
        let folder = plan.scratch.join(format!("image-{number}"));
        fs::create_dir(&folder)?;
        let [path, digest_path] = &image.cached_as;
        let name = |path: &Path| folder.join(path.file_name().unwrap_or_default());
        io::copy(&mut File::open(&image.drive)?.take(image.len), &mut File::create(name(path))?)?;
        fs::write(name(digest_path), &image.digest)?;
        let entry = path.parent().context("an image's path has no folder")?;
        fs::create_dir_all(entry.parent().unwrap_or(entry))?;
        symlink(&folder, entry)?;
    }
    Ok(())
}
