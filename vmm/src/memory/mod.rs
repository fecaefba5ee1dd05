//! The guest's RAM: how it is mapped, and which of its pages matter.

pub mod pages;
pub mod prefault;
mod sys;
pub mod userfault;
mod window;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use vm_memory::bitmap::{AtomicBitmap, NewBitmap};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion,
    GuestRegionMmap,
};

pub use self::sys::{prefer_huge_pages, release};
pub use self::window::Window;
use crate::config::{HugePages, Machine};

pub const PAGE: u64 = 4096;
pub const MIB: u64 = 1 << 20;
const HUGE_PAGE: u64 = 2 * MIB;

/// Shared by everything that may touch it, so that it outlives all of them.
pub type Memory = Arc<GuestMemoryMmap<Option<AtomicBitmap>>>;
/// The bitmap, when there is one, records the pages written since the last snapshot.
pub type Region = GuestRegionMmap<Option<AtomicBitmap>>;

/// What a page holds before anything writes to it.
#[derive(Clone, Default)]
pub enum Backing {
    #[default]
    Zeroes,
    /// A memory file, mapped privately so that clones share the pages that they only read.
    File(Arc<File>),
    /// Whatever another process supplies.
    Userfault,
}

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

/// Maps RAM at the given guest addresses. No page is touched.
pub fn allocate(
    ranges: &[Range<u64>],
    machine: &Machine,
    backing: &Backing,
) -> Result<Memory, Error> {
    let pages = machine.huge_pages;
    let failed = |cause: String| Error {
        mib: ranges.iter().map(|range| range.end - range.start).sum::<u64>() / MIB,
        cause,
        fix: match pages {
            HugePages::Explicit => "reserve more 2 MiB pages with the vm.nr_hugepages sysctl",
            HugePages::Transparent => {
                "lower mem_size_mib, or check that the host has transparent huge pages"
            }
            HugePages::None => "lower mem_size_mib",
        },
    };
    let flags = match pages {
        // Reserved now: a pool that ran dry later would kill the guest.
        HugePages::Explicit => libc::MAP_PRIVATE | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB,
        HugePages::None | HugePages::Transparent => libc::MAP_PRIVATE | libc::MAP_NORESERVE,
    };
    let (mut regions, mut offset) = (Vec::new(), 0);
    for range in ranges {
        let len = to_usize(range.end - range.start);
        let bitmap = machine.track_dirty_pages.then(|| AtomicBitmap::with_len(len));
        let builder = MmapRegionBuilder::new_with_bitmap(len, bitmap)
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE);
        let builder = match backing {
            Backing::File(file) => sys::map_aligned(builder, file, offset, len)
                .map_err(|error| failed(error.to_string()))?
                .with_mmap_flags(flags)
                .with_file_offset(FileOffset::from_arc(file.clone(), offset)),
            Backing::Zeroes | Backing::Userfault => {
                builder.with_mmap_flags(flags | libc::MAP_ANONYMOUS)
            }
        };
        let mapping = builder.build().map_err(|error| failed(error.to_string()))?;
        regions.extend(Region::new(mapping, GuestAddress(range.start)));
        offset += len as u64;
    }
    let memory =
        GuestMemoryMmap::from_regions(regions).map_err(|error| failed(error.to_string()))?;
    let memory = Arc::new(memory);
    for range in ranges.iter().filter(|_| pages == HugePages::Transparent) {
        prefer_huge_pages(&memory, range.clone()).map_err(|error| failed(error.to_string()))?;
    }
    Ok(memory)
}

/// Each region with its place in a memory file, where they lie back to back.
pub fn with_offsets(memory: &Memory) -> impl Iterator<Item = (&Region, u64)> {
    memory
        .iter()
        .scan(0, |next, region| Some((region, std::mem::replace(next, *next + region.len()))))
}

#[cfg(any(test, feature = "fuzzing"))]
pub fn for_tests(ranges: &[Range<u64>]) -> Memory {
    allocate(ranges, &Machine { track_dirty_pages: true, ..Machine::default() }, &Backing::Zeroes)
        .expect("a test's memory is small")
}
