//! Calls that take guest RAM by its address.
//!
//! Rust holds no references into guest RAM, only volatile views, so its contents may change at any
//! time. What each call must ensure is that its range lies inside a mapping.

#![allow(unsafe_code, reason = "madvise, mincore and memcmp on guest RAM")]

use std::io;
use std::ops::Range;

use rustix::mm::{Advice, madvise};
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::{MIB, Memory, PAGE, Region, to_usize};

const PAGE_LEN: usize = to_usize(PAGE);

pub fn prefer_huge_pages(region: &Region) -> io::Result<()> {
    // SAFETY: the range is exactly the region's mapping.
    Ok(unsafe { madvise(region.as_ptr().cast(), region.size(), Advice::LinuxHugepage) }?)
}

/// Gives the host back those of its pages that lie wholly in `range`, and returns their size.
/// When next touched they hold what they held at the start.
pub fn release(memory: &Memory, range: Range<u64>) -> io::Result<usize> {
    let is_huge = memory.iter().any(|region| region.flags() & libc::MAP_HUGETLB != 0);
    let page = if is_huge { 2 * MIB } else { PAGE };
    let range = range.start.next_multiple_of(page)..range.end - range.end % page;
    if range.is_empty() {
        return Ok(0);
    }
    let slice = (memory.get_slice(GuestAddress(range.start), to_usize(range.end - range.start)))
        .map_err(|_| io::ErrorKind::InvalidInput)?;
    slice.bitmap().mark_dirty(0, slice.len());
    // SAFETY: `get_slice` checked that the range lies inside one mapping.
    unsafe { madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), Advice::LinuxDontNeed) }?;
    Ok(slice.len())
}

/// For each page, whether it is in the host's memory.
pub fn residency(region: &Region) -> io::Result<Vec<bool>> {
    let mut pages = vec![0u8; region.size() / PAGE_LEN];
    // SAFETY: the range is exactly the region's mapping, and `pages` has a byte for each page.
    if unsafe { libc::mincore(region.as_ptr().cast(), region.size(), pages.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(pages.into_iter().map(|page| page & 1 != 0).collect())
}

pub fn is_zero(region: &Region, page: usize) -> bool {
    static ZEROES: [u8; PAGE_LEN] = [0; PAGE_LEN];
    assert!(page < region.size() / PAGE_LEN);
    // SAFETY: both ranges are a page long, and the assertion keeps the first inside the mapping.
    unsafe {
        libc::memcmp(region.as_ptr().add(page * PAGE_LEN).cast(), ZEROES.as_ptr().cast(), PAGE_LEN)
            == 0
    }
}
