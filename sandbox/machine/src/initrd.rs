//! The initrd that carries the agent into a guest, so that templates need not hold it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};
use bellglass_core::Home;
use bellglass_setup::Installation;
use bellglass_setup::installation::AGENT;

use crate::cpio::Archive;

/// Several versions of bellglass may share a home.
const KEPT: usize = 8;

/// Returns the initrd for this installation's agent, which is made on first use.
pub fn agent_initrd(installation: &Installation) -> Result<PathBuf> {
    let Installation { home, .. } = installation;
    let agent = installation.program(AGENT)?;
    let file = fs::metadata(&agent)?;
    let identity = format!("{}-{}-{}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    let path = home.initrds().join(identity).with_added_extension("cpio");
    if !path.exists() {
        forget_oldest(home)?;
        let mut archive = Archive::with_first_file_in_place(Vec::new());
        archive.copy("/init", &agent)?;
        home.write(&path, &archive.finish()?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(path)
}

fn forget_oldest(home: &Home) -> io::Result<()> {
    let mut initrds: Vec<_> = fs::read_dir(home.initrds())?
        .flatten()
        .filter_map(|entry| Some((entry.metadata().ok()?.mtime(), entry.path())))
        .collect();
    initrds.sort();
    for (_, path) in initrds.iter().rev().skip(KEPT - 1) {
        // Another command may have got there first.
        let _ = fs::remove_file(path);
    }
    Ok(())
}
