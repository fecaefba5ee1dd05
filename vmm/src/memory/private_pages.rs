//! Finds the pages of a restored guest that may no longer be its memory file's, without touching any.
//!
//! Linux's `pagemap` tells a private copy from a page of the file. Without that file, as in a jail
//! that has no `/proc`, every resident page counts, and the caller has more pages to compare.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::GuestMemoryRegion;
use zerocopy::IntoBytes;

use super::{HUGE_PAGE, PAGE, Region, pages, sys, to_usize};

/// Pages are examined in blocks of this many, and a block with no resident page is passed over.
const BLOCK_PAGES: usize = to_usize(HUGE_PAGE / PAGE);

// These are the bits of an entry in `pagemap`.
const IS_PRESENT: u64 = 1 << 63;
const IS_SWAPPED: u64 = 1 << 62;
const IS_OF_A_FILE: u64 = 1 << 61;

/// Returns, in order, runs of offsets in `region` that include every page that has been written.
pub fn find(region: &Region) -> io::Result<Vec<Range<u64>>> {
    find_with(region, File::open("/proc/self/pagemap").ok().as_ref())
}

fn find_with(region: &Region, pagemap: Option<&File>) -> io::Result<Vec<Range<u64>>> {
    let mut residency = sys::residency_bytes(region)?;
    if pages::host_has_swapped() {
        residency.fill(1);
    }
    let mut runs = Vec::new();
    let mut entries = [0u64; BLOCK_PAGES];
    let block_starts = (0..region.len()).step_by(to_usize(HUGE_PAGE));
    for (start, block) in block_starts.zip(residency.chunks(BLOCK_PAGES)) {
        if *block == [0; BLOCK_PAGES][..block.len()] {
            continue;
        }
        let offsets = (start..).step_by(to_usize(PAGE));
        let Some(pagemap) = pagemap else {
            for (offset, _) in offsets.zip(block).filter(|(_, byte)| **byte & 1 != 0) {
                add_page(&mut runs, offset);
            }
            continue;
        };
        let entries = &mut entries[..block.len()];
        let first_page = (region.as_ptr() as u64 + start) / PAGE;
        pagemap.read_exact_at(entries.as_mut_bytes(), first_page * size_of::<u64>() as u64)?;
        for (offset, entry) in offsets.zip(entries) {
            if *entry & (IS_PRESENT | IS_SWAPPED) != 0 && *entry & IS_OF_A_FILE == 0 {
                add_page(&mut runs, offset);
            }
        }
    }
    Ok(runs)
}

/// Appends the page at `offset` to runs that all end at or before it.
pub(super) fn add_page(runs: &mut Vec<Range<u64>>, offset: u64) {
    match runs.last_mut() {
        Some(last) if last.end == offset => last.end += PAGE,
        _ => runs.push(offset..offset + PAGE),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

    use super::*;
    use crate::config::Machine;
    use crate::memory::{Backing, MIB, allocate};

    #[test]
    fn written_pages_are_found_either_way_and_pagemap_leaves_out_those_that_were_only_read() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(8 * MIB).unwrap();
        file.write_all_at(&[1; 8 * 4096], 0).unwrap();
        let ram = std::slice::from_ref(&(0..8 * MIB));
        let memory = allocate(ram, &Machine::default(), &Backing::file(Arc::new(file))).unwrap();
        assert_eq!(memory.read_obj::<u8>(GuestAddress(0)).unwrap(), 1);
        let written = [3 * PAGE, 7 * MIB];
        for address in written {
            memory.write_obj(2u8, GuestAddress(address)).unwrap();
        }

        let region = memory.iter().next().unwrap();
        assert_eq!(find(region).unwrap(), written.map(|start| start..start + PAGE));
        let without_pagemap = find_with(region, None).unwrap();
        for address in written {
            assert!(without_pagemap.iter().any(|run| run.contains(&address)), "{address}");
        }
    }
}
