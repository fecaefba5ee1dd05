//! Buffers the host's input until a command reads it, within the protocol's window.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellglass_protocol::{Failure, FailureKind, INPUT_WINDOW};
use rustix::io::Errno;

/// The byte that Ctrl-D types.
const END_OF_FILE: u8 = 4;

/// The standard input of one command.
pub struct Input {
    sink: Option<OwnedFd>,
    pending: VecDeque<u8>,
    /// Bytes that the host has sent and had no receipt for.
    in_window: usize,
    at_line_start: bool,
    ended: bool,
}

impl Input {
    /// Begins to feed `sink`, which is the agent's end of the command's pipe or terminal.
    pub fn new(sink: OwnedFd) -> Self {
        let pending = VecDeque::new();
        Self { sink: Some(sink), pending, in_window: 0, at_line_start: true, ended: false }
    }

    /// Takes bytes from the host. Bytes past the end of the input or its window are an error.
    pub fn push(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        if self.ended || self.in_window + bytes.len() > INPUT_WINDOW {
            return Err(Failure::new(
                FailureKind::BadRequest,
                "input is past its end or its window",
            ));
        }
        self.in_window += bytes.len();
        self.pending.extend(bytes);
        if let Some(last) = bytes.last() {
            self.at_line_start = b"\r\n".contains(last);
        }
        self.flush();
        Ok(())
    }

    /// Closes the sink once it has taken what is pending.
    pub fn end(&mut self) {
        self.ended = true;
        self.flush();
    }

    /// Ends the input of a terminal, which has no end but the one that is typed.
    pub fn type_end_of_file(&mut self) {
        if !self.ended {
            // In the middle of a line, the first one only completes that line.
            let presses = if self.at_line_start { 1 } else { 2 };
            self.pending.extend(std::iter::repeat_n(END_OF_FILE, presses));
        }
        self.end();
    }

    /// Gives a new host its whole window, and returns whether it may send any input.
    pub fn open_window(&mut self) -> bool {
        self.in_window = 0;
        !self.ended
    }

    /// Closes the sink at once, even if bytes are pending.
    pub fn close(&mut self) {
        self.sink = None;
    }

    /// Returns the sink, if bytes are waiting for room in it.
    pub fn blocked_on(&self) -> Option<BorrowedFd<'_>> {
        self.sink.as_ref().filter(|_| !self.pending.is_empty()).map(AsFd::as_fd)
    }

    /// Writes as much as the sink takes now.
    pub fn flush(&mut self) {
        while let Some(sink) = self.blocked_on() {
            match rustix::io::write(sink, self.pending.as_slices().0) {
                Ok(written) => drop(self.pending.drain(..written)),
                Err(Errno::AGAIN) => return,
                Err(_) => self.close(),
            }
        }
        if self.ended {
            self.close();
        }
    }

    /// Returns how many bytes the command has taken since the last receipt, if any.
    pub fn take_receipt(&mut self) -> Option<u32> {
        let taken = self.in_window.saturating_sub(self.pending.len());
        self.in_window -= taken;
        u32::try_from(taken).ok().filter(|&taken| taken > 0)
    }
}
