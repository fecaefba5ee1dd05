//! Joins a connection of the host's to a TCP port of the guest's. Each has a process of its own.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};

use bellglass_protocol::{Event, Failure, FailureKind, MAX_CHUNK, encode};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{ioctl_fionbio, retry_on_intr};

use crate::sys;

/// Runs in the new process.
pub fn serve(port: u16, stream: OwnedFd) -> ! {
    let _ = join(port, stream.into());
    sys::exit_child()
}

fn join(port: u16, mut host: File) -> io::Result<()> {
    sys::close_all_but(host.as_fd())?;
    let server = TcpStream::connect(
        &[SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()][..],
    );
    let closed = Failure::new(FailureKind::NotFound, format!("nothing listens on port {port}"));
    let answer = if server.is_ok() { Event::Done } else { Event::Failed(closed) };
    host.write_all(&encode(&answer).map_err(io::Error::other)?)?;
    if let Ok(server) = server {
        server.set_nodelay(true)?;
        server.set_nonblocking(true)?;
        relay(&host, &server)?;
        let _ = server.shutdown(Shutdown::Both);
    }
    // Closing with input unread could lose what the host has yet to read.
    rustix::net::shutdown(&host, rustix::net::Shutdown::Write)?;
    ioctl_fionbio(&host, false)?;
    io::copy(&mut host, &mut io::sink()).map(drop)
}

/// Returns when either side has closed, and all that it sent has been passed on.
fn relay(mut host: &File, mut server: &TcpStream) -> io::Result<()> {
    let (mut inward, mut outward) = (Lane::default(), Lane::default());
    loop {
        // An end with nothing to wait for is left out, or its hang-up would wake us for ever.
        let ends = [(host.as_fd(), &inward, &outward), (server.as_fd(), &outward, &inward)];
        let mut fds = Vec::from_iter(ends.into_iter().filter_map(|(fd, from, to)| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, from.waiting.is_empty());
            flags.set(PollFlags::OUT, !to.waiting.is_empty());
            (!flags.is_empty()).then(|| PollFd::from_borrowed_fd(fd, flags))
        }));
        retry_on_intr(|| poll(&mut fds, None))?;
        if !inward.take(&mut host) || !outward.take(&mut server) {
            return Ok(());
        }
        // A server may answer and close before it has read all, and its answer must get through.
        if inward.give(&mut server).is_err() {
            inward.waiting.clear();
        }
        outward.give(&mut host)?;
    }
}

/// One direction. It reads no more until it has written all that it has.
#[derive(Default)]
struct Lane {
    waiting: Vec<u8>,
}

impl Lane {
    /// Says whether `source` is still open.
    fn take(&mut self, source: &mut impl Read) -> bool {
        if !self.waiting.is_empty() {
            return true;
        }
        let mut buffer = [0; MAX_CHUNK];
        match source.read(&mut buffer) {
            Ok(len) => self.waiting.extend(&buffer[..len]),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        !self.waiting.is_empty()
    }

    fn give(&mut self, sink: &mut impl Write) -> io::Result<()> {
        while !self.waiting.is_empty() {
            match sink.write(&self.waiting) {
                Ok(len) => drop(self.waiting.drain(..len)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
