//! Serves file operations. Each has a process of its own, which takes over the connection.
//!
//! That process may block on a slow disk, take another user's ids, or be killed for want of
//! memory, and the agent goes on.

mod changes;
mod host;
mod watch;
mod write;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, chown};
use std::path::Path;

use bellglass_protocol::{
    Decoder, Entry, Event, Failure, FailureKind, FileOperation, FileRequest, Kind, MAX_CHUNK, Piece,
};
use bellglass_tree::{Existing, Packer, Unpacker, describe, names};
use rustix::fs::CWD;

use self::host::HostConnection;
use crate::error::excerpt;
use crate::sys;
use crate::user::User;

/// Serves one request in the forked process, and exits. `inbox` holds what came after the request.
pub fn serve(request: &FileRequest, stream: OwnedFd, inbox: Decoder) -> ! {
    if let Ok(mut host) = HostConnection::take_over(stream, inbox) {
        let last = match carry_out(request, &mut host) {
            Ok(()) => Event::Done,
            Err(error) => failure(error),
        };
        host.finish(&last);
    }
    sys::exit_child()
}

fn failure(error: io::Error) -> Event {
    let kind = match error.kind() {
        ErrorKind::NotFound => FailureKind::NoSuchFile,
        ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty => FailureKind::FileExists,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => FailureKind::Denied,
        ErrorKind::IsADirectory | ErrorKind::NotADirectory => FailureKind::WrongFileType,
        ErrorKind::StorageFull => FailureKind::DiskFull,
        _ => FailureKind::System,
    };
    Event::Failed(Failure::new(kind, excerpt(error.to_string().as_bytes())))
}

fn carry_out(request: &FileRequest, host: &mut HostConnection) -> io::Result<()> {
    let absolute = |path| Path::new("/").join(OsStr::from_bytes(path));
    let path = &absolute(&request.path);
    if let Some(user) = resolve(request.user.as_deref())? {
        user.assume()?;
    }
    let owner = |owner: &Option<String>| {
        io::Result::Ok(resolve(owner.as_deref())?.map(|user| (user.uid, user.gid)))
    };
    match &request.operation {
        FileOperation::Read { offset } => read(path, *offset, host),
        FileOperation::Write => write::write(path, host),
        FileOperation::List => list(path, host),
        FileOperation::Stat => {
            let name = path.file_name().unwrap_or_default().as_bytes().to_vec();
            let entry = Entry { name, ..describe(CWD, path.as_os_str().as_bytes())? };
            host.send_piece(Piece::Entry(entry.into()))
        }
        FileOperation::MakeFolder { .. } if path.is_dir() => Ok(()),
        FileOperation::MakeFolder { owner: name } => {
            let owner = owner(name)?;
            fs::create_dir_all(path)?;
            match owner {
                Some((uid, gid)) => chown(path, Some(uid), Some(gid)),
                None => Ok(()),
            }
        }
        FileOperation::Move { to } => {
            path.symlink_metadata()?;
            fs::rename(path, with_parents(&absolute(to))?)
        }
        FileOperation::Remove { recursive } => match path.symlink_metadata()?.is_dir() {
            true if *recursive => fs::remove_dir_all(path),
            true => fs::remove_dir(path),
            false => fs::remove_file(path),
        },
        FileOperation::Watch { recursive } => watch::watch(path, *recursive, host),
        FileOperation::Pack => {
            Packer::pack(path, &|_, _| true, &mut |piece| host.send_piece(piece))
        }
        FileOperation::PackWithin { max_size } => {
            Packer::pack_within(path, *max_size, &mut |piece| host.send_piece(piece))
        }
        FileOperation::Unpack { owner: name } => unpack(path, owner(name)?, host),
        FileOperation::Changes => changes::send(host),
    }
}

fn resolve(user: Option<&str>) -> io::Result<Option<User>> {
    user.map(User::resolve).transpose().map_err(io::Error::other)
}

/// Makes the missing parents of `path`, and gives it back.
fn with_parents(path: &Path) -> io::Result<&Path> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    Ok(path)
}

/// Opens a file only if it is a regular one. A pipe or a device might never end, or never open.
fn open_regular(options: &mut fs::OpenOptions, path: &Path) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    Err(io::Error::new(ErrorKind::IsADirectory, "the path is not a regular file"))
}

fn read(path: &Path, mut offset: u64, host: &mut HostConnection) -> io::Result<()> {
    let file = open_regular(File::options().read(true), path)?;
    let mut buffer = vec![0; MAX_CHUNK];
    while let len @ 1.. = file.read_at(&mut buffer, offset)? {
        host.send_piece(Piece::Data { offset, bytes: buffer[..len].to_vec() })?;
        offset += len as u64;
    }
    Ok(())
}

fn list(path: &Path, host: &mut HostConnection) -> io::Result<()> {
    let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
    for name in names(folder.as_fd())? {
        match describe(folder.as_fd(), &name?) {
            // The entry has gone since the folder was listed.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entry => host.send_piece(Piece::Entry(entry?.into()))?,
        }
    }
    Ok(())
}

fn unpack(path: &Path, owner: Option<(u32, u32)>, host: &mut HostConnection) -> io::Result<()> {
    let Piece::Entry(mut first) = host.receive()? else {
        return Err(io::Error::other("a tree must start with an entry"));
    };
    let mut unpacker;
    if first.kind == Kind::Folder && path.is_dir() {
        unpacker = Unpacker::merging_into(File::open(path)?.into(), owner)?;
    } else {
        let names_a_folder = path.is_dir() || path.as_os_str().as_bytes().ends_with(b"/");
        let folder = match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) if first.kind == Kind::Folder || !names_a_folder => {
                first.name = name.as_bytes().to_vec();
                parent
            }
            _ => path,
        };
        fs::create_dir_all(folder)?;
        unpacker = Unpacker::new(File::open(folder)?.into(), Existing::Merge, owner);
        unpacker.push(Piece::Entry(first))?;
    }
    loop {
        let piece = host.receive()?;
        let is_last = piece == Piece::End;
        unpacker.push(piece)?;
        if is_last {
            return Ok(());
        }
    }
}
