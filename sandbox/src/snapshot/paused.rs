//! A sandbox at rest: a snapshot with its own image and a manifest, which needs nothing else.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{DISK, IMAGE, MEMORY, Recorder, STATE, Snapshot, Traits, sync};

const MANIFEST: &str = "sandbox.json";

/// The version of the folder's layout. The state file has a version of its own.
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    #[serde(flatten)]
    traits: Traits,
}

/// What the manifest of any version holds.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// `folder` appears whole or not at all. The guest stays paused if it does, and runs on if not.
pub fn write(recorder: &Recorder, folder: &Path, traits: Traits) -> Result<()> {
    let folder = path::absolute(folder)?;
    let is_new = folder.symlink_metadata().is_err();
    let parent = (folder.parent().filter(|_| is_new))
        .with_context(|| format!("{} exists already; name a new folder", folder.display()))?;
    let mut staging = tempfile::Builder::new()
        .prefix(".bellglass-partial.")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .with_context(|| format!("cannot make a folder in {}", parent.display()))?;

    let partial = staging.path();
    recorder.add_image(partial)?;
    let manifest = serde_json::to_vec(&Manifest { format: FORMAT, traits })?;
    recorder.copy_and_hold(partial, || {
        fs::write(partial.join(MANIFEST), manifest)
            .and_then(|()| sync(partial))
            .and_then(|()| fs::rename(partial, &folder))
            .and_then(|()| File::open(parent)?.sync_all())
            .with_context(|| format!("cannot write {}", folder.display()))
    })?;
    staging.disable_cleanup(true);
    Ok(())
}

pub fn read(folder: &Path) -> Result<Snapshot<'_>> {
    let json = fs::read(folder.join(MANIFEST))
        .with_context(|| format!("it is not a paused sandbox: cannot read its {MANIFEST}"))?;
    let damaged = || format!("its {MANIFEST} is damaged");
    let Version { format } = serde_json::from_slice(&json).with_context(damaged)?;
    ensure!(format == FORMAT, "it has format {format}, but this build reads format {FORMAT}");
    let Manifest { traits, .. } = serde_json::from_slice(&json).with_context(damaged)?;
    for name in [STATE, MEMORY, DISK, IMAGE] {
        ensure!(folder.join(name).is_file(), "its {name} file is missing");
    }
    Ok(Snapshot::with_own_image(folder, traits))
}
