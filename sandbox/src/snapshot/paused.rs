//! A sandbox at rest: a snapshot with its own image and a manifest, which needs nothing else.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{DISK, IMAGE, MEMORY, Record, STATE, STORE, Snapshot, Traits, copy, sync};
use crate::Home;
use crate::oversight::Heritage;
use crate::run_dir::RunDir;

const MANIFEST: &str = "sandbox.json";

/// The version of the folder's layout. The state file has a version of its own.
const FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    #[serde(flatten)]
    traits: Traits,
    heritage: Heritage,
}

/// The files with the guest's memory and disk. If they may hold a secret's real value, then so does
/// the manifest.
fn guest_files(traits: &Traits) -> &'static [&'static str] {
    if traits.emulated { &[STORE] } else { &[STATE, MEMORY, DISK] }
}

pub struct Paused {
    folder: PathBuf,
    /// Of private files, which a jailed VMM could not read where they are.
    copies: Option<RunDir>,
    traits: Traits,
    pub heritage: Heritage,
}

impl Paused {
    pub fn snapshot(&self) -> Snapshot<'_> {
        let folder = self.copies.as_ref().map_or(&*self.folder, RunDir::path);
        Snapshot { folder, image: self.folder.join(IMAGE), traits: self.traits.clone() }
    }
}

/// What the manifest of any version holds.
#[derive(Deserialize)]
struct Version {
    format: u32,
}

/// What a guest does once it has been saved.
pub enum Then {
    Stay,
    RunOn,
}

/// `folder` appears whole or not at all. If it does not, the guest runs on.
pub fn write(
    recorder: &dyn Record,
    folder: &Path,
    traits: Traits,
    heritage: Heritage,
    then: Then,
) -> Result<()> {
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
    let private = if heritage.has_held_value() {
        [guest_files(&traits), &[MANIFEST]].concat()
    } else {
        Vec::new()
    };
    let close = |name| fs::set_permissions(partial.join(name), Permissions::from_mode(0o400));
    let manifest = serde_json::to_vec(&Manifest { format: FORMAT, traits, heritage })?;
    let finish = || {
        fs::write(partial.join(MANIFEST), &manifest)
            .and_then(|()| private.iter().copied().try_for_each(close))
            .and_then(|()| sync(partial))
            .and_then(|()| fs::rename(partial, &folder))
            .and_then(|()| File::open(parent)?.sync_all())
            .with_context(|| format!("cannot write {}", folder.display()))
    };
    match then {
        Then::Stay => recorder.copy_and_hold(partial, &finish)?,
        Then::RunOn => recorder.copy_and_run_on(partial).and_then(|()| finish())?,
    }
    staging.disable_cleanup(true);
    Ok(())
}

pub async fn read(home: &Home, folder: &Path) -> Result<Paused> {
    let folder = path::absolute(folder)?;
    let json = fs::read(folder.join(MANIFEST))
        .with_context(|| format!("it is not a paused sandbox: cannot read its {MANIFEST}"))?;
    let damaged = || format!("its {MANIFEST} is damaged");
    let Version { format } = serde_json::from_slice(&json).with_context(damaged)?;
    ensure!(format == FORMAT, "it has format {format}, but this build reads format {FORMAT}");
    let Manifest { traits, heritage, .. } = serde_json::from_slice(&json).with_context(damaged)?;
    for name in guest_files(&traits).iter().chain(&[IMAGE]) {
        ensure!(folder.join(name).is_file(), "its {name} file is missing");
    }
    let mut paused = Paused { folder, copies: None, traits, heritage };
    // QEMU reads a store with our own rights.
    if !paused.heritage.has_held_value() || paused.traits.emulated {
        return Ok(paused);
    }
    let copies = RunDir::create(home)?;
    let copying = move || {
        for name in guest_files(&paused.traits) {
            let file = File::open(paused.folder.join(name))?;
            copy(&file, file.metadata()?.len(), &copies.path().join(name))?;
        }
        paused.copies = Some(copies);
        Ok(paused)
    };
    spawn_blocking(copying).await?
}
