//! The host's side of vsock, which is Unix sockets, used as Firecracker uses them.
//!
//! A host program connects to `path`, writes `CONNECT <port>\n` and reads `OK <port>\n`. A guest
//! that connects to host port `P` reaches the socket at `<path>_P`.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

const MAX_CONNECT_LINE_LEN: usize = 32;

/// Connects to the host's socket for `port`. Fails at once if the listener's backlog is full.
pub fn connect(path: &Path, port: u32) -> io::Result<UnixStream> {
    let mut path = path.as_os_str().to_owned();
    path.push(format!("_{port}"));
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Reads a client's `CONNECT` line and returns its guest port, or `WouldBlock` while the line is
/// incomplete. Any bytes after the line stay in the socket.
pub fn read_connect_line(mut stream: &UnixStream) -> io::Result<u32> {
    let mut line = [0; MAX_CONNECT_LINE_LEN];
    let (len, _) = rustix::net::recv(stream, &mut line, RecvFlags::PEEK)?;
    let Some(end) = line[..len].iter().position(|&byte| byte == b'\n') else {
        let can_grow = len > 0 && len < MAX_CONNECT_LINE_LEN;
        let kind = if can_grow { io::ErrorKind::WouldBlock } else { io::ErrorKind::InvalidData };
        return Err(kind.into());
    };
    stream.read_exact(&mut line[..=end])?;
    parse_connect_line(&line[..end]).ok_or(io::ErrorKind::InvalidData.into())
}

fn parse_connect_line(line: &[u8]) -> Option<u32> {
    let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
    words.next().filter(|verb| verb.eq_ignore_ascii_case("connect"))?;
    words.next()?.parse().ok()
}

/// Returns the line that tells a client that the guest has accepted it.
pub fn ok_line(host_port: u32) -> String {
    format!("OK {host_port}\n")
}
