//! Parses the memory figures that a guest reports on the balloon's statistics queue.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::virtio::Buffers;

/// The API's names for the figures, in the order of their tags.
const NAMES: [&str; 16] = [
    "swap_in",
    "swap_out",
    "major_faults",
    "minor_faults",
    "free_memory",
    "total_memory",
    "available_memory",
    "disk_caches",
    "hugetlb_allocations",
    "hugetlb_failures",
    "oom_kill",
    "alloc_stall",
    "async_scan",
    "direct_scan",
    "async_reclaim",
    "direct_reclaim",
];
/// The most entries that are read from one report. It leaves room for tags that later kernels add.
const MAX_ENTRIES: usize = 256;

/// The guest's latest figures, by tag.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Statistics(BTreeMap<u16, u64>);

impl Statistics {
    /// Reads a report, whose entries are each a 16-bit tag and a 64-bit value. Unknown tags are
    /// skipped.
    pub fn update(&mut self, mut entries: Buffers) {
        for _ in 0..MAX_ENTRIES {
            let Ok([low, high, value @ ..]) = entries.read_array::<10>() else { break };
            let tag = u16::from_le_bytes([low, high]);
            if usize::from(tag) < NAMES.len() {
                self.0.insert(tag, u64::from_le_bytes(value));
            }
        }
    }

    /// Returns the figures that the guest has reported, by name.
    pub fn known(&self) -> impl Iterator<Item = (&'static str, u64)> {
        (0..).zip(NAMES).filter_map(|(tag, name)| Some((name, *self.0.get(&tag)?)))
    }
}
