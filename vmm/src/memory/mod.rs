//! Maps the guest's RAM. The submodules find the pages that a snapshot needs, and fill those of a
//! restored guest.

pub mod layer;
pub mod pages;
pub mod prefault;
mod private_pages;
mod sys;
pub mod userfault;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

pub use bellglass_virtqueue::Memory;
use vm_memory::bitmap::{AtomicBitmap, NewBitmap};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap,
};

pub use self::sys::{cache_in_huge_page, prefer_huge_pages, release};
use crate::config::{HugePages, Machine};
use crate::sparse;

/// The size of a page, in bytes.
pub const PAGE: u64 = 4096;
/// The bytes in one mebibyte.
pub const MIB: u64 = 1 << 20;
/// The size of a huge page, in bytes.
pub const HUGE_PAGE: u64 = 2 * MIB;

/// One contiguous range of guest RAM. Its bitmap, when there is one, records the pages written
/// since the last snapshot.
pub type Region = GuestRegionMmap<Option<AtomicBitmap>>;

/// The source of a page's contents before anything writes to it.
#[derive(Clone, Default)]
pub enum Backing {
    /// Anonymous memory, for a guest that is booted.
    #[default]
    Zeroes,
    /// A memory file, mapped privately so that clones share the pages that they only read.
    File {
        file: Arc<File>,
        /// The ranges of the file in whose place a [layer](layer) is mapped.
        layered: Vec<Range<u64>>,
    },
    /// Another process, which supplies each page through userfaultfd.
    Userfault,
}

impl Backing {
    /// Returns the backing of a memory file that has no layer over it.
    pub fn file(file: Arc<File>) -> Self {
        Self::File { file, layered: Vec::new() }
    }
}

/// A failure to map the guest's memory, with advice on how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("cannot map {mib} MiB of guest memory: {cause}; {fix}")]
pub struct Error {
    mib: u64,
    cause: String,
    fix: &'static str,
}

/// Converts a `u64` to a `usize`. The VMM runs on 64-bit hosts only, where this loses nothing.
#[expect(clippy::cast_possible_truncation, reason = "checked by the assertion")]
pub const fn to_usize(value: u64) -> usize {
    const { assert!(usize::BITS == u64::BITS) };
    value as usize
}

/// Maps RAM at the given guest addresses. No page is touched. Dropping the result frees none, but
/// [`release`] does.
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
    let mut regions = Vec::new();
    let mut offset = 0;
    for range in ranges {
        let region = map_region(range, machine, backing, offset);
        regions.push(region.map_err(|error| failed(error.to_string()))?);
        offset += range.end - range.start;
    }
    let memory =
        GuestMemoryMmap::from_regions(regions).map_err(|error| failed(error.to_string()))?;
    let memory = Arc::new(memory);
    if pages == HugePages::Transparent {
        for range in ranges {
            prefer_huge_pages(&memory, range.clone()).map_err(|error| failed(error.to_string()))?;
        }
    }
    Ok(memory)
}

/// Maps one range of guest addresses, whose contents are at `offset` in any memory file.
fn map_region(
    range: &Range<u64>,
    machine: &Machine,
    backing: &Backing,
    offset: u64,
) -> io::Result<Region> {
    let len = to_usize(range.end - range.start);
    let bitmap = machine.track_dirty_pages.then(|| AtomicBitmap::with_len(len));
    let builder = MmapRegionBuilder::new_with_bitmap(len, bitmap)
        .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE);
    let builder = match (backing, machine.huge_pages) {
        (Backing::File { file, .. }, _) => sys::map_aligned(builder, Some((file, offset)), len)?,
        // The pages are reserved now, because a pool that ran dry later would kill the guest.
        (_, HugePages::Explicit) => builder.with_mmap_flags(
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_HUGETLB | libc::MAP_HUGE_2MB,
        ),
        _ => sys::map_aligned(builder, None, len)?,
    };
    let mapping = builder.build().map_err(io::Error::other)?;
    let region =
        Region::new(mapping, GuestAddress(range.start)).ok_or(io::ErrorKind::InvalidInput)?;
    // A first write to a hole in a mapped file would put a page of zeroes in the page cache, and then
    // copy it. Such a copy can never be a huge page either.
    if let Backing::File { file, .. } = backing {
        for hole in sparse::large_holes(file, offset..offset + region.len(), HUGE_PAGE)? {
            sys::replace_with_zeroes(&region, hole.start - offset..hole.end - offset)?;
        }
    }
    Ok(region)
}

/// Returns each region with its offset in a memory file, where the regions lie back to back.
pub fn with_offsets(memory: &Memory) -> impl Iterator<Item = (&Region, u64)> {
    let mut next_offset = 0;
    memory.iter().map(move |region| {
        let offset = next_offset;
        next_offset += region.len();
        (region, offset)
    })
}

/// Maps zeroed RAM with dirty page tracking, for tests and fuzz targets. It is unmapped when dropped.
#[cfg(any(test, feature = "fuzzing"))]
pub fn for_tests(ranges: &[Range<u64>]) -> Memory {
    let region = |range: &Range<u64>| {
        let len = to_usize(range.end - range.start);
        let mapping = MmapRegionBuilder::new_with_bitmap(len, Some(AtomicBitmap::with_len(len)))
            .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
            .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_NORESERVE | libc::MAP_ANONYMOUS);
        Region::new(mapping.build().ok()?, GuestAddress(range.start))
    };
    let regions = ranges.iter().map(region).collect::<Option<_>>();
    let memory = regions.and_then(|regions| GuestMemoryMmap::from_regions(regions).ok());
    Arc::new(memory.expect("a test's memory is small"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use proptest::prelude::*;
    use vm_memory::Bytes;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn ram_of_any_size_starts_on_a_huge_page() {
        for backing in [Backing::Zeroes, Backing::Userfault] {
            for mib in [1, 3, 129] {
                let ranges = [0..mib * MIB, 4096 * MIB..(4096 + mib) * MIB];
                let memory = allocate(&ranges, &Machine::default(), &backing).unwrap();
                for region in memory.iter() {
                    assert_eq!(region.as_ptr() as u64 % HUGE_PAGE, 0, "{mib} MiB");
                }
            }
        }
    }

    /// Returns the guest's view of a memory file of two regions, which has data in these pages only.
    fn restored(pages: &[u64]) -> (Memory, Arc<File>) {
        let file = Arc::new(tempfile::tempfile().unwrap());
        file.set_len(14 * MIB).unwrap();
        for page in pages {
            file.write_all_at(&[1; 4096], page * PAGE).unwrap();
        }
        let ranges = [0..7 * MIB, 16 * MIB..23 * MIB];
        (allocate(&ranges, &Machine::default(), &Backing::file(file.clone())).unwrap(), file)
    }

    #[test]
    fn writing_to_a_large_hole_puts_nothing_in_the_page_cache() {
        let (memory, file) = restored(&[0]);
        memory.write_slice(&vec![1; to_usize(2 * MIB)], GuestAddress(4 * MIB)).unwrap();

        let whole = MmapRegionBuilder::new_with_bitmap(to_usize(14 * MIB), None);
        let whole = sys::map_aligned(whole, Some((&file, 0)), to_usize(14 * MIB)).unwrap();
        let whole = Region::new(whole.build().unwrap(), GuestAddress(0)).unwrap();
        let cached = sys::residency(&whole).unwrap();
        assert!(cached[0]);
        assert!(!cached[to_usize(4 * MIB / PAGE)..].contains(&true));
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn a_restored_guest_has_the_files_contents_wherever_the_holes_are(
            // The pages lie at the edges of mebibytes, where a mistake would show.
            places in prop::collection::vec((0u64..14, any::<bool>()), 0..5),
        ) {
            let page = |&(mib, is_last): &(u64, bool)| 256 * mib + if is_last { 255 } else { 0 };
            let pages = Vec::from_iter(places.iter().map(page));
            let (memory, _) = restored(&pages);
            for (region, offset) in with_offsets(&memory) {
                for index in 0..region.len() / PAGE {
                    let has_data = pages.contains(&(offset / PAGE + index));
                    prop_assert_eq!(sys::is_zero(region, to_usize(index)), !has_data);
                }
            }
        }
    }
}
