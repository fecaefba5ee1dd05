//! The buffers of a descriptor chain, as one stream of bytes.
#![allow(unsafe_code, reason = "vectored I/O straight into guest RAM")]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use smallvec::SmallVec;

use super::Fault;
use crate::memory::Window;

const SHORT: Fault = Fault("a request is too short");

/// The most that one system call takes.
const MAX_VECTORS: usize = 1024;

/// Ranges that are known to lie in guest RAM. Every operation consumes what it has moved, so
/// partial progress can neither repeat nor skip a byte.
#[derive(Default)]
pub struct Buffers {
    /// Most chains are this short, and need no allocation.
    windows: SmallVec<[Window; 1]>,
    /// Those before it are used up.
    first: usize,
    len: usize,
}

/// Where in a descriptor a transfer happens.
#[derive(Clone, Copy)]
pub enum Position {
    Stream,
    At(u64),
    /// Like `At`, but fails with `WouldBlock` rather than wait for a disk.
    CachedAt(u64),
}

impl Buffers {
    pub(super) fn with_capacity(windows: usize) -> Self {
        Self { windows: SmallVec::with_capacity(windows), ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, window: Window) {
        if window.len() > 0 {
            self.len += window.len();
            self.windows.push(window);
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The guest addresses, for a device that wants the memory rather than its contents.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.rest().iter().map(Window::addresses)
    }

    /// Drops all but the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        while self.len > len {
            let mut last = self.windows.pop().expect("they hold `self.len` bytes");
            self.len -= last.len();
            last.truncate(len.saturating_sub(self.len));
            self.push(last);
        }
    }

    /// The first `len` bytes, or all if there are fewer, as a stream of their own.
    pub fn clone_front(&self, len: usize) -> Self {
        let mut front = Self::default();
        for window in self.rest() {
            if front.len == len {
                break;
            }
            let mut piece = window.clone();
            piece.truncate(len - front.len);
            front.push(piece);
        }
        front
    }

    /// Moves the first `len` bytes into a stream of their own.
    pub fn split_front(&mut self, len: usize) -> Result<Self, Fault> {
        let front = self.clone_front(len);
        self.skip(len).map(|()| front)
    }

    /// Copies the next bytes out of the guest, once.
    pub fn read(&mut self, into: &mut [u8]) -> Result<(), Fault> {
        self.consume(into.len(), |window, part| window.read(&mut into[part]))
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.read(&mut bytes).map(|()| bytes)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.consume(bytes.len(), |window, part| window.write(&bytes[part]))
    }

    pub fn skip(&mut self, len: usize) -> Result<(), Fault> {
        self.consume(len, |_, _| {})
    }

    /// One read from `fd` into the guest. A TAP device may report more than there was room for.
    pub fn fill_from(&mut self, fd: BorrowedFd, position: Position) -> io::Result<usize> {
        let len = self.transfer(libc::preadv2, fd, position)?.min(self.len);
        self.consume(len, |window, part| window.note_written(0, part.len())).expect("it fits");
        Ok(len)
    }

    /// One write from the guest to `fd`.
    pub fn drain_to(&mut self, fd: BorrowedFd, position: Position) -> io::Result<usize> {
        let len = self.transfer(libc::pwritev2, fd, position)?;
        self.skip(len).expect("no more than was offered");
        Ok(len)
    }

    fn rest(&self) -> &[Window] {
        &self.windows[self.first..]
    }

    fn transfer(
        &self,
        call: unsafe extern "C" fn(i32, *const libc::iovec, i32, i64, i32) -> isize,
        fd: BorrowedFd,
        position: Position,
    ) -> io::Result<usize> {
        let vectors = Vec::from_iter(self.rest().iter().take(MAX_VECTORS).map(Window::as_iovec));
        let count = i32::try_from(vectors.len()).expect("at most MAX_VECTORS");
        let (offset, flags) = match position {
            Position::Stream => (-1, 0),
            Position::At(offset) => (offset.cast_signed(), 0),
            Position::CachedAt(offset) => (offset.cast_signed(), libc::RWF_NOWAIT),
        };
        // SAFETY: `call` is preadv2 or pwritev2, and each vector is that of a window which `self`
        // holds. Rust holds no reference into guest RAM, so the kernel may read or write it.
        let result = unsafe { call(fd.as_raw_fd(), vectors.as_ptr(), count, offset, flags) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// Removes the first `len` bytes. `each` is shown the windows that they start, and the place
    /// among them of each window's share.
    #[inline]
    fn consume(
        &mut self,
        len: usize,
        mut each: impl FnMut(&Window, Range<usize>),
    ) -> Result<(), Fault> {
        self.len = self.len.checked_sub(len).ok_or(SHORT)?;
        let (windows, mut done) = (self.windows.as_mut_slice(), 0);
        while done < len {
            let window = &mut windows[self.first];
            let share = window.len().min(len - done);
            each(window, done..done + share);
            window.advance(share);
            done += share;
            self.first += usize::from(window.len() == 0);
        }
        Ok(())
    }
}
