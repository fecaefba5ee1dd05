//! Gives a restored guest the pages that it is about to write, before it asks.
//!
//! Otherwise the guest takes three exits for each: to read the shared page, to have it
//! copied, and to map the copy.

use std::io;
use std::ops::Range;

use vm_memory::GuestMemoryRegion;

use super::{Memory, PAGE, sys, with_offsets};
use crate::config::{Invalid, ensure};

/// The guest's addresses that are made ready before it runs.
#[derive(Default)]
pub struct WorkingSet {
    /// The pages that it gets its own copies of.
    pub written: Vec<Range<u64>>,
    /// The pages that KVM maps, beside those.
    pub mapped: Vec<Range<u64>>,
}

/// Turns offsets and lengths in a memory file into the guest's addresses. `field` names them in an
/// error.
pub fn locate(
    memory: &Memory,
    field: &str,
    spans: &[(u64, u64)],
) -> Result<Vec<Range<u64>>, Invalid> {
    let mut ranges = Vec::with_capacity(spans.len());
    for &(start, len) in spans {
        let end = start.saturating_add(len);
        let mut found = 0;
        for (region, offset) in with_offsets(memory) {
            let part = start.max(offset)..end.min(offset + region.len());
            if !part.is_empty() {
                let address = |at| region.start_addr().0 + (at - offset);
                ranges.push(address(part.start)..address(part.end));
                found += part.end - part.start;
            }
        }
        ensure!(
            found == len && (start | len).is_multiple_of(PAGE),
            "{field}: [{start}, {len}] is not an offset and a length of whole pages in the memory file"
        );
    }
    Ok(ranges)
}

/// Gives the guest its own writable copy of each page in `ranges`.
pub fn populate(memory: &Memory, ranges: &[Range<u64>]) -> io::Result<()> {
    ranges.iter().try_for_each(|range| sys::make_writable(memory, range.clone()))
}

#[cfg(test)]
mod tests {
    use vm_memory::GuestMemoryBackend;

    use super::*;
    use crate::memory::{MIB, for_tests};

    const RAM: [Range<u64>; 2] = [0..MIB, 8 * MIB..9 * MIB];

    #[test]
    fn a_span_follows_memory_across_the_hole_and_only_it_is_populated() {
        let memory = for_tests(&RAM);
        let ranges = locate(&memory, "prefault", &[(MIB - PAGE, 3 * PAGE)]).unwrap();
        assert_eq!(ranges, [MIB - PAGE..MIB, 8 * MIB..8 * MIB + 2 * PAGE]);
        populate(&memory, &ranges).unwrap();
        let resident = |region| {
            sys::residency(region).unwrap().into_iter().filter(|&is_resident| is_resident).count()
        };
        assert_eq!(Vec::from_iter(memory.iter().map(resident)), [1, 2]);
    }

    #[test]
    fn spans_of_part_of_a_page_or_past_the_end_are_refused() {
        let memory = for_tests(&RAM);
        for span in
            [(1, PAGE), (0, 1), (2 * MIB, PAGE), (PAGE, 2 * MIB), (PAGE, 0u64.wrapping_sub(PAGE))]
        {
            let error = locate(&memory, "prefault", &[span]).unwrap_err().0;
            assert!(error.contains("not an offset and a length of whole pages"), "{error}");
        }
    }
}
