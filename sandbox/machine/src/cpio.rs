//! Writes the uncompressed "newc" archives that Linux takes as an initrd.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const HEADER_LEN: usize = 110;

const FOLDER: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;

/// Every entry belongs to root, and missing parent folders are added.
pub struct Archive<W> {
    out: W,
    folders: HashSet<PathBuf>,
    alignment: usize,
}

impl<W: Write> Archive<W> {
    /// Starts an archive.
    pub fn new(out: W) -> Self {
        Self { out, folders: HashSet::new(), alignment: 4 }
    }

    /// Starts an archive whose first file is on a page boundary, where our kernel need not copy it.
    pub fn with_first_file_in_place(out: W) -> Self {
        Self { alignment: 4096, ..Self::new(out) }
    }

    /// Adds a folder.
    pub fn folder(&mut self, path: impl AsRef<Path>, mode: u32) -> io::Result<()> {
        if self.folders.insert(path.as_ref().to_owned()) {
            self.entry(path.as_ref(), FOLDER | mode, 0, io::empty())?;
        }
        Ok(())
    }

    /// Adds a regular file.
    pub fn file(&mut self, path: impl AsRef<Path>, mode: u32, contents: &[u8]) -> io::Result<()> {
        self.entry(path.as_ref(), FILE | mode, contents.len() as u64, contents)
    }

    /// Adds a copy of `source` that everyone may read, and run if its owner may.
    pub fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> io::Result<()> {
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot copy {}: {error}", source.display()))
        };
        let metadata = fs::metadata(source).map_err(named)?;
        let mode = if metadata.permissions().mode() & 0o100 == 0 { 0o644 } else { 0o755 };
        let contents = File::open(source).map_err(named)?;
        self.entry(path.as_ref(), FILE | mode, metadata.len(), contents).map_err(named)
    }

    /// Adds a symbolic link.
    pub fn symlink(&mut self, path: impl AsRef<Path>, target: &str) -> io::Result<()> {
        self.entry(path.as_ref(), SYMLINK | 0o777, target.len() as u64, target.as_bytes())
    }

    /// Ends the archive, and returns what it was written to.
    pub fn finish(mut self) -> io::Result<W> {
        self.entry(Path::new("TRAILER!!!"), 0, 0, io::empty())?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn entry(&mut self, path: &Path, mode: u32, len: u64, contents: impl Read) -> io::Result<()> {
        if let Some(parent) = path.parent().filter(|parent| parent.file_name().is_some()) {
            self.folder(parent, 0o755)?;
        }
        if len > u32::MAX.into() {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let name = path.strip_prefix("/").unwrap_or(path).as_os_str().as_bytes();
        // A name may end in any number of NULs.
        let name_len = match std::mem::replace(&mut self.alignment, 4) {
            4 => name.len() + 1,
            alignment => (HEADER_LEN + name.len() + 1).next_multiple_of(alignment) - HEADER_LEN,
        };
        // Inode, mode, owner, group, links, time, length, four device numbers, name, checksum.
        let fields = [0, mode.into(), 0, 0, 1, 0, len, 0, 0, 0, 0, name_len as u64, 0];
        let mut header = b"070701".to_vec();
        header.extend(fields.iter().flat_map(|field| format!("{field:08x}").into_bytes()));
        header.extend(name);
        header.resize((HEADER_LEN + name_len).next_multiple_of(4), 0);
        self.out.write_all(&header)?;

        if io::copy(&mut contents.take(len), &mut self.out)? < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        io::copy(&mut io::repeat(0).take(len.next_multiple_of(4) - len), &mut self.out)?;
        Ok(())
    }
}
