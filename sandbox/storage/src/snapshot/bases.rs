//! Keeps the files that a daemon's saved sandboxes share, each once and under its digest.
//!
//! A saved guest holds only what differs from its template. Its bases are the template's image and the
//! memory of the template's snapshot. Both outlive the template here, as hard links wherever possible,
//! until no saved guest names them.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use bellglass_core::Home;
use serde::{Deserialize, Serialize};

use super::digest::{Algorithm, Digest};
use super::layout::{BASE, IMAGE, link_or_copy};

/// The name of the store for the images that belong to no project. No project can have it.
const OPERATORS: &str = ".operator";

/// How long the operator's store keeps an image that nothing needs. One from a cache on another file
/// system would otherwise be copied again at the next pause.
const UNUSED_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

/// The place in which a saved guest's bases are kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BaseStore {
    /// They are in the guest's own folder, which then needs nothing else.
    OwnFolder,
    /// They are in the daemon's store for this project, and count as its use of the disk.
    Project(String),
    /// The memory is in this project's store, since a project's choice of size makes a new one. The
    /// image is a built-in template's or the command line's, and is in the operator's store.
    ProjectAndOperator(String),
}

impl BaseStore {
    /// Returns the daemon's folder for the base `name`, which is [`IMAGE`] or [`BASE`].
    /// Returns `None` if the bases are in the guest's own folder.
    fn folder(&self, home: &Home, name: &str) -> Option<PathBuf> {
        match self {
            Self::OwnFolder => None,
            Self::ProjectAndOperator(_) if name == IMAGE => Some(home.bases().join(OPERATORS)),
            Self::Project(project) | Self::ProjectAndOperator(project) => folder_of(home, project),
        }
    }
}

/// Returns the folder of a project's store.
pub fn folder_of(home: &Home, project: &str) -> Option<PathBuf> {
    Some(home.bases().join(Path::new(project).file_name()?))
}

/// The bases of one saved guest, as its manifest names them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Bases {
    store: BaseStore,
    image: Digest,
    /// The memory that the guest's own is a layer over. Without one, the guest's own is whole.
    memory: Option<Digest>,
}

/// The paths of a saved guest's bases.
pub struct BasePaths {
    pub image: PathBuf,
    pub memory: Option<PathBuf>,
}

/// A lock that keeps [`collect`] from removing any base.
pub struct Hold {
    _folder: File,
}

impl Hold {
    /// Waits for a collection to end, and holds off the next. It blocks.
    pub fn take(home: &Home) -> io::Result<Self> {
        home.make_folder(&home.bases())?;
        let folder = File::open(home.bases())?;
        folder.lock_shared().map(|()| Self { _folder: folder })
    }
}

impl Bases {
    /// Puts an image and any memory in `store`, for the guest that is being saved in `folder`. The
    /// caller has a [`Hold`] until that folder has its final name. It blocks.
    pub fn keep(
        home: &Home,
        store: BaseStore,
        folder: &Path,
        image: &File,
        memory: Option<&File>,
    ) -> Result<Self> {
        let keep = |file: &File, name: &str, algorithm| {
            let digest = Digest::of(home, file, algorithm)?;
            let kept = match store.folder(home, name) {
                Some(shared) => add(home, &shared, file, &digest, algorithm)?,
                None => {
                    link_or_copy(file, &folder.join(name))?;
                    folder.join(name)
                }
            };
            digest.remember_for(home, &File::open(kept)?)?;
            anyhow::Ok(digest)
        };
        let image =
            keep(image, IMAGE, Algorithm::Plain).context("cannot keep the guest's image")?;
        let memory = memory.map(|memory| keep(memory, BASE, Algorithm::Sparse)).transpose();
        let memory = memory.context("cannot keep the memory of the guest's template")?;
        Ok(Self { store, image, memory })
    }

    /// Finds the bases of the guest in `folder`, and checks that each has its digest. It blocks.
    pub fn find(&self, home: &Home, folder: &Path) -> Result<BasePaths> {
        let find = |digest: &Digest, name: &str, algorithm| {
            let path = self.path_of(home, name, digest).unwrap_or_else(|| folder.join(name));
            let file = File::open(&path).with_context(|| {
                format!("its {name} file is missing; restore {} from a backup", path.display())
            })?;
            ensure!(
                Digest::of(home, &file, algorithm)? == *digest,
                "its {name} file has changed since it was written; restore {} from a backup",
                path.display()
            );
            Ok(path)
        };
        let memory = self.memory.as_ref().map(|digest| find(digest, BASE, Algorithm::Sparse));
        let image = find(&self.image, IMAGE, Algorithm::Plain)?;
        Ok(BasePaths { image, memory: memory.transpose()? })
    }

    /// Returns the paths of these bases in the daemon's stores.
    pub fn stored_paths(&self, home: &Home) -> impl Iterator<Item = PathBuf> {
        let memory = self.memory.as_ref().and_then(|digest| self.path_of(home, BASE, digest));
        self.path_of(home, IMAGE, &self.image).into_iter().chain(memory)
    }

    fn path_of(&self, home: &Home, name: &str, digest: &Digest) -> Option<PathBuf> {
        Some(self.store.folder(home, name)?.join(digest.to_string()))
    }
}

/// Puts `file` in the store at `folder` unless that has it whole, and returns its path there.
fn add(
    home: &Home,
    folder: &Path,
    file: &File,
    digest: &Digest,
    algorithm: Algorithm,
) -> Result<PathBuf> {
    let path = folder.join(digest.to_string());
    let present = File::open(&path).and_then(|present| Digest::of(home, &present, algorithm));
    if present.ok().as_ref() != Some(digest) {
        home.make_folder(folder)?;
        let scratch = home.create_run_dir()?;
        let partial = scratch.path().join(BASE);
        link_or_copy(file, &partial)?;
        File::open(&partial)?.sync_all()?;
        fs::rename(partial, &path)?;
    }
    // Another save may have added the file a moment ago, and not have synced its name yet.
    File::open(folder)?.sync_all()?;
    Ok(path)
}

/// Removes the bases that no saved guest names. `needed` lists each guest's, and is read only until all
/// bases have been named. If it fails, nothing is removed. It blocks, but not for a save under way.
pub fn collect(home: &Home, needed: impl Iterator<Item = Result<Bases>>) -> Result<()> {
    let root = match File::open(home.bases()) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        root => root?,
    };
    if root.try_lock().is_err() {
        return Ok(());
    }
    let mut unused = HashSet::new();
    let mut kept = HashSet::new();
    for store in fs::read_dir(home.bases())? {
        let store = store?;
        for base in fs::read_dir(store.path())? {
            let base = base?;
            // A file's `ctime` is when it was last linked to.
            let linked = Duration::from_secs(base.metadata()?.ctime().unsigned_abs());
            let is_recent = UNIX_EPOCH.elapsed()?.saturating_sub(linked) < UNUSED_LIFE;
            if !(is_recent && store.file_name() == OPERATORS) {
                unused.insert(base.path());
            }
            kept.insert(base.file_name());
        }
    }
    let mut needed = needed;
    while !unused.is_empty()
        && let Some(bases) = needed.next()
    {
        for path in bases?.stored_paths(home) {
            unused.remove(&path);
        }
    }
    for path in unused {
        fs::remove_file(path)?;
    }
    // The notes of the bases that have just gone are removed at the next collection.
    for note in fs::read_dir(home.digests()).into_iter().flatten().flatten() {
        if fs::read_link(note.path()).is_ok_and(|digest| !kept.contains(digest.as_os_str())) {
            fs::remove_file(note.path())?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    /// Returns a home, and the bases of a guest whose template has been deleted since it was saved.
    fn saved(store: BaseStore) -> (tempfile::TempDir, Home, Bases) {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let [image, memory] = ["image", "memory"].map(|name| {
            fs::write(scratch.path().join(name), name).unwrap();
            File::open(scratch.path().join(name)).unwrap()
        });
        fs::remove_file(scratch.path().join("memory")).unwrap();
        let _hold = Hold::take(&home).unwrap();
        let bases = Bases::keep(&home, store, scratch.path(), &image, Some(&memory)).unwrap();
        fs::remove_file(scratch.path().join("image")).unwrap();
        (scratch, home, bases)
    }

    fn of_a_project() -> BaseStore {
        BaseStore::Project("ours".into())
    }

    fn of_the_operator() -> BaseStore {
        BaseStore::ProjectAndOperator("ours".into())
    }

    #[test]
    fn bases_outlive_their_template_in_every_store_and_a_change_is_noticed() {
        for store in [BaseStore::OwnFolder, of_the_operator(), of_a_project()] {
            let (scratch, home, bases) = saved(store);
            let paths = bases.find(&home, scratch.path()).unwrap();
            assert_eq!(fs::read(&paths.image).unwrap(), b"image");
            assert_eq!(fs::read(paths.memory.unwrap()).unwrap(), b"memory");

            fs::write(paths.image, "another").unwrap();
            let error = bases.find(&home, scratch.path()).err().unwrap();
            assert!(error.to_string().contains("template file has changed"), "{error}");
        }
    }

    #[test]
    fn a_base_is_collected_only_when_it_is_sure_that_nothing_needs_it() {
        let (scratch, home, bases) = saved(of_a_project());
        collect(&home, [Ok(bases.clone())].into_iter()).unwrap();
        collect(&home, [Err(anyhow!("unreadable"))].into_iter()).unwrap_err();
        let hold = Hold::take(&home).unwrap();
        collect(&home, [].into_iter()).unwrap();
        bases.find(&home, scratch.path()).unwrap();

        drop(hold);
        collect(&home, [].into_iter()).unwrap();
        assert_eq!(bases.stored_paths(&home).filter(|path| path.exists()).count(), 0);
        collect(&home, [].into_iter()).unwrap();
        assert_eq!(fs::read_dir(home.digests()).unwrap().count(), 0);
    }

    #[test]
    fn only_the_operators_image_is_kept_for_a_while_after_its_last_use() {
        let (_scratch, home, bases) = saved(of_the_operator());
        collect(&home, [].into_iter()).unwrap();
        let are_kept = Vec::from_iter(bases.stored_paths(&home).map(|path| path.exists()));
        assert_eq!(are_kept, [true, false]);
    }
}
