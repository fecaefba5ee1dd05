//! Takes pieces, and writes them to the disk as a tree of files, folders and symbolic links.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bellglass_protocol::{Attributes, Entry, Kind, Piece};
use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid, chownat, fchmod, fchown, futimens,
    mkdirat, openat, symlinkat, unlinkat,
};
use rustix::io::Errno;

use crate::path::{MAX_DEPTH, is_name, with_path};
use crate::unnamed;

/// What to do about a name that is taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Existing {
    /// A name that is taken is an error. No link is ever followed, so nothing outside the first
    /// folder can be reached.
    Refuse,
    /// A file is replaced, once the new one is whole. A folder, or a link to one, is added to and
    /// keeps its attributes.
    Merge,
}

/// Writes pieces to the disk. Dropping it removes the file that it was in the middle of.
pub struct Unpacker {
    base: OwnedFd,
    existing: Existing,
    owner: Option<(Uid, Gid)>,
    /// The open folders, each with the attributes that it gets when it is left.
    folders: Vec<(OwnedFd, Option<Attributes>)>,
    file: Option<OpenFile>,
    path: PathBuf,
    began: bool,
}

struct OpenFile {
    file: File,
    name: PathBuf,
    /// Whether the file has no name yet, because it is to replace the one that has `name`.
    is_replacement: bool,
    size: u64,
    written: u64,
    attributes: Attributes,
}

impl Unpacker {
    /// Makes an unpacker that puts the tree's first entry in the folder `base`.
    pub fn new(base: OwnedFd, existing: Existing, owner: Option<(u32, u32)>) -> Self {
        let owner = owner.map(|(uid, gid)| (Uid::from_raw(uid), Gid::from_raw(gid)));
        Self {
            base,
            existing,
            owner,
            folders: Vec::new(),
            file: None,
            path: PathBuf::new(),
            began: false,
        }
    }

    /// Makes an unpacker for the rest of a tree whose first entry was a folder, which `folder`
    /// stands in for.
    pub fn merging_into(folder: OwnedFd, owner: Option<(u32, u32)>) -> io::Result<Self> {
        let mut unpacker = Self::new(folder.try_clone()?, Existing::Merge, owner);
        unpacker.folders.push((folder, None));
        unpacker.path.push(".");
        unpacker.began = true;
        Ok(unpacker)
    }

    /// Writes the next piece, which may be hostile. After [`Piece::End`] has been taken, the tree
    /// is whole. An error of the kind `InvalidData` means that the pieces are no tree.
    pub fn push(&mut self, piece: Piece) -> io::Result<()> {
        self.apply(piece).map_err(|error| with_path(&self.path, error))
    }

    fn apply(&mut self, piece: Piece) -> io::Result<()> {
        let out_of_turn = || malformed("a piece of the tree came out of turn");
        if !matches!(piece, Piece::Data { .. }) {
            self.close_file()?;
        }
        match piece {
            Piece::Data { offset, bytes } => {
                let open = self.file.as_mut().ok_or_else(out_of_turn)?;
                let end = offset.saturating_add(bytes.len() as u64);
                if bytes.is_empty() || offset < open.written || end > open.size {
                    return Err(malformed("the file's data does not fit its size"));
                }
                open.written = end;
                open.file.write_all_at(&bytes, offset)
            }
            Piece::Entry(_) if self.began && self.folders.is_empty() => Err(out_of_turn()),
            Piece::Entry(entry) => self.create(*entry),
            Piece::Leave => {
                let (folder, attributes) = self.folders.pop().ok_or_else(out_of_turn)?;
                match attributes {
                    Some(attributes) => self.set_attributes(&folder, &attributes),
                    None => Ok(()),
                }
            }
            Piece::End if self.began && self.folders.is_empty() => Ok(()),
            Piece::End | Piece::Omitted { .. } | Piece::TooLarge { .. } | Piece::Abandoned(_) => {
                Err(out_of_turn())
            }
        }
    }

    fn create(&mut self, Entry { name, kind, attributes }: Entry) -> io::Result<()> {
        self.began = true;
        self.path = self.path.iter().take(self.folders.len()).collect();
        if !is_name(&name) {
            return Err(malformed("the folder has an entry whose name is not a name"));
        }
        self.path.push(OsStr::from_bytes(&name));
        let parent = self.parent();
        let merge = self.existing == Existing::Merge;
        match kind {
            Kind::File { size } => {
                let name = PathBuf::from(OsStr::from_bytes(&name));
                let (file, is_replacement) = self.open_file(&name)?;
                self.file =
                    Some(OpenFile { file, name, is_replacement, size, written: 0, attributes });
            }
            Kind::Folder if self.folders.len() == MAX_DEPTH => {
                return Err(io::Error::other(format!("the depth limit is {MAX_DEPTH} folders")));
            }
            Kind::Folder => {
                let (attributes, follow) = match mkdirat(parent, &name, Mode::RWXU) {
                    Err(Errno::EXIST) if merge => (None, OFlags::empty()),
                    made => made.map(|()| (Some(attributes), OFlags::NOFOLLOW))?,
                };
                let flags = OFlags::DIRECTORY | OFlags::CLOEXEC | follow;
                let folder = openat(parent, &name, flags, Mode::empty())?;
                self.folders.push((folder, attributes));
            }
            Kind::Symlink { target } => {
                if merge {
                    // Anything that stays in the way is reported by the next call.
                    let _ = unlinkat(parent, &name, AtFlags::empty());
                }
                symlinkat(target, parent, &name)?;
                if let Some((uid, gid)) = self.owner {
                    chownat(parent, &name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
                }
            }
            _ => return Err(io::Error::other("only files, folders and symbolic links are copied")),
        }
        Ok(())
    }

    fn parent(&self) -> BorrowedFd<'_> {
        self.folders.last().map_or(self.base.as_fd(), |(folder, _)| folder.as_fd())
    }

    /// Opens a new file for `name`, and says whether it is a replacement that has no name yet.
    fn open_file(&self, name: &Path) -> Result<(File, bool), Errno> {
        let parent = self.parent();
        let mode = Mode::RUSR | Mode::WUSR;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        match openat(parent, name, flags, mode) {
            Err(Errno::EXIST) if self.existing == Existing::Merge => {
                Ok((unnamed::create(parent, Path::new("."), mode)?, true))
            }
            created => Ok((created?.into(), false)),
        }
    }

    /// Completes the file whose data has been arriving, if there is one. Any piece but data does
    /// too.
    pub fn close_file(&mut self) -> io::Result<()> {
        let Some(open) = self.file.take() else { return Ok(()) };
        let OpenFile { mut file, name, is_replacement, size, written, attributes } = open;
        if written < size {
            file.set_len(size)?;
        }
        if is_replacement {
            let parent = self.parent();
            // The first try shows that nothing but the old file is in the way.
            match unnamed::link(&file, parent, &name) {
                Err(Errno::EXIST) => {
                    unlinkat(parent, &name, AtFlags::empty())?;
                    unnamed::link(&file, parent, &name)?;
                }
                linked => linked?,
            }
            file = unnamed::reopen(&file, parent, &name, size)?;
        }
        self.set_attributes(&file, &attributes)
    }

    /// Removes the file whose data has been arriving. A file that it was to replace stays.
    pub fn abandon_file(&mut self) -> io::Result<()> {
        match self.file.take() {
            Some(OpenFile { name, is_replacement: false, .. }) => {
                Ok(unlinkat(self.parent(), &name, AtFlags::empty())?)
            }
            _ => Ok(()),
        }
    }

    /// Gives a complete file or folder its owner, mode and time.
    fn set_attributes(&self, file: impl AsFd, attributes: &Attributes) -> io::Result<()> {
        // The owner comes first, because changing it clears the setuid bit.
        if let Some((uid, gid)) = self.owner {
            fchown(&file, Some(uid), Some(gid))?;
        }
        fchmod(&file, Mode::from_raw_mode(attributes.mode.into()))?;
        let (tv_sec, nanoseconds) = attributes.modified;
        let time = Timespec { tv_sec, tv_nsec: nanoseconds.min(999_999_999).into() };
        Ok(futimens(&file, &Timestamps { last_access: time, last_modification: time })?)
    }
}

impl Drop for Unpacker {
    fn drop(&mut self) {
        // The copy has failed already, and its caller reports that.
        let _ = self.abandon_file();
    }
}

fn malformed(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}
