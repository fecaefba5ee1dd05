//! The memory figures that a guest reports.

use crate::virtio::Buffers;

/// In the order of their tags.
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
/// Leaves room for tags that later kernels add.
const MAX_ENTRIES: usize = 256;

#[derive(Default)]
pub struct Statistics([Option<u64>; NAMES.len()]);

impl Statistics {
    pub fn update(&mut self, mut entries: Buffers) {
        for _ in 0..MAX_ENTRIES {
            let Ok([low, high, value @ ..]) = entries.read_array::<10>() else { break };
            if let Some(slot) = self.0.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
                *slot = Some(u64::from_le_bytes(value));
            }
        }
    }

    pub fn known(&self) -> impl Iterator<Item = (&'static str, u64)> {
        NAMES.into_iter().zip(self.0).filter_map(|(name, value)| Some((name, value?)))
    }
}
