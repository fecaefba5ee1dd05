//! The guest's RAM.

use std::ops::Range;
use std::sync::Arc;

use vm_memory::bitmap::AtomicBitmap;
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap};

use crate::config::HugePages;

pub const PAGE: u64 = 4096;
pub const MIB: u64 = 1 << 20;

/// Shared by everything that may touch it, so that it outlives all of them.
/// The bitmap, when there is one, records the pages that devices write.
pub type Memory = Arc<GuestMemoryMmap<Option<AtomicBitmap>>>;

#[derive(Debug, thiserror::Error)]
#[error("cannot map {mib} MiB of guest memory: {cause}; {fix}")]
pub struct Error {
    mib: u64,
    cause: String,
    fix: &'static str,
}

/// The VMM runs on 64-bit hosts only, where this loses nothing.
#[expect(clippy::cast_possible_truncation, reason = "checked by the assertion")]
pub const fn to_usize(value: u64) -> usize {
    const { assert!(usize::BITS == u64::BITS) };
    value as usize
}

/// Maps zeroed RAM at the given guest addresses. No page is touched.
pub fn allocate(ranges: &[Range<u64>], pages: HugePages) -> Result<Memory, Error> {
    let failed = |cause: String| Error {
        mib: ranges.iter().map(|range| range.end - range.start).sum::<u64>() / MIB,
        cause,
        fix: match pages {
            HugePages::Explicit => "reserve more 2 MiB pages with the vm.nr_hugepages sysctl",
            _ => "lower mem_size_mib",
        },
    };
    let backing = match pages {
        // Reserved now: a pool that ran dry later would kill the guest.
        HugePages::Explicit => libc::MAP_HUGETLB | libc::MAP_HUGE_2MB,
        HugePages::None | HugePages::Transparent => libc::MAP_NORESERVE,
    };
    let mut regions = Vec::new();
    for range in ranges {
        let mapping = MmapRegionBuilder::new_with_bitmap(to_usize(range.end - range.start), None)
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
            .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | backing)
            .with_hugetlbfs(pages == HugePages::Explicit)
            .build()
            .map_err(|error| failed(error.to_string()))?;
        regions.extend(GuestRegionMmap::new(mapping, GuestAddress(range.start)));
    }
    let memory =
        GuestMemoryMmap::from_regions(regions).map_err(|error| failed(error.to_string()))?;
    let memory = Arc::new(memory);
    if pages == HugePages::Transparent {
        for range in ranges {
            advise::prefer_huge_pages(&memory, range.clone()).map_err(|error| Error {
                fix: "the host has no transparent huge pages, so set huge_pages to None",
                ..failed(error.to_string())
            })?;
        }
    }
    Ok(memory)
}

pub mod advise {
    #![allow(unsafe_code, reason = "madvise on guest RAM")]

    use std::io;
    use std::ops::Range;

    use rustix::mm::{Advice, madvise};
    use vm_memory::{GuestAddress, GuestMemoryBackend};

    use super::{Memory, to_usize};

    pub fn prefer_huge_pages(memory: &Memory, range: Range<u64>) -> io::Result<()> {
        apply(memory, range, Advice::LinuxHugepage)
    }

    /// Gives the pages back to the host. The guest finds zeroes when it next touches them.
    pub fn release(memory: &Memory, range: Range<u64>) -> io::Result<()> {
        apply(memory, range, Advice::LinuxDontNeed)
    }

    fn apply(memory: &Memory, range: Range<u64>, advice: Advice) -> io::Result<()> {
        let slice = memory
            .get_slice(GuestAddress(range.start), to_usize(range.end - range.start))
            .map_err(|_| io::ErrorKind::InvalidInput)?;
        // SAFETY: `slice` lies inside guest RAM. Rust holds no references into that, only volatile
        // views, so its contents may change at any time.
        Ok(unsafe { madvise(slice.ptr_guard_mut().as_ptr().cast(), slice.len(), advice) }?)
    }
}
