//! Writes and loads a memory layer, which holds only the pages in which a restored guest differs from
//! the memory file that it was restored from. That file is the layer's base.
//!
//! A layer has no holes, so any tool can copy it. docs/vmm/snapshots.md describes the format.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use vm_memory::{Bytes, GuestMemoryRegion, MemoryRegionAddress};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Memory, PAGE, Region, pages, private_pages, sys, to_usize, with_offsets};

const MAGIC: [u8; 8] = *b"BGLLAYR\n";
const VERSION: u32 = 1;

/// A run of at least this many bytes is mapped from the layer, so that clones share it and a load
/// does not read it. A shorter one is cheaper to copy.
const SHORTEST_MAPPED_RUN: u64 = 16 * PAGE;
/// The most runs that are mapped. Each splits a mapping in three, and Linux allows a process 65,530.
const MAX_MAPPED_RUNS: usize = 16_384;

/// How many bytes of the base are read at once, to be compared with the guest's.
const COMPARED_AT_ONCE: u64 = 16 * PAGE;

/// The stamp of a snapshot, which ties its files together.
type Stamp = [u8; 16];

/// The start of a layer's file. The runs follow it, and then their pages from the next page boundary.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    run_count: U32,
    memory_size: U64,
    stamp: Stamp,
    base_stamp: Stamp,
}

/// The offset and the length of neighbouring pages in the memory file.
type Run = [U64; 2];

/// A layer whose header and list of runs have been checked.
pub struct Layer {
    file: File,
    pub memory_size: u64,
    pub stamp: Stamp,
    pub base_stamp: Stamp,
    /// The ranges of the memory file that the layer replaces, in order.
    runs: Vec<Range<u64>>,
}

/// The ranges of the memory file that loading a layer has replaced, by the way in which it did so.
#[derive(Default)]
pub struct Loaded {
    pub mapped: Vec<Range<u64>>,
    pub copied: Vec<Range<u64>>,
}

impl Layer {
    /// Reads and checks all of a layer but its pages.
    pub fn open(file: File) -> io::Result<Self> {
        let invalid = |why: &str| io::Error::new(io::ErrorKind::InvalidData, why);
        let file_len = file.metadata()?.len();
        let mut header = Header::new_zeroed();
        if file.read_exact_at(header.as_mut_bytes(), 0).is_err() || header.magic != MAGIC {
            return Err(invalid("it is not a memory layer; only a Layer snapshot writes one"));
        }
        if header.version != VERSION {
            let version = header.version;
            return Err(invalid(&format!(
                "it has format {version}, but this build reads format {VERSION}; upgrade the VMM"
            )));
        }
        let memory_size = header.memory_size.get();
        let run_count = u64::from(header.run_count.get());
        // Each run has at least a page in the file, so this also bounds what is allocated.
        if run_count > file_len / PAGE {
            return Err(invalid("it is truncated"));
        }
        let mut listed = vec![Run::new_zeroed(); to_usize(run_count)];
        file.read_exact_at(listed.as_mut_bytes(), size_of::<Header>() as u64)?;

        let mut runs: Vec<Range<u64>> = Vec::with_capacity(listed.len());
        for [start, len] in listed {
            let run = start.get()..start.get().saturating_add(len.get());
            let is_in_order = runs.last().is_none_or(|previous| previous.end <= run.start);
            let is_whole_pages = (run.start | run.end).is_multiple_of(PAGE) && !run.is_empty();
            if !is_in_order || !is_whole_pages || run.end > memory_size {
                return Err(invalid("its list of pages is damaged"));
            }
            runs.push(run);
        }
        let pages_len: u64 = runs.iter().map(|run| run.end - run.start).sum();
        if pages_start(runs.len()).checked_add(pages_len) != Some(file_len) {
            return Err(invalid("its length is not that of the pages that it lists"));
        }
        Ok(Self { file, memory_size, stamp: header.stamp, base_stamp: header.base_stamp, runs })
    }

    /// Lays the pages over `memory`, which is the base's and which nothing uses yet. They are marked
    /// dirty, since the next diff is to be merged onto the base.
    pub fn load(&self, memory: &Memory) -> io::Result<Loaded> {
        let mut loaded = Loaded::default();
        let mut position = pages_start(self.runs.len());
        for run in &self.runs {
            for (region, offset) in with_offsets(memory) {
                let part = run.start.max(offset)..run.end.min(offset + region.len());
                if part.is_empty() {
                    continue;
                }
                let len = part.end - part.start;
                let in_region = part.start - offset..part.end - offset;
                if let Some(bitmap) = pages::bitmap(region) {
                    bitmap.set_addr_range(to_usize(in_region.start), to_usize(len));
                }
                if len >= SHORTEST_MAPPED_RUN && loaded.mapped.len() < MAX_MAPPED_RUNS {
                    sys::replace_with_file(region, in_region, &self.file, position)?;
                    loaded.mapped.push(part);
                } else {
                    sys::read_from_file(region, in_region, &self.file, position)?;
                    loaded.copied.push(part);
                }
                position += len;
            }
        }
        Ok(loaded)
    }
}

/// Returns the offset in a layer's file at which its pages start.
fn pages_start(run_count: usize) -> u64 {
    ((size_of::<Header>() + run_count * size_of::<Run>()) as u64).next_multiple_of(PAGE)
}

/// Writes the pages of `memory` that differ from `base`. `mapped` are the ranges that an earlier layer
/// has replaced without copying them.
pub fn write(
    memory: &Memory,
    (base, mapped): (&File, &[Range<u64>]),
    (stamp, base_stamp): (Stamp, Stamp),
    mut file: &File,
) -> io::Result<()> {
    let mut changes = Vec::new();
    let mut memory_size = 0;
    for (region, offset) in with_offsets(memory) {
        memory_size += region.len();
        let mut candidates = private_pages::find(region)?;
        let in_region = mapped.iter().filter(|run| (offset..memory_size).contains(&run.start));
        candidates.extend(in_region.map(|run| run.start - offset..run.end - offset));
        candidates.sort_unstable_by_key(|run| run.start);
        let changed = differing(region, base, offset, &candidates)?;
        changes.extend(changed.into_iter().map(|run| (region, offset, run)));
    }

    let header = Header {
        magic: MAGIC,
        version: VERSION.into(),
        run_count: u32::try_from(changes.len()).map_err(io::Error::other)?.into(),
        memory_size: memory_size.into(),
        stamp,
        base_stamp,
    };
    let mut start = header.as_bytes().to_vec();
    for (_, offset, run) in &changes {
        let listed: Run = [(offset + run.start).into(), (run.end - run.start).into()];
        start.extend(listed.as_bytes());
    }
    start.resize(to_usize(pages_start(changes.len())), 0);
    file.write_all(&start)?;
    for (region, _, run) in changes {
        let len = to_usize(run.end - run.start);
        let written = region.write_all_volatile_to(MemoryRegionAddress(run.start), &mut file, len);
        written.map_err(pages::io_error)?;
    }
    Ok(())
}

/// Returns the runs of those pages among `candidates` that differ from the base. The candidates are
/// offsets in the region, are in order, and may overlap.
fn differing(
    region: &Region,
    base: &File,
    region_offset: u64,
    candidates: &[Range<u64>],
) -> io::Result<Vec<Range<u64>>> {
    let mut changed = Vec::new();
    let mut buffer = vec![0; to_usize(COMPARED_AT_ONCE)];
    let mut next = 0;
    for candidate in candidates {
        next = next.max(candidate.start);
        while next < candidate.end {
            let original = &mut buffer[..to_usize(COMPARED_AT_ONCE.min(candidate.end - next))];
            base.read_exact_at(original, region_offset + next)?;
            for page in original.as_chunks().0 {
                if !sys::page_equals(region, to_usize(next / PAGE), page) {
                    private_pages::add_page(&mut changed, next);
                }
                next += PAGE;
            }
        }
    }
    Ok(changed)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::sync::Arc;

    use proptest::prelude::*;
    use vm_memory::GuestAddress;

    use super::*;
    use crate::config::Machine;
    use crate::memory::{Backing, MIB, allocate, release};
    use crate::testing::seeded;

    const RAM: [Range<u64>; 2] = [0..3 * MIB, 8 * MIB..11 * MIB];
    const STAMPS: (Stamp, Stamp) = ([1; 16], [2; 16]);

    /// Returns a memory file that has data in its first mebibyte and around the end of the first region.
    fn base() -> Arc<File> {
        let file = tempfile::tempfile().unwrap();
        file.set_len(6 * MIB).unwrap();
        file.write_all_at(&vec![7; to_usize(MIB)], 0).unwrap();
        file.write_all_at(&[9; 8192], 3 * MIB - PAGE).unwrap();
        Arc::new(file)
    }

    fn restored(base: &Arc<File>) -> Memory {
        allocate(&RAM, &Machine::default(), &Backing::file(base.clone())).unwrap()
    }

    fn saved(memory: &Memory, base: &File, mapped: &[Range<u64>]) -> File {
        let file = tempfile::tempfile().unwrap();
        write(memory, (base, mapped), STAMPS, &file).unwrap();
        file
    }

    fn contents(memory: &Memory) -> Vec<u8> {
        let mut bytes = vec![0; to_usize(6 * MIB)];
        for (half, range) in bytes.chunks_mut(to_usize(3 * MIB)).zip(RAM) {
            memory.read_slice(half, GuestAddress(range.start)).unwrap();
        }
        bytes
    }

    #[test]
    fn a_layer_holds_only_what_differs_from_its_base() {
        let base = base();
        let memory = restored(&base);
        // Every page is read, one is written with what it held, and two are changed.
        contents(&memory);
        memory.write_obj(7u8, GuestAddress(PAGE)).unwrap();
        memory.write_obj(0u8, GuestAddress(2 * PAGE)).unwrap();
        memory.write_obj(1u8, GuestAddress(10 * MIB)).unwrap();
        let file = saved(&memory, &base, &[]);
        assert_eq!(file.metadata().unwrap().size(), 3 * PAGE);
        let layer = Layer::open(file).unwrap();
        assert_eq!(layer.runs, [2 * PAGE..3 * PAGE, 5 * MIB..5 * MIB + PAGE]);
        assert_eq!((layer.stamp, layer.base_stamp), STAMPS);
    }

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn each_generation_of_layers_restores_the_whole_memory(
            generations in prop::collection::vec(
                prop::collection::vec((0usize..2, 0u64..728, 1u64..40, 0u8..9), 0..6), 1..4,
            ),
        ) {
            let base = base();
            let mut memory = restored(&base);
            let mut mapped = Vec::new();
            for changes in generations {
                for (region, page, pages, byte) in changes {
                    let start = RAM[region].start + page * PAGE;
                    if byte == 8 {
                        release(&memory, start..start + pages * PAGE).unwrap();
                    } else {
                        let bytes = vec![byte; to_usize(pages * PAGE)];
                        memory.write_slice(&bytes, GuestAddress(start)).unwrap();
                    }
                }
                let layer = Layer::open(saved(&memory, &base, &mapped)).unwrap();
                let clone = restored(&base);
                mapped = layer.load(&clone).unwrap().mapped;
                // A third clone is compared, so that the next generation starts with unread pages.
                let witness = restored(&base);
                layer.load(&witness).unwrap();
                prop_assert!(contents(&witness) == contents(&memory));
                memory = clone;
            }
        }

        #[test]
        fn a_damaged_or_shortened_layer_is_refused_or_stays_inside_the_memory(
            damage in prop::collection::vec((0u64..90, any::<u8>()), 1..4),
            cut in prop::option::of(0..3 * PAGE),
        ) {
            let base = base();
            let memory = restored(&base);
            memory.write_obj(1u8, GuestAddress(0)).unwrap();
            memory.write_obj(1u8, GuestAddress(10 * MIB)).unwrap();
            let file = saved(&memory, &base, &[]);
            for (offset, byte) in damage {
                file.write_all_at(&[byte], offset).unwrap();
            }
            if let Some(len) = cut {
                file.set_len(len).unwrap();
            }
            if let Ok(layer) = Layer::open(file) {
                prop_assert!(cut.is_none());
                layer.load(&restored(&base)).unwrap();
            }
        }
    }
}
