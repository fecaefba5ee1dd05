//! Has the host keep the dense parts of a new memory file in huge pages, if the file is on tmpfs.
//!
//! A clone then takes one fault for each 2 MiB that it only reads, such as its kernel's code, instead
//! of one for each 4 KiB.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use crate::memory::{HUGE_PAGE, cache_in_huge_page};
use crate::sparse;

/// The most huge pages that are made, since each is copied once. The lowest are chosen, so the guest's
/// kernel is among them.
const MAX_HUGE_PAGES: usize = 16;

/// Turns each 2 MiB of `file` that is at least half data into a huge page, which fills its holes.
pub fn gather(file: &File) -> io::Result<()> {
    if rustix::fs::fstatfs(file)?.f_type != libc::TMPFS_MAGIC {
        return Ok(());
    }
    let mut data_bytes = BTreeMap::<u64, u64>::new();
    for mut extent in sparse::extents(file, 0..u64::MAX)? {
        while !extent.is_empty() {
            let page = extent.start - extent.start % HUGE_PAGE;
            let end = extent.end.min(page + HUGE_PAGE);
            *data_bytes.entry(page).or_default() += end - extent.start;
            extent.start = end;
        }
    }
    let dense = data_bytes.into_iter().filter(|(_, bytes)| *bytes >= HUGE_PAGE / 2);
    dense.take(MAX_HUGE_PAGES).try_for_each(|(offset, _)| cache_in_huge_page(file, offset))
}
