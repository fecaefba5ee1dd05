//! A listening Unix socket that never blocks. The API, the vsock device and the socket NIC use it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use rustix::net::SocketFlags;

use crate::report::logger::throttled;

/// A non-blocking Unix listener, with the path that it is bound to.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

/// The ways in which binding a socket can fail.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0:?}: the path exists; remove it or choose another")]
    Exists(PathBuf),
    #[error("cannot listen on {0:?}: {1}")]
    Bind(PathBuf, io::Error),
}

impl Listener {
    /// Creates the socket at `path`, which must not exist yet.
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

    /// Returns the path that the socket is bound to.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Accepts a waiting client, if there is one. The client's socket does not block either.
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

    /// Removes the socket's file. This is for a socket that is replaced or given up before any
    /// guest has used it.
    pub fn remove(&self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
