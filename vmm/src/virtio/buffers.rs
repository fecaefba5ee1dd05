//! The buffers of a descriptor chain, as one stream of bytes.

#![allow(unsafe_code, reason = "vectored I/O straight into guest RAM")]

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::bitmap::Bitmap;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::Fault;
use crate::memory::{Memory, to_usize};

const OUTSIDE: Fault = Fault("a buffer lies outside guest memory");
const SHORT: Fault = Fault("a request is too short");

/// Ranges that are known to lie in guest RAM. Every operation consumes what it has moved, so
/// partial progress can neither repeat nor skip a byte.
pub struct Buffers {
    memory: Memory,
    spans: VecDeque<Span>,
    len: usize,
}

#[derive(Clone, Copy)]
struct Span {
    start: GuestAddress,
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
    pub(super) fn new(memory: Memory) -> Self {
        Self { memory, spans: VecDeque::new(), len: 0 }
    }

    pub(super) fn push(&mut self, start: GuestAddress, len: u32) -> Result<(), Fault> {
        let len = to_usize(len.into());
        if len > 0 {
            self.memory.get_slice(start, len).map_err(|_| OUTSIDE)?;
            self.spans.push_back(Span { start, len });
            self.len += len;
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The guest addresses, for a device that wants the memory rather than its contents.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.spans.iter().map(|span| span.start.0..span.start.0 + span.len as u64)
    }

    /// Drops all but the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        while let Some(last) = self.spans.back_mut().filter(|_| self.len > len) {
            let excess = last.len.min(self.len - len);
            last.len -= excess;
            self.len -= excess;
            if last.len == 0 {
                self.spans.pop_back();
            }
        }
    }

    /// Moves the first `len` bytes into a stream of their own.
    pub fn split_front(&mut self, len: usize) -> Result<Self, Fault> {
        if len > self.len {
            return Err(SHORT);
        }
        let mut spans = VecDeque::new();
        self.consume(len, |_, span, _| spans.push_back(span));
        Ok(Self { memory: self.memory.clone(), spans, len })
    }

    /// Copies the next bytes out of the guest, once.
    pub fn read(&mut self, into: &mut [u8]) -> Result<(), Fault> {
        if into.len() > self.len {
            return Err(SHORT);
        }
        self.consume(into.len(), |memory, span, part| {
            memory.read_slice(&mut into[part], span.start).expect("checked by `push`");
        });
        Ok(())
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.read(&mut bytes).map(|()| bytes)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        if bytes.len() > self.len {
            return Err(SHORT);
        }
        self.consume(bytes.len(), |memory, span, part| {
            memory.write_slice(&bytes[part], span.start).expect("checked by `push`");
        });
        Ok(())
    }

    /// One read from `fd` into the guest.
    pub fn fill_from(&mut self, fd: BorrowedFd, position: Position) -> io::Result<usize> {
        let len = self.transfer(libc::preadv2, fd, position)?;
        self.consume(len, |memory, span, _| {
            let slice = memory.get_slice(span.start, span.len).expect("checked by `push`");
            slice.bitmap().mark_dirty(0, span.len);
        });
        Ok(len)
    }

    /// One write from the guest to `fd`.
    pub fn drain_to(&mut self, fd: BorrowedFd, position: Position) -> io::Result<usize> {
        let len = self.transfer(libc::pwritev2, fd, position)?;
        self.consume(len, |_, _, _| {});
        Ok(len)
    }

    fn transfer(
        &self,
        call: unsafe extern "C" fn(i32, *const libc::iovec, i32, i64, i32) -> isize,
        fd: BorrowedFd,
        position: Position,
    ) -> io::Result<usize> {
        let vectors: Vec<_> = (self.spans.iter())
            .map(|span| libc::iovec {
                iov_base: self
                    .memory
                    .get_host_address(span.start)
                    .expect("checked by `push`")
                    .cast(),
                iov_len: span.len,
            })
            .collect();
        let count = i32::try_from(vectors.len()).expect("bounded by the length of a chain");
        let (offset, flags) = match position {
            Position::Stream => (-1, 0),
            Position::At(offset) => (offset.cast_signed(), 0),
            Position::CachedAt(offset) => (offset.cast_signed(), libc::RWF_NOWAIT),
        };
        // SAFETY: `call` is preadv2 or pwritev2. `push` checked that each span lies inside one
        // mapping, spans only shrink, and `self.memory` keeps the mappings alive. Rust holds no
        // reference into guest RAM, so the kernel may read or write it.
        let result = unsafe { call(fd.as_raw_fd(), vectors.as_ptr(), count, offset, flags) };
        usize::try_from(result).map_err(|_| io::Error::last_os_error())
    }

    /// Removes the first `len` bytes, showing each piece and its place among them to `each`.
    fn consume(&mut self, len: usize, mut each: impl FnMut(&Memory, Span, Range<usize>)) {
        let mut done = 0;
        while let Some(first) = self.spans.front_mut().filter(|_| done < len) {
            let piece = Span { start: first.start, len: first.len.min(len - done) };
            each(&self.memory, piece, done..done + piece.len);
            first.start.0 += piece.len as u64;
            first.len -= piece.len;
            done += piece.len;
            if first.len == 0 {
                self.spans.pop_front();
            }
        }
        self.len -= done;
    }
}
