//! Digests the embedded recipes, so that no command spends its start on that.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use sha2::{Digest, Sha256};

fn main() -> io::Result<()> {
    // They are embedded whole folders at a time, which cargo cannot see for itself.
    println!("cargo::rerun-if-changed=../../guest-kernel");
    println!("cargo::rerun-if-changed=../../rootfs");

    let kernel = Path::new("../../guest-kernel");
    publish("guest-kernel", kernel, kernel)?;
    publish("guest-kernel/patches", kernel, &kernel.join("patches"))?;
    for entry in fs::read_dir("../../rootfs")? {
        let entry = entry?;
        publish(&format!("rootfs/{}", entry.file_name().display()), &entry.path(), &entry.path())?;
    }
    Ok(())
}

/// The digest covers each file in `folder`: its contents, and its name within `recipe`.
fn publish(name: &str, recipe: &Path, folder: &Path) -> io::Result<()> {
    let mut hash = Sha256::new();
    absorb(&mut hash, recipe, folder)?;
    println!("cargo::rustc-env=DIGEST:{name}={:.16x}", hash.finalize());
    Ok(())
}

fn absorb(hash: &mut Sha256, recipe: &Path, path: &Path) -> io::Result<()> {
    if path.is_dir() {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        return paths.iter().try_for_each(|path| absorb(hash, recipe, path));
    }
    let name = path.strip_prefix(recipe).map_err(io::Error::other)?;
    for part in [name.as_os_str().as_bytes(), &fs::read(path)?] {
        hash.update(part.len().to_le_bytes());
        hash.update(part);
    }
    Ok(())
}
