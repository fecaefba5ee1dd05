//! Lays out the state folder, in which bellglass keeps templates, snapshots, logs and keys. The
//! other crates get their paths from a [`Home`].

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellglass_audit::{PublicKey, SandboxId, SigningKey, Store};
use tempfile::NamedTempFile;

use crate::run_dir::{self, RunDir};

/// The version of the state folder's layout.
const FORMAT: &str = "1";

/// The state folder, `BELLGLASS_HOME`.
#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
    /// Whether its sandboxes outlive this process.
    is_detached: bool,
}

impl Home {
    /// Opens the state folder that the environment names.
    pub fn from_env() -> Result<Self> {
        Self::open(&Self::named_by_env()?.root)
    }

    /// Returns the home that the environment names, without touching the disk.
    fn named_by_env() -> Result<Self> {
        Ok(Self {
            root: locate("BELLGLASS_HOME", "XDG_DATA_HOME", ".local/share")?,
            is_detached: false,
        })
    }

    /// Opens the state folder at `root`. Creates the folder if need be, and removes what killed
    /// sandboxes left in it.
    pub fn open(root: &Path) -> Result<Self> {
        let home = Self { root: path::absolute(root)?, is_detached: false };
        home.prepare().with_context(|| {
            format!("cannot use {} for state (BELLGLASS_HOME names another folder)", root.display())
        })?;
        Ok(home)
    }

    /// Returns the path of the state folder itself.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the folder that holds a [`RunDir`] for each live sandbox and each piece of work in
    /// progress.
    pub fn runs(&self) -> PathBuf {
        self.root.join("run")
    }

    /// Makes a folder in [`Home::runs`] that is removed when its owner ends.
    pub fn create_run_dir(&self) -> io::Result<RunDir> {
        RunDir::create_in(&self.runs())
    }

    /// Returns a home whose sandboxes outlive this process. If the daemon is killed, its VMMs and
    /// their logs then wait for the next daemon.
    pub fn detached(self) -> Self {
        Self { is_detached: true, ..self }
    }

    /// Returns whether this home's VMMs outlive the process that starts them.
    pub fn is_detached(&self) -> bool {
        self.is_detached
    }

    /// Returns the folder of the VMMs' jails. A detached home's jails are out of a sweep's reach.
    pub fn jails(&self) -> PathBuf {
        if self.is_detached { self.daemon().join("jails") } else { self.runs() }
    }

    /// Returns the folder of the initrds that hold the guest agent.
    pub fn initrds(&self) -> PathBuf {
        self.root.join("agent-initrds")
    }

    /// Returns the folder of cached snapshots.
    pub fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    /// Returns the folder of the daemon's own state. This folder and the next six are not made by
    /// [`Home::open`], but by the code that first writes to them.
    pub fn daemon(&self) -> PathBuf {
        self.root.join("serve")
    }

    /// Returns the folder of the files that the daemon's saved sandboxes share with their templates.
    pub fn bases(&self) -> PathBuf {
        self.daemon().join("bases")
    }

    /// Returns the folder that remembers those files' digests.
    pub fn digests(&self) -> PathBuf {
        self.root.join("digests")
    }

    /// Returns the folder of the templates' names.
    pub fn templates(&self) -> PathBuf {
        self.root.join("templates")
    }

    /// Returns the folder of the templates' builds, which are called generations.
    pub fn generations(&self) -> PathBuf {
        self.root.join("generations")
    }

    /// Returns the folder of downloaded image layers.
    pub fn layers(&self) -> PathBuf {
        self.root.join("layers")
    }

    /// Returns the folder of the step cache of a project's builds, or else of the operator's.
    pub fn step_cache(&self, project: Option<&str>) -> PathBuf {
        match project {
            Some(project) => self.daemon().join("step-caches").join(project),
            None => self.root.join("step-cache"),
        }
    }

    /// Returns the path of the key that the step caches' names and contents are derived from.
    pub fn step_cache_key(&self) -> PathBuf {
        self.keys().join("step-cache.key")
    }

    /// Returns the folder of blank disks of other sizes than the usual one.
    pub fn blank_disks(&self) -> PathBuf {
        self.root.join("blank-disks")
    }

    /// Returns the store of every sandbox's audit log.
    pub fn audit_logs(&self) -> Result<Store> {
        let store = Store::open(&self.root.join("audit"), &self.audit_key())?;
        let store = store.with_bookmarks(self.daemon().join("otlp"));
        Ok(if self.is_detached { store.for_daemon() } else { store })
    }

    /// Returns the path of one audit log without opening the store, for a reader that must not end
    /// any log.
    pub fn audit_log(&self, log: SandboxId) -> PathBuf {
        Store::path_in(&self.root.join("audit"), log)
    }

    /// Returns the key that signs this installation's logs, if there is one yet. Nothing is
    /// created.
    pub fn existing_audit_key() -> Result<Option<PublicKey>> {
        let Ok(home) = Self::named_by_env() else { return Ok(None) };
        let path = home.audit_key();
        if !path.exists() {
            return Ok(None);
        }
        Ok(Some(SigningKey::open(&path)?.public()))
    }

    fn audit_key(&self) -> PathBuf {
        self.keys().join("audit.pem")
    }

    /// Returns the path of the key of the certificate authority that guests trust when their TLS is
    /// inspected.
    pub fn authority_key(&self) -> PathBuf {
        self.keys().join("authority.pem")
    }

    /// Returns the path of the key that [`crate::sealing`] encrypts stored secrets with.
    pub fn secrets_key(&self) -> PathBuf {
        self.keys().join("secrets.key")
    }

    fn keys(&self) -> PathBuf {
        self.root.join("keys")
    }

    /// Makes `folder` and its missing parents, closed to other users.
    pub fn make_folder(&self, folder: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)
    }

    /// Writes a file so that a reader sees all of it or none.
    pub fn write(&self, path: &Path, contents: &[u8]) -> Result<()> {
        // A run folder is swept away if we are killed before the rename.
        let staging = self.create_run_dir()?;
        let mut file = NamedTempFile::new_in(staging.path())?;
        file.write_all(contents)?;
        // The folder keeps others out. A jailed VMM is shown the file itself, as another user.
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    }

    /// Checks the folder's format, makes the standard subfolders, and removes abandoned run
    /// folders.
    fn prepare(&self) -> Result<()> {
        let stamp = self.root.join("format");
        match fs::read_to_string(&stamp) {
            Ok(found) => ensure!(
                found.trim() == FORMAT,
                "the folder has format {:?}, but this build reads format {FORMAT}",
                found.trim()
            ),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
        for folder in [self.runs(), self.initrds(), self.snapshots()] {
            self.make_folder(&folder)?;
        }
        if !stamp.exists() {
            self.write(&stamp, format!("{FORMAT}\n").as_bytes())?;
        }
        Ok(run_dir::sweep(&self.runs())?)
    }
}

/// Returns the folder that `variable` names, or else `bellglass` in the XDG base folder that the
/// variable `xdg` names. `under_home` is that base folder's default, below the user's home.
pub fn locate(variable: &str, xdg: &str, under_home: &str) -> Result<PathBuf> {
    let read = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = read(variable) {
        return Ok(path::absolute(folder)?);
    }
    let base = read(xdg)
        .filter(|base| base.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(under_home)))
        .with_context(|| format!("this user has no home folder; set {variable}"))?;
    Ok(base.join("bellglass"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_home_is_private() {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(&scratch.path().join("new")).unwrap();
        for folder in [home.root().to_owned(), home.runs()] {
            assert_eq!(fs::metadata(folder).unwrap().permissions().mode() & 0o777, 0o700);
        }
    }

    #[test]
    fn a_home_of_another_format_is_refused() {
        let scratch = tempfile::tempdir().unwrap();
        Home::open(scratch.path()).unwrap();
        Home::open(scratch.path()).unwrap();
        fs::write(scratch.path().join("format"), "2\n").unwrap();
        let error = format!("{:#}", Home::open(scratch.path()).unwrap_err());
        assert!(error.contains("has format \"2\""), "{error}");
    }
}
