//! Safe wrappers for the system calls that take guest RAM by its address.
//!
//! Rust holds no references into guest RAM, only volatile views, so its contents may change at any
//! time. What each call must ensure is that its range lies inside a mapping.

#![allow(unsafe_code, reason = "mmap, madvise, mincore, pread and memcmp on guest RAM")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use vm_memory::bitmap::Bitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{HUGE_PAGE, Memory, PAGE, Region, to_usize};

const PAGE_LEN: usize = to_usize(PAGE);

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Has `builder` use `len` bytes of zeroes, or a private mapping of a file from an offset. They start
/// on a huge page's boundary, without which KVM maps no huge page, and are never unmapped.
pub fn map_aligned<B: Bitmap>(
    builder: MmapRegionBuilder<B>,
    source: Option<(&File, u64)>,
    len: usize,
) -> io::Result<MmapRegionBuilder<B>> {
    let (slack, fixed) = (to_usize(HUGE_PAGE), PRIVATE | MapFlags::FIXED);
    // SAFETY: the second mapping replaces `len` bytes inside a reservation that was just made for it.
    unsafe {
        let reserved = mmap_anonymous(null_mut(), len + slack, ProtFlags::empty(), PRIVATE)?;
        let start = reserved.map_addr(|address| address.next_multiple_of(slack));
        let start = match source {
            Some((file, offset)) => mmap(start, len, READ_WRITE, fixed, file, offset)?,
            None => mmap_anonymous(start, len, READ_WRITE, fixed)?,
        };
        Ok(builder.with_raw_mmap_pointer(start.cast()))
    }
}

/// Puts anonymous memory in place of `range`, which is in offsets of a region that nothing uses yet.
/// It gets no huge pages unless they are asked for later.
pub fn replace_with_zeroes(region: &Region, range: Range<u64>) -> io::Result<()> {
    assert!(range.start <= range.end && range.end <= region.len());
    let len = to_usize(range.end - range.start);
    // SAFETY: the assertion keeps the range inside the region's mapping, and it stays mapped.
    unsafe {
        let start = region.as_ptr().add(to_usize(range.start)).cast();
        mmap_anonymous(start, len, READ_WRITE, PRIVATE | MapFlags::FIXED)?;
        // This fails only on a host that has no transparent huge pages.
        let _ = madvise(start, len, Advice::LinuxNoHugepage);
    }
    Ok(())
}

/// Puts a private mapping of `file`, from `offset` on, in place of `range`, which is in offsets of a
/// region that nothing uses yet.
pub fn replace_with_file(
    region: &Region,
    range: Range<u64>,
    file: &File,
    offset: u64,
) -> io::Result<()> {
    assert!(range.start <= range.end && range.end <= region.len());
    let len = to_usize(range.end - range.start);
    // SAFETY: the assertion keeps the range inside the region's mapping, and it stays mapped.
    unsafe {
        let start = region.as_ptr().add(to_usize(range.start)).cast();
        mmap(start, len, READ_WRITE, PRIVATE | MapFlags::FIXED, file, offset)?;
    }
    Ok(())
}

/// Fills `range`, which is in offsets of the region, from `file` at `offset`. No page is marked dirty.
pub fn read_from_file(
    region: &Region,
    mut range: Range<u64>,
    file: &File,
    mut offset: u64,
) -> io::Result<()> {
    assert!(range.start <= range.end && range.end <= region.len());
    while !range.is_empty() {
        let len = to_usize(range.end - range.start);
        // SAFETY: the assertion keeps the range inside the region's mapping, and it only shrinks.
        let read = unsafe {
            let start = region.as_ptr().add(to_usize(range.start)).cast();
            libc::pread(file.as_raw_fd(), start, len, offset.cast_signed())
        };
        let read = u64::try_from(read).map_err(|_| io::Error::last_os_error())?;
        if read == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        range.start += read;
        offset += read;
    }
    Ok(())
}

/// Asks the host to cache the 2 MiB of `file` at `offset` as one huge page.
pub fn cache_in_huge_page(file: &File, offset: u64) -> io::Result<()> {
    let len = to_usize(HUGE_PAGE);
    // SAFETY: the file is mapped inside a reservation that was just made for it, nothing reads the
    // mapping, and the whole reservation is removed before anything else could use it.
    unsafe {
        let reserved = mmap_anonymous(null_mut(), 2 * len, ProtFlags::empty(), PRIVATE)?;
        let start = reserved.map_addr(|address| address.next_multiple_of(len));
        let mapped = mmap(start, len, ProtFlags::READ, PRIVATE | MapFlags::FIXED, file, offset);
        let outcome = mapped.map_err(io::Error::from).and_then(|start| {
            match libc::madvise(start, len, libc::MADV_COLLAPSE) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        });
        munmap(reserved, 2 * len)?;
        outcome
    }
}

/// Does what writing to each page of `range` would, but leaves its contents alone.
pub fn make_writable(memory: &Memory, range: Range<u64>) -> io::Result<()> {
    advise(memory, range, Advice::LinuxPopulateWrite)
}

/// Calls `madvise` on a range of guest addresses, with advice that must leave the contents alone.
fn advise(memory: &Memory, range: Range<u64>, advice: Advice) -> io::Result<()> {
    let len = to_usize(range.end - range.start);
    let slice = memory
        .get_slice(GuestAddress(range.start), len)
        .map_err(|_| io::ErrorKind::InvalidInput)?;
    // SAFETY: `get_slice` checked that the range lies inside one mapping.
    Ok(unsafe { madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), advice) }?)
}

/// Asks for huge pages wherever one overlaps `range`, which is in the guest's addresses.
pub fn prefer_huge_pages(memory: &Memory, range: Range<u64>) -> io::Result<()> {
    for region in memory.iter().filter(|region| region.flags() & libc::MAP_HUGETLB == 0) {
        let base = region.start_addr().0;
        let start = (range.start - range.start % HUGE_PAGE).max(base);
        let end = range.end.next_multiple_of(HUGE_PAGE).min(base + region.len());
        if start < end {
            advise(memory, start..end, Advice::LinuxHugepage)?;
        }
    }
    Ok(())
}

/// Gives the host back those of its pages that lie wholly in `range`, and returns their size.
/// When next touched they hold what their mapping holds: a file's contents, or zeros.
pub fn release(memory: &Memory, range: Range<u64>) -> io::Result<usize> {
    let is_huge = memory.iter().any(|region| region.flags() & libc::MAP_HUGETLB != 0);
    let page = if is_huge { HUGE_PAGE } else { PAGE };
    let range = range.start.next_multiple_of(page)..range.end - range.end % page;
    if range.is_empty() {
        return Ok(0);
    }
    let len = to_usize(range.end - range.start);
    let slice = memory
        .get_slice(GuestAddress(range.start), len)
        .map_err(|_| io::ErrorKind::InvalidInput)?;
    slice.bitmap().mark_dirty(0, slice.len());
    // SAFETY: `get_slice` checked that the range lies inside one mapping.
    unsafe { madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), Advice::LinuxDontNeed) }?;
    Ok(slice.len())
}

/// Returns, for each page, whether it is resident in the host's memory.
pub fn residency(region: &Region) -> io::Result<Vec<bool>> {
    Ok(residency_bytes(region)?.into_iter().map(|page| page & 1 != 0).collect())
}

/// Returns a byte for each page, whose lowest bit says whether it is resident in the host's memory.
pub fn residency_bytes(region: &Region) -> io::Result<Vec<u8>> {
    let mut pages = vec![0u8; region.size() / PAGE_LEN];
    // SAFETY: the range is exactly the region's mapping, and `pages` has a byte for each page.
    if unsafe { libc::mincore(region.as_ptr().cast(), region.size(), pages.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(pages)
}

/// Returns whether the page with this index holds only zeroes.
pub fn is_zero(region: &Region, page: usize) -> bool {
    static ZEROES: [u8; PAGE_LEN] = [0; PAGE_LEN];
    page_equals(region, page, &ZEROES)
}

/// Returns whether the page with this index holds `bytes`.
pub fn page_equals(region: &Region, page: usize, bytes: &[u8; PAGE_LEN]) -> bool {
    assert!(page < region.size() / PAGE_LEN);
    // SAFETY: both ranges are a page long, and the assertion keeps the first inside the mapping.
    unsafe {
        libc::memcmp(region.as_ptr().add(page * PAGE_LEN).cast(), bytes.as_ptr().cast(), PAGE_LEN)
            == 0
    }
}
