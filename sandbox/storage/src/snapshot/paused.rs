//! Writes and reads the folder of a paused or saved sandbox: a snapshot and a manifest.
//!
//! The manifest has a checksum of each of the snapshot's files, and the digests of its
//! [bases](super::bases). If the guest has held a secret's real value,
//! its memory, its disk and those values are encrypted, and the folder needs its home's key.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::mem;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellglass_core::run_dir::RunDir;
use bellglass_core::{Home, SaveMode, VmSpec, sealing, versioned};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bases::{BasePaths, BaseStore, Bases, Hold};
use super::layout::{DISK, IMAGE, MEMORY, STATE, STORE, SavedMemory, Snapshot, sync};
use super::snapshotter::{Snapshotter, copy};
use super::{checksum, encryption};

const MANIFEST: &str = "sandbox.json";

/// How the name of a folder begins until it is whole.
pub const PARTIAL: &str = ".bellglass-partial.";

/// The version of the folder's layout. The state file has a version of its own.
const FORMAT: u32 = 5;

/// The first format that was released. It has no checksums, and nothing in it is encrypted.
const OLDEST_FORMAT: u32 = 2;

/// The state that the sandbox layer keeps in a folder beside its guest.
pub trait SavedState: Clone + Serialize + DeserializeOwned {
    /// Returns the real values of the secrets that the guest was given. They are stored encrypted.
    fn secret_values(&mut self) -> &mut Vec<Vec<u8>>;
}

/// The contents of `sandbox.json`.
#[derive(Serialize, Deserialize)]
struct Manifest<S> {
    #[serde(flatten)]
    spec: VmSpec,
    /// Whether the folder has the guest's memory. Before format 4 every folder has.
    #[serde(default)]
    mode: SaveMode,
    #[serde(rename = "heritage")]
    inherited: S,
    /// The checksum of each file's plain contents, by the file's name.
    #[serde(default)]
    checksums: BTreeMap<String, u32>,
    /// Before format 5 there are none: the memory is whole, and the image is in the folder.
    bases: Option<Bases>,
    /// The sealed [`Secrets`] in base64, if the guest's files are encrypted.
    sealed: Option<String>,
}

/// The part of a manifest that is encrypted with the home's key.
#[derive(Serialize, Deserialize)]
struct Secrets {
    /// The real values that the guest was given, which must still be redacted after a resume.
    values: Vec<Vec<u8>>,
    file_key: encryption::Key,
}

/// The context that tells these secrets from other values that are encrypted with the home's key.
/// Stored folders depend on its spelling.
const SEALING_CONTEXT: &str = "a paused sandbox's secrets";

/// Returns the names of the files that hold the guest's state, memory and disk.
fn guest_files(spec: &VmSpec, mode: SaveMode) -> &'static [&'static str] {
    match mode {
        _ if spec.emulated => &[STORE],
        SaveMode::Full => &[STATE, MEMORY, DISK],
        SaveMode::Filesystem => &[DISK],
    }
}

/// A folder that has been read and checked.
pub struct Paused<S> {
    folder: PathBuf,
    bases: BasePaths,
    /// Plain copies of the guest's files, where a VMM could not read those in the folder.
    copies: Option<RunDir>,
    spec: VmSpec,
    /// What the folder has of the guest.
    pub mode: SaveMode,
    /// The state that the sandbox layer saved with the guest.
    pub inherited: S,
}

impl<S> Paused<S> {
    /// Returns the snapshot from which the guest is restored.
    pub fn snapshot(&self) -> Snapshot<'_> {
        let folder = self.copies.as_ref().map_or(&*self.folder, RunDir::path);
        let BasePaths { image, memory } = &self.bases;
        let memory = memory.clone().map_or(SavedMemory::Whole, SavedMemory::LayerOver);
        Snapshot { folder, image: image.clone(), memory, spec: self.spec.clone() }
    }
}

/// The choice of what a guest does once it has been saved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterSave {
    StayPaused,
    Resume,
}

/// Saves a guest. The `folder` appears whole or not at all, and if it does not, the guest runs on.
pub fn write<S: SavedState>(
    home: &Home,
    snapshotter: &dyn Snapshotter,
    (folder, store): (&Path, BaseStore),
    (spec, inherited): (VmSpec, S),
    mode: SaveMode,
    then: AfterSave,
) -> Result<()> {
    let folder = path::absolute(folder)?;
    let is_new = folder.symlink_metadata().is_err();
    let parent = match folder.parent() {
        Some(parent) if is_new => parent,
        _ => bail!("{} exists already; name a new folder", folder.display()),
    };
    let mut staging = tempfile::Builder::new()
        .prefix(PARTIAL)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .with_context(|| format!("cannot make a folder in {}", parent.display()))?;

    let partial = staging.path();
    let _hold = (store != BaseStore::OwnFolder).then(|| Hold::take(home)).transpose()?;
    let base = snapshotter.base().filter(|_| mode == SaveMode::Full);
    let bases = Bases::keep(home, store, partial, snapshotter.image(), base)?;
    let publish = || {
        write_manifest(home, partial, spec.clone(), mode, inherited.clone(), bases.clone())?;
        sync(partial)?;
        fs::rename(partial, &folder)?;
        // The guest runs on after a failure, so no folder may be left that says that it is paused.
        if let Err(error) = File::open(parent).and_then(|parent| parent.sync_all()) {
            let _ = fs::rename(&folder, partial);
            return Err(error.into());
        }
        anyhow::Ok(())
    };
    let finish = || publish().with_context(|| format!("cannot write {}", folder.display()));
    match then {
        AfterSave::StayPaused => snapshotter.snapshot_and_finish(partial, mode, &finish)?,
        AfterSave::Resume => {
            snapshotter.snapshot_and_resume(partial, mode).and_then(|()| finish())?
        }
    }
    staging.disable_cleanup(true);
    Ok(())
}

/// Completes a folder that has the guest's files, and encrypts those if they may hold a secret.
fn write_manifest<S: SavedState>(
    home: &Home,
    folder: &Path,
    spec: VmSpec,
    mode: SaveMode,
    mut inherited: S,
    bases: Bases,
) -> Result<()> {
    let mut checksums = BTreeMap::new();
    for name in guest_files(&spec, mode) {
        checksums.insert((*name).to_owned(), checksum::of_file(&folder.join(name))?);
    }
    let mut sealed = None;
    if !inherited.secret_values().is_empty() {
        let values = mem::take(inherited.secret_values());
        let secrets = Secrets { values, file_key: bellglass_audit::random()? };
        for name in guest_files(&spec, mode) {
            let plain = folder.join(name);
            let encrypted = folder.join("encrypted");
            encryption::encrypt(&secrets.file_key, name, &plain, &encrypted)?;
            fs::rename(encrypted, plain)?;
        }
        sealed = Some(sealing::seal_json(home, SEALING_CONTEXT, &secrets)?);
    }
    let manifest = Manifest { spec, mode, inherited, checksums, bases: Some(bases), sealed };
    let path = folder.join(MANIFEST);
    fs::write(&path, versioned::to_json(FORMAT, &manifest)?)?;
    Ok(fs::set_permissions(path, Permissions::from_mode(0o400))?)
}

/// Reads a folder that [`write`] made, and checks each of its files. Blocks.
pub fn read<S: SavedState>(home: &Home, folder: &Path) -> Result<Paused<S>> {
    let folder = path::absolute(folder)?;
    let Manifest { spec, mode, mut inherited, checksums, bases, sealed } =
        read_manifest::<S>(&folder)?;
    let names = guest_files(&spec, mode);
    for name in names.iter().chain(bases.is_none().then_some(&IMAGE)) {
        ensure!(folder.join(name).is_file(), "the folder's {name} file is missing");
    }

    let mut copies = None;
    if let Some(sealed) = sealed {
        let Secrets { values, file_key } = sealing::unseal_json(home, SEALING_CONTEXT, &sealed)
            .context(
                "the sandbox has held a secret, and needs the key of the home that paused it",
            )?;
        *inherited.secret_values() = values;
        let plain = copies.insert(home.create_run_dir()?).path();
        for name in names {
            encryption::decrypt(&file_key, name, &folder.join(name), &plain.join(name))
                .with_context(|| format!("cannot decrypt its {name} file"))?;
        }
    } else if !inherited.secret_values().is_empty() {
        // In the oldest format such files are plain, and closed to the user that a VMM runs as.
        let plain = copies.insert(home.create_run_dir()?).path();
        for name in names {
            let file = File::open(folder.join(name))?;
            copy(&file, file.metadata()?.len(), &plain.join(name))?;
        }
    }

    let bases = match bases {
        Some(bases) => bases.find(home, &folder).context("the folder is damaged")?,
        None => BasePaths { image: folder.join(IMAGE), memory: None },
    };
    let paused = Paused { folder, bases, copies, spec, mode, inherited };
    verify(&paused.snapshot(), &checksums)?;
    Ok(paused)
}

/// Reads what a folder that [`write`] made has of its guest, without checking its files. It blocks.
pub fn mode_of<S: SavedState>(folder: &Path) -> Result<SaveMode> {
    Ok(read_manifest::<S>(folder)?.mode)
}

/// Returns the bases that the guest in `folder` needs. A folder with no manifest needs none. It blocks.
pub fn bases_of(folder: &Path) -> Result<Option<Bases>> {
    #[derive(Deserialize)]
    struct OnlyBases {
        bases: Option<Bases>,
    }
    let path = folder.join(MANIFEST);
    let json = match fs::read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        json => json?,
    };
    let read = versioned::format_of(FORMAT, &json)
        .and_then(|_| Ok(serde_json::from_slice::<OnlyBases>(&json)?));
    Ok(read.with_context(|| format!("cannot read {}", path.display()))?.bases)
}

fn read_manifest<S: SavedState>(folder: &Path) -> Result<Manifest<S>> {
    let json = fs::read(folder.join(MANIFEST)).with_context(|| {
        format!("the folder is not a paused sandbox: cannot read its {MANIFEST}")
    })?;
    let unusable = || format!("the folder's {MANIFEST} is damaged or too new");
    let format = versioned::format_of(FORMAT, &json).with_context(unusable)?;
    ensure!(format >= OLDEST_FORMAT, "the folder has format {format}, which no release wrote");
    serde_json::from_slice(&json).with_context(unusable)
}

/// Checks that each of the snapshot's files has the checksum that the manifest gives.
fn verify(snapshot: &Snapshot, checksums: &BTreeMap<String, u32>) -> Result<()> {
    for (name, expected) in checksums {
        let found = match name.as_str() {
            IMAGE => checksum::of_image(&snapshot.image),
            name => checksum::of_file(&snapshot.folder.join(name)),
        };
        ensure!(
            found.with_context(|| format!("cannot read its {name} file"))? == *expected,
            "the folder is damaged: its {name} file has changed since it was written; \
             restore the folder from a backup"
        );
    }
    Ok(())
}
