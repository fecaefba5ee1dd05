//! A listening Unix socket that never blocks.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SocketFlags;

use crate::report::logger::throttled;

pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0:?}: the path exists; remove it or choose another")]
    Exists(PathBuf),
    #[error("cannot listen on {0:?}: {1}")]
    Bind(PathBuf, io::Error),
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self, Error> {
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse => Error::Exists(path.into()),
            _ => Error::Bind(path.into(), error),
        };
        if path.as_os_str().is_empty() {
            // The kernel would make up an abstract name.
            return Err(failed(io::Error::other("the path is empty")));
        }
        let socket = UnixListener::bind(path).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        Ok(Self { socket, path: path.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A waiting client, which does not block either.
    pub fn accept(&self) -> Option<UnixStream> {
        match rustix::net::accept_with(&self.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) => Some(socket.into()),
            Err(Errno::AGAIN) => None,
            Err(error) => {
                throttled!("cannot accept a client on {:?}: {error}", self.path);
                None
            }
        }
    }

    /// For a socket that is replaced before any guest has used it.
    pub fn remove(&self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
