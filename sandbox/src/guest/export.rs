//! Takes a tree from a guest, which may be hostile, and puts it on the host whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellglass_protocol::{Entry, Kind, Piece};
use bellglass_tree::{Existing, Unpacker, is_name};
use rustix::fs::{Access, access};
use tempfile::TempDir;

use crate::Size;
use crate::text::path_text;

/// The tree's name while it is staged.
const STAGED: &str = "output";

#[derive(Clone, Copy, Debug)]
pub struct ExportLimits {
    /// For the sizes of all files together, holes included.
    pub size: Size,
    pub entries: u64,
}

impl Default for ExportLimits {
    fn default() -> Self {
        Self { size: Size(1 << 30), entries: 100_000 }
    }
}

/// A place on the host that is free, a file to replace, or an empty folder.
#[derive(Clone, Debug)]
pub struct Destination {
    path: PathBuf,
    /// It is a folder already, or was named with a slash at its end.
    is_folder: bool,
}

impl Destination {
    /// The path is the caller's own, so links in it are followed, now.
    pub fn new(given: &Path) -> Result<Self> {
        Self::check(given).with_context(|| format!("cannot put an output at {}", given.display()))
    }

    fn check(given: &Path) -> Result<Self> {
        let (path, is_folder) = match given.canonicalize() {
            Ok(path) if path.is_file() => (path, false),
            Ok(path) if path.is_dir() => {
                ensure!(
                    path.read_dir()?.next().is_none(),
                    "it is not empty; remove it, or name a new folder"
                );
                (path, true)
            }
            Ok(_) => bail!("it is neither a file nor a folder"),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let path = path::absolute(given)?;
                let (parent, name) =
                    path.parent().zip(path.file_name()).context("it has no name")?;
                let parent = parent.canonicalize().context("its parent folder")?;
                (parent.join(name), given.as_os_str().as_bytes().ends_with(b"/"))
            }
            Err(error) => return Err(error.into()),
        };
        let destination = Self { path, is_folder };
        access(destination.parent(), Access::WRITE_OK).context("its parent folder")?;
        Ok(destination)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn parent(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

/// A whole output, beside its destination. Dropping it removes it.
#[derive(Debug)]
pub struct Staged {
    folder: TempDir,
    destination: Destination,
}

impl Staged {
    pub fn publish(self) -> Result<()> {
        let path = &self.destination.path;
        fs::rename(self.folder.path().join(STAGED), path)
            .with_context(|| format!("cannot put the output at {}", path.display()))
    }
}

/// Lets through only files, folders, and links that stay inside the tree, within its limits.
pub struct Screen {
    unpacker: Unpacker,
    staged: Staged,
    limits: ExportLimits,
    size: u64,
    entries: u64,
    folders: Vec<Vec<u8>>,
}

impl Screen {
    pub fn new(destination: Destination, limits: ExportLimits) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix(".bellglass-partial.")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(destination.parent())?;
        let unpacker = Unpacker::new(File::open(&folder)?.into(), Existing::Refuse, None);
        let staged = Staged { folder, destination };
        Ok(Self { unpacker, staged, limits, size: 0, entries: 0, folders: Vec::new() })
    }

    pub fn push(&mut self, mut piece: Piece) -> Result<()> {
        match &mut piece {
            Piece::Entry(entry) => {
                let admitted = self.admit(entry);
                admitted.with_context(|| {
                    path_text(
                        &[&self.folders[..], std::slice::from_ref(&entry.name)]
                            .concat()
                            .join(&b'/'),
                    )
                })?;
                if entry.kind == Kind::Folder {
                    self.folders.push(entry.name.clone());
                }
                if self.entries == 1 {
                    self.place_first(entry)?;
                }
            }
            Piece::Leave => drop(self.folders.pop()),
            Piece::Data { .. } | Piece::End => {}
        }
        Ok(self.unpacker.push(piece)?)
    }

    pub fn finish(self) -> Staged {
        self.staged
    }

    fn admit(&mut self, Entry { kind, attributes, .. }: &mut Entry) -> Result<()> {
        let ExportLimits { size, entries } = self.limits;
        self.entries += 1;
        ensure!(
            self.entries <= entries,
            "the output is over its entry limit of {entries} (--max-export-entries)"
        );
        // No setuid, setgid or sticky bit, and nobody else may write. We must be able to clean up.
        attributes.mode &= 0o755;
        match kind {
            Kind::Folder => attributes.mode |= 0o700,
            Kind::File { size: more } => {
                attributes.mode |= 0o400;
                self.size = self.size.saturating_add(*more);
                ensure!(
                    self.size <= size.0,
                    "the output is over its size limit of {size} (--max-export-size)"
                );
            }
            Kind::Symlink { target } => ensure!(
                stays_inside(target, self.folders.len()),
                "it is a link to {}, which may lead out of the output",
                path_text(target)
            ),
            _ => bail!("only files, folders and symbolic links may leave a sandbox"),
        }
        Ok(())
    }

    /// The guest does not choose what the tree is called. A file that is bound for a folder keeps
    /// its name, inside that folder.
    fn place_first(&mut self, entry: &mut Entry) -> Result<()> {
        if entry.kind == Kind::Folder || !self.staged.destination.is_folder {
            entry.name = STAGED.into();
            return Ok(());
        }
        ensure!(is_name(&entry.name), "{} is not a name", path_text(&entry.name));
        let folder = self.staged.folder.path().join(STAGED);
        fs::create_dir(&folder)?;
        self.unpacker = Unpacker::new(File::open(folder)?.into(), Existing::Refuse, None);
        Ok(())
    }
}

/// Whether a link inside `depth` of the tree's folders must lead to somewhere in the tree.
///
/// It may climb only at its start, through real folders. After a name, which may be another link,
/// `..` could lead anywhere.
fn stays_inside(target: &[u8], depth: usize) -> bool {
    let names = Vec::from_iter(
        target.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")),
    );
    let climbs = names.iter().take_while(|name| **name == b"..").count();
    !target.starts_with(b"/") && climbs < depth && !names[climbs..].contains(&&b".."[..])
}
