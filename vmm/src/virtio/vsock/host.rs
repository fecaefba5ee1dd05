//! The host's side: Unix sockets, used as Firecracker uses them.
//!
//! A host program connects to `path`, writes `CONNECT <port>\n` and reads `OK <port>\n`.
//! A guest that connects to host port `P` reaches the socket at `<path>_P`.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

const LONGEST_GREETING: usize = 32;

/// Fails at once if the listener's backlog is full.
pub fn dial(path: &Path, port: u32) -> io::Result<UnixStream> {
    let mut path = path.as_os_str().to_owned();
    path.push(format!("_{port}"));
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// The guest port that a client asks for, or `WouldBlock` while its line is incomplete.
/// Whatever follows the line stays in the socket.
pub fn read_greeting(mut stream: &UnixStream) -> io::Result<u32> {
    let mut line = [0; LONGEST_GREETING];
    let (len, _) = rustix::net::recv(stream, &mut line, RecvFlags::PEEK)?;
    let Some(end) = line[..len].iter().position(|&byte| byte == b'\n') else {
        let hopeless = len == 0 || len == LONGEST_GREETING;
        return Err(
            if hopeless { io::ErrorKind::InvalidData } else { io::ErrorKind::WouldBlock }.into()
        );
    };
    stream.read_exact(&mut line[..=end])?;
    parse_greeting(&line[..end]).ok_or(io::ErrorKind::InvalidData.into())
}

fn parse_greeting(line: &[u8]) -> Option<u32> {
    let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
    words.next().filter(|verb| verb.eq_ignore_ascii_case("connect"))?;
    words.next()?.parse().ok()
}

pub fn acceptance(host_port: u32) -> String {
    format!("OK {host_port}\n")
}
