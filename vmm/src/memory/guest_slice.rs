//! A checked slice of guest RAM, through which virtio devices reach their rings and buffers.
//!
//! A slice is looked up once and then used many times, because finding the region for each access
//! costs a device more than all its other work.
#![allow(unsafe_code, reason = "keeps a host address into guest RAM")]

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering;

use vm_memory::bitmap::Bitmap;
use vm_memory::{
    ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, VolatileMemory,
    VolatileSlice,
};

use super::{Memory, pages, to_usize};

/// A range that lies in one region of guest RAM, and keeps that RAM mapped.
///
/// The caller must get offsets right: one that is outside the slice panics.
#[derive(Clone)]
pub struct GuestSlice {
    memory: Memory,
    start: u64,
    host_start: usize,
    /// Whether writes must be marked in the region's dirty page bitmap.
    len: usize,
    is_tracked: bool,
}

impl GuestSlice {
    /// Returns the `len` bytes at guest address `start`, or `None` unless they all lie in one
    /// region.
    #[inline(always)]
    pub fn new(memory: &Memory, start: u64, len: usize) -> Option<Self> {
        for region in memory.iter() {
            let offset = to_usize(start.wrapping_sub(region.start_addr().0));
            if offset <= region.size() && len <= region.size() - offset {
                let host_start = region.as_ptr().expose_provenance() + offset;
                let is_tracked = pages::bitmap(region).is_some();
                return Some(Self { memory: memory.clone(), start, host_start, len, is_tracked });
            }
        }
        None
    }

    /// Returns the slice's length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns whether the slice has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns the guest addresses that the slice covers.
    pub fn addresses(&self) -> Range<u64> {
        self.start..self.start + self.len as u64
    }

    /// Drops the first `len` bytes.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        self.len = self.len.checked_sub(len).expect("inside the slice");
        self.start += len as u64;
        self.host_start += len;
    }

    /// Moves the first `len` bytes, or all if there are fewer, into a slice of their own.
    #[inline(always)]
    pub fn split_front(&mut self, len: usize) -> Self {
        let front = Self { len: self.len.min(len), memory: self.memory.clone(), ..*self };
        self.advance(front.len);
        front
    }

    /// Drops all but the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Returns an `iovec` that is valid for as long as `self` is. A caller that has the kernel
    /// write there must call `mark_written`.
    pub fn as_iovec(&self) -> libc::iovec {
        libc::iovec { iov_base: with_exposed_provenance_mut(self.host_start), iov_len: self.len }
    }

    #[inline(always)]
    fn volatile(&self) -> VolatileSlice<'_> {
        // SAFETY: `new` found the range inside one mapping, which `self.memory` keeps alive, and
        // the range only shrinks. Rust holds no reference into guest RAM.
        unsafe { VolatileSlice::new(with_exposed_provenance_mut(self.host_start), self.len) }
    }

    /// Fills `into` from the start of the slice.
    #[inline(always)]
    pub fn read(&self, into: &mut [u8]) {
        assert_eq!(self.volatile().copy_to(into), into.len());
    }

    /// Copies `bytes` to the start of the slice.
    #[inline(always)]
    pub fn write(&self, bytes: &[u8]) {
        self.volatile().copy_from(bytes);
        self.mark_written(0, bytes.len());
    }

    /// Reads a value at `offset`.
    #[inline(always)]
    pub fn get<T: ByteValued>(&self, offset: usize) -> T {
        self.volatile().get_ref(offset).expect("inside the slice").load()
    }

    /// Writes a value at `offset`.
    #[inline(always)]
    pub fn set<T: ByteValued>(&self, offset: usize, value: T) {
        self.volatile().get_ref(offset).expect("inside the slice").store(value);
        self.mark_written(offset, size_of::<T>());
    }

    /// Reads a ring's 16-bit field atomically.
    #[inline(always)]
    pub fn load(&self, offset: usize, order: Ordering) -> u16 {
        self.volatile().load(offset, order).expect("aligned, and inside the slice")
    }

    /// Writes a ring's 16-bit field atomically.
    #[inline(always)]
    pub fn store(&self, offset: usize, value: u16, order: Ordering) {
        self.volatile().store(value, offset, order).expect("aligned, and inside the slice");
        self.mark_written(offset, size_of::<u16>());
    }

    /// Marks a part of the slice as dirty, for the next diff snapshot.
    #[inline(always)]
    pub fn mark_written(&self, offset: usize, len: usize) {
        assert!(offset + len <= self.len);
        if self.is_tracked && len > 0 {
            self.mark_dirty(offset, len);
        }
    }

    #[cold]
    fn mark_dirty(&self, offset: usize, len: usize) {
        let slice = self.memory.get_slice(GuestAddress(self.start + offset as u64), len);
        slice.expect("checked by `new`").bitmap().mark_dirty(0, len);
    }
}
