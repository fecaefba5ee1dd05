//! Writes guest RAM to a snapshot's memory file, and tracks the dirty pages for diff snapshots.
//!
//! The pages that a file needs are found without touching any that the guest has not.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;

use vm_memory::bitmap::AtomicBitmap;
use vm_memory::{Bytes, GuestMemoryBackend, GuestMemoryError, MemoryRegionAddress, MmapRegion};

use super::{Backing, Memory, PAGE, Region, sys, to_usize, with_offsets};
use crate::sparse;

/// Writes every page that is not zero, and leaves holes for the rest.
pub fn write_all(memory: &Memory, backing: &Backing, file: &File) -> io::Result<()> {
    for (region, offset) in with_offsets(memory) {
        let mut wanted = maybe_written(region, offset, backing)?;
        if let Backing::File { file: source, .. } = backing {
            for extent in sparse::extents(source, offset..offset + region.size() as u64)? {
                wanted[pages_of(&extent, offset)].fill(true);
            }
        }
        for (page, is_wanted) in wanted.iter_mut().enumerate() {
            if *is_wanted && sys::is_zero(region, page) {
                *is_wanted = false;
            }
        }
        write(region, offset, &wanted, file)?;
    }
    Ok(())
}

/// Writes the pages that have changed since the last snapshot, zero or not: here a hole means
/// "as before". Without a bitmap, that is every page that may have changed since the start.
pub fn write_dirty(memory: &Memory, backing: &Backing, file: &File) -> io::Result<()> {
    for (region, offset) in with_offsets(memory) {
        let wanted = match bitmap(region) {
            Some(bitmap) => (0..bitmap.len()).map(|page| bitmap.is_bit_set(page)).collect(),
            None => maybe_written(region, offset, backing)?,
        };
        write(region, offset, &wanted, file)?;
    }
    Ok(())
}

/// Adds KVM's log of the pages that vCPUs wrote, one bit for each, to the pages that devices wrote.
pub fn merge_dirty_log(region: &Region, log: &[u64]) {
    let Some(bitmap) = bitmap(region) else { return };
    for (index, word) in log.iter().enumerate().filter(|(_, word)| **word != 0) {
        for bit in 0..64 {
            if word >> bit & 1 != 0 {
                bitmap.set_bit(64 * index + bit);
            }
        }
    }
}

/// Marks every page as clean, which starts the period that the next diff covers.
pub fn clear_dirty_pages(memory: &Memory) {
    memory.iter().filter_map(bitmap).for_each(AtomicBitmap::reset);
}

/// Returns the region's dirty page bitmap, if dirty pages are tracked.
pub fn bitmap(region: &Region) -> Option<&AtomicBitmap> {
    MmapRegion::bitmap(region).as_ref()
}

/// Returns, for each page, whether it may have been written. A page that was written is resident,
/// unless the host has swapped it out or it is mapped from a layer.
fn maybe_written(region: &Region, offset: u64, backing: &Backing) -> io::Result<Vec<bool>> {
    let mut pages = sys::residency(region)?;
    if host_has_swapped() || matches!(backing, Backing::Userfault) {
        pages.fill(true);
    }
    if let Backing::File { layered, .. } = backing {
        let within = offset..offset + region.size() as u64;
        for run in layered.iter().filter(|run| within.contains(&run.start)) {
            pages[pages_of(run, offset)].fill(true);
        }
    }
    Ok(pages)
}

/// Returns the numbers of the pages that a range of the memory file covers, in the region at `offset`.
fn pages_of(range: &Range<u64>, offset: u64) -> Range<usize> {
    to_usize((range.start - offset) / PAGE)..to_usize((range.end - offset).div_ceil(PAGE))
}

/// Returns whether the host has anything in swap, so that a written page need not be resident.
pub(super) fn host_has_swapped() -> bool {
    let host = rustix::system::sysinfo();
    host.freeswap < host.totalswap
}

/// Returns the error of the file behind a failed copy between it and guest RAM.
pub(super) fn io_error(error: GuestMemoryError) -> io::Error {
    match error {
        GuestMemoryError::IOError(error) => error,
        other => io::Error::other(other),
    }
}

fn write(region: &Region, offset: u64, wanted: &[bool], mut file: &File) -> io::Result<()> {
    for Range { start, end } in runs(wanted) {
        file.seek(SeekFrom::Start(offset + start))?;
        region
            .write_all_volatile_to(MemoryRegionAddress(start), &mut file, to_usize(end - start))
            .map_err(io_error)?;
    }
    Ok(())
}

/// Returns the byte ranges of the runs of neighbouring wanted pages.
fn runs(wanted: &[bool]) -> impl Iterator<Item = Range<u64>> {
    let mut end = 0;
    wanted.chunk_by(|page, next| page == next).filter_map(move |run| {
        let start = end;
        end += run.len() as u64 * PAGE;
        run[0].then_some(start..end)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::sync::Arc;

    use proptest::prelude::*;
    use vm_memory::GuestAddress;

    use super::*;
    use crate::config::Machine;
    use crate::memory::{MIB, allocate, release};
    use crate::testing::seeded;

    const RAM: [Range<u64>; 2] = [0..MIB, 8 * MIB..9 * MIB];

    fn saved(
        write: fn(&Memory, &Backing, &File) -> io::Result<()>,
        memory: &Memory,
        backing: &Backing,
    ) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * MIB).unwrap();
        write(memory, backing, &file).unwrap();
        clear_dirty_pages(memory);
        file
    }

    fn contents(file: &File) -> Vec<u8> {
        let mut bytes = vec![0; to_usize(2 * MIB)];
        file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    fn live(memory: &Memory) -> Vec<u8> {
        RAM.iter()
            .flat_map(|range| {
                let mut bytes = vec![0; to_usize(MIB)];
                memory.read_slice(&mut bytes, GuestAddress(range.start)).unwrap();
                bytes
            })
            .collect()
    }

    #[test]
    fn a_full_file_has_blocks_only_for_pages_that_are_not_zero() {
        let memory = crate::memory::for_tests(&RAM);
        for (address, byte) in [(PAGE, 1u8), (3 * PAGE, 0), (9 * MIB - 1, 2)] {
            memory.write_obj(byte, GuestAddress(address)).unwrap();
        }
        let file = saved(write_all, &memory, &Backing::Zeroes);
        assert_eq!(
            sparse::extents(&file, 0..2 * MIB).unwrap(),
            [PAGE..2 * PAGE, 2 * MIB - PAGE..2 * MIB]
        );
    }

    #[test]
    fn pages_of_a_mapped_file_are_saved_even_if_they_were_never_read() {
        let source = tempfile::tempfile().unwrap();
        source.set_len(2 * MIB).unwrap();
        source.write_all_at(b"cold", MIB + 5000).unwrap();
        source.sync_all().unwrap();
        rustix::fs::fadvise(&source, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        let source = Arc::new(source);
        let backing = Backing::file(source.clone());
        let memory = allocate(&RAM, &Machine::default(), &backing).unwrap();
        memory.write_slice(b"new", GuestAddress(7)).unwrap();

        let copy = contents(&saved(write_all, &memory, &backing));
        assert_eq!(&copy[7..10], b"new");
        assert_eq!(&copy[to_usize(MIB) + 5000..][..4], b"cold");
        assert_eq!(contents(&source)[7..10], [0; 3]);
    }

    proptest! {
        #![proptest_config(seeded(32))]

        #[test]
        fn a_chain_of_diffs_adds_up_to_the_memory(
            tracked: bool,
            generations in prop::collection::vec(
                prop::collection::vec((0usize..2, 0u64..16, 0u8..4), 0..12), 1..5,
            ),
        ) {
            let machine = Machine { track_dirty_pages: tracked, ..Machine::default() };
            let memory = allocate(&RAM, &machine, &Backing::Zeroes).unwrap();
            let base = saved(write_all, &memory, &Backing::Zeroes);
            for changes in generations {
                for (region, page, byte) in changes {
                    let start = RAM[region].start + page * PAGE;
                    match byte {
                        3 if tracked => _ = release(&memory, start..start + PAGE).unwrap(),
                        _ => memory.write_slice(&[byte; 2], GuestAddress(start + PAGE - 1)).unwrap(),
                    }
                }
                sparse::overlay(&saved(write_dirty, &memory, &Backing::Zeroes), &base).unwrap();
            }
            prop_assert!(contents(&base) == live(&memory));
        }
    }
}
