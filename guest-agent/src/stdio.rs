//! Opens a command's standard streams: three pipes, or one terminal.

use std::io;
use std::os::fd::OwnedFd;

use bellglass_protocol::TerminalSize;
use rustix::io::ioctl_fionbio;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Pid;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetpgrp, tcsetwinsize};

/// The agent's ends of a command's streams, none of which blocks.
pub struct Streams {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
    pub terminal: Option<Terminal>,
}

/// Opens the streams, and returns the agent's ends and the command's descriptors 0, 1 and 2.
pub fn open(terminal: Option<TerminalSize>) -> io::Result<(Streams, [OwnedFd; 3])> {
    match terminal {
        Some(size) => open_terminal(size),
        None => open_pipes(),
    }
}

fn open_pipes() -> io::Result<(Streams, [OwnedFd; 3])> {
    let (child_stdin, stdin) = pipe_with(PipeFlags::CLOEXEC)?;
    let (stdout, child_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
    let (stderr, child_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    for end in [&stdin, &stdout, &stderr] {
        ioctl_fionbio(end, true)?;
    }
    let streams = Streams { stdin, stdout, stderr: Some(stderr), terminal: None };
    Ok((streams, [child_stdin, child_stdout, child_stderr]))
}

fn open_terminal(size: TerminalSize) -> io::Result<(Streams, [OwnedFd; 3])> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master)?;
    ioctl_fionbio(&master, true)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    let child = [slave.try_clone()?, slave.try_clone()?, slave.try_clone()?];
    let stdin = master.try_clone()?;
    let stdout = master.try_clone()?;
    let terminal = Terminal { master, _slave: slave };
    terminal.resize(size)?;
    Ok((Streams { stdin, stdout, stderr: None, terminal: Some(terminal) }, child))
}

/// The pseudo-terminal of one command.
pub struct Terminal {
    master: OwnedFd,
    /// Keeps the terminal up for a command that closes its streams and opens `/dev/tty` later.
    _slave: OwnedFd,
}

impl Terminal {
    /// A bound on what the kernel buffers for a terminal, of which `FIONREAD` sees only the first 4
    /// KiB.
    pub const CAPACITY: u64 = 128 * 1024;

    /// Sets the terminal's size.
    pub fn resize(&self, TerminalSize { rows, columns }: TerminalSize) -> io::Result<()> {
        let size = Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.master, size)?)
    }

    /// Returns the process group that a key press would signal.
    pub fn foreground_group(&self) -> Option<Pid> {
        tcgetpgrp(&self.master).ok()
    }
}
