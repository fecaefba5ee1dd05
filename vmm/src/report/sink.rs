//! An output for the log, the metrics or the serial console, whose reader may be slow or absent.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};

use crate::poll;

/// A file, a FIFO or standard output, which is written without waiting longer than the caller
/// allows.
#[derive(Default)]
pub struct Sink {
    /// The open file, or `None` for standard output.
    file: Option<OwnedFd>,
    /// Whether the last line was cut short, so that the next one must start with a newline.
    torn: bool,
}

impl Sink {
    /// The sink that writes to standard output.
    pub const STDOUT: Self = Self { file: None, torn: false };

    /// Opens or creates a file to append to. It is opened for reading too, so that a FIFO needs no
    /// reader yet and survives losing one.
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags =
            OFlags::RDWR | OFlags::APPEND | OFlags::CREATE | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = rustix::fs::open(path, flags | OFlags::NOCTTY, Mode::from(0o644))?;
        Ok(Self { file: Some(file), torn: false })
    }

    /// Returns whether this sink is standard output.
    pub fn is_stdout(&self) -> bool {
        self.file.is_none()
    }

    /// Writes what there is room for within `timeout`, and returns how much that was.
    pub fn write(&self, bytes: &[u8], timeout: Duration) -> usize {
        let fd = self.file.as_ref().map_or(rustix::stdio::stdout(), AsFd::as_fd);
        if !poll::is_ready(fd, PollFlags::OUT, timeout) {
            return 0;
        }
        rustix::io::write(fd, bytes).unwrap_or(0)
    }

    /// Writes a line that ends in a newline, or drops it. Returns whether it went out whole.
    pub fn write_line(&mut self, line: &[u8]) -> bool {
        if self.torn && self.write(b"\n", Duration::ZERO) == 0 {
            return false;
        }
        let written = self.write(line, Duration::ZERO);
        self.torn = written > 0 && written < line.len();
        written == line.len()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Read;

    use super::*;

    #[test]
    fn a_full_fifo_loses_lines_but_never_joins_two() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("fifo");
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, Mode::from(0o600)).unwrap();
        let mut sink = Sink::open(&path).unwrap();

        let line = format!("{}\n", "x".repeat(9999));
        let whole = (0..1000).filter(|_| sink.write_line(line.as_bytes())).count();
        assert!((1..1000).contains(&whole));

        let mut reader = File::open(&path).unwrap();
        let mut text = vec![0; 1 << 20];
        let len = reader.read(&mut text).unwrap();
        text.truncate(len);
        assert!(sink.write_line(b"next\n"));
        drop(sink);
        reader.read_to_end(&mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        assert_eq!(text.lines().filter(|line| line.len() == 9999).count(), whole);
        assert_eq!(text.lines().last(), Some("next"));
    }
}
