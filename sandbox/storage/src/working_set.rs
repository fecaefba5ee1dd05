//! Records a snapshot's working set, which makes it quick to restore. Nearly all of a clone's start
//! goes to page faults.
//!
//! Clones of one snapshot all write much the same pages first. One trial run shows which, and every
//! later VMM copies those before its guest runs. A second shows what they only read, which is mapped
//! ahead and can be shared in huge pages.
#![allow(unsafe_code, reason = "the page cache takes advice only through a mapping")]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::ptr::null_mut;

use bellglass_core::sparse;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use serde::{Deserialize, Serialize};

use crate::snapshot::{MEMORY, WORKING_SET};

const PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 << 20;

/// The most bytes that are copied ahead, and again that are mapped ahead. More would cost a clone that
/// does something else more than it could gain.
const MAX_AHEAD: u64 = 16 << 20;
/// Reads are tracked only in a snapshot with at most this much data, since that takes a copy of it all.
const MAX_TRACKED_DATA: u64 = 256 << 20;
/// The most huge pages that are shared. The lowest are chosen, so the guest's kernel is always
/// among them.
const MAX_HUGE_PAGES: usize = 16;

/// The parts of a snapshot's memory that a clone needs for its first command.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// Offsets and lengths in the memory file, as the VMM's `prefault` takes them.
    pub written: Vec<(u64, u64)>,
    /// The same for the pages that are only read, as the VMM's `premap` takes them.
    #[serde(default)]
    pub read: Vec<(u64, u64)>,
    /// The offsets of huge pages that are at least half in use.
    shared: Vec<u64>,
}

impl WorkingSet {
    /// Returns the spans that a clone must prefault for its diff to show what it reads too, unless they
    /// are too large. KVM counts every page as dirty that it maps writable, as it does a private copy.
    pub fn spans_to_track_reads(memory: &File) -> io::Result<Option<Vec<(u64, u64)>>> {
        let pages = pages_with_data(memory, MAX_TRACKED_DATA + PAGE)?;
        Ok((pages.len() as u64 * PAGE <= MAX_TRACKED_DATA).then(|| spans(pages)))
    }

    /// Works out a snapshot's working set, and has the host cache it in huge pages. `written` and
    /// `touched` are the memory of diff snapshots of clones that have run their first command. The
    /// second clone has had [`Self::spans_to_track_reads`].
    pub fn learn(memory: &File, written: &File, touched: Option<&File>) -> io::Result<Self> {
        let counts = bytes_in_each_huge_page(memory, memory.metadata()?.len())?.into_iter();
        let offsets = counts.filter(|(_, bytes)| *bytes >= HUGE_PAGE / 2).map(|(at, _)| at);
        let shared = Vec::from_iter(offsets.take(MAX_HUGE_PAGES));

        let written = pages_with_data(written, MAX_AHEAD)?;
        let touched = touched.map(|diff| pages_with_data(diff, 2 * MAX_AHEAD)).transpose()?;
        let mut read = &touched.unwrap_or_default() - &written;
        // KVM maps all of a huge page at once, unless a write has split it.
        for &start in shared.iter().filter(|&&start| collapse(memory, start).is_ok()) {
            let within = start..start + HUGE_PAGE;
            if written.range(within.clone()).next().is_none()
                && let Some(&first) = read.range(within.clone()).next()
            {
                read.retain(|page| *page == first || !within.contains(page));
            }
        }
        Ok(Self { written: spans(written), read: spans(read), shared })
    }

    /// Returns the working set of the snapshot in `folder`, which is empty if it has had no trial
    /// run.
    pub fn of(folder: &Path) -> io::Result<Self> {
        match fs::read(folder.join(WORKING_SET)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            json => Ok(serde_json::from_slice(&json?)?),
        }
    }

    /// Stores it with the snapshot in `folder`.
    pub fn store(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(WORKING_SET), serde_json::to_vec(self)?)
    }

    /// Calls [`Self::gather_huge_pages`] for the snapshot in `folder`. Errors are left for its
    /// restore to meet.
    pub fn warm(folder: &Path) {
        if let (Ok(set), Ok(memory)) = (Self::of(folder), File::open(folder.join(MEMORY))) {
            set.gather_huge_pages(&memory);
        }
    }

    /// Asks the host to cache the shared parts of `memory` in huge pages, which lasts until it evicts
    /// them. Returns how many it did: none before Linux 6.1, or on some file systems.
    pub fn gather_huge_pages(&self, memory: &File) -> usize {
        self.shared.iter().filter(|&&offset| collapse(memory, offset).is_ok()).count()
    }
}

/// Returns the offsets of the first pages of `file` that are not holes, up to `max_bytes` of them.
fn pages_with_data(file: &File, max_bytes: u64) -> io::Result<BTreeSet<u64>> {
    let mut pages = BTreeSet::new();
    for extent in sparse::extents(file, file.metadata()?.len()) {
        let Range { start, end } = extent?;
        for index in start / PAGE..end.div_ceil(PAGE) {
            if pages.len() as u64 * PAGE >= max_bytes {
                return Ok(pages);
            }
            pages.insert(index * PAGE);
        }
    }
    Ok(pages)
}

/// Joins neighbouring pages into offsets and lengths.
fn spans(pages: BTreeSet<u64>) -> Vec<(u64, u64)> {
    let pages = Vec::from_iter(pages);
    let runs = pages.chunk_by(|page, next| page + PAGE == *next);
    runs.map(|run| (run[0], run.len() as u64 * PAGE)).collect()
}

/// Returns how many bytes of data each huge page of `file` holds, by the page's offset.
fn bytes_in_each_huge_page(file: &File, len: u64) -> io::Result<BTreeMap<u64, u64>> {
    let mut counts = BTreeMap::new();
    for extent in sparse::extents(file, len) {
        let Range { mut start, end } = extent?;
        while start < end {
            let page = start - start % HUGE_PAGE;
            let share = end.min(page + HUGE_PAGE) - start;
            *counts.entry(page).or_default() += share;
            start += share;
        }
    }
    Ok(counts)
}

/// Asks the kernel to cache the 2 MiB of `file` at `offset` as one huge page.
fn collapse(file: &File, offset: u64) -> io::Result<()> {
    const LEN: usize = 2 << 20;
    // SAFETY: the file is mapped inside a reservation that was just made for it, nothing reads the
    // mapping, and the whole reservation is removed before anything else could use it.
    unsafe {
        let reserved = mmap_anonymous(null_mut(), 2 * LEN, ProtFlags::empty(), MapFlags::PRIVATE)?;
        let aligned = reserved.map_addr(|address| address.next_multiple_of(LEN));
        let mapped =
            mmap(aligned, LEN, ProtFlags::READ, MapFlags::PRIVATE | MapFlags::FIXED, file, offset);
        let outcome = mapped.map_err(io::Error::from).and_then(|start| {
            match libc::madvise(start, LEN, libc::MADV_COLLAPSE) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        });
        munmap(reserved, 2 * LEN)?;
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn file_with(extents: &[(u64, u64)]) -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(64 * MIB).unwrap();
        for &(start, len) in extents {
            file.write_all_at(&vec![1; len.try_into().unwrap()], start).unwrap();
        }
        file
    }

    #[test]
    fn huge_pages_are_for_what_is_half_full() {
        let memory = file_with(&[(MIB + PAGE, 4 * MIB), (12 * MIB, MIB / 2), (13 * MIB, MIB / 2)]);
        let written = [(5 * MIB, 2 * PAGE), (40 * MIB, PAGE)];
        let set = WorkingSet::learn(&memory, &file_with(&written), None).unwrap();
        assert_eq!(
            set,
            WorkingSet {
                written: written.into(),
                read: Vec::new(),
                shared: vec![2 * MIB, 4 * MIB, 12 * MIB]
            }
        );
    }

    #[test]
    fn what_is_read_is_what_is_touched_but_not_written() {
        let written = file_with(&[(PAGE, PAGE)]);
        let touched = file_with(&[(0, 3 * PAGE), (9 * MIB, PAGE)]);
        let set = WorkingSet::learn(&touched, &written, Some(&touched)).unwrap();
        assert_eq!(set.read, [(0, PAGE), (2 * PAGE, PAGE), (9 * MIB, PAGE)]);
    }

    #[test]
    fn the_lists_are_bounded() {
        let memory = file_with(&[(0, 40 * MIB)]);
        let set = WorkingSet::learn(&memory, &memory, Some(&memory)).unwrap();
        assert_eq!((&set.written[..], set.shared.len()), (&[(0, MAX_AHEAD)][..], MAX_HUGE_PAGES));
        assert!(set.read.iter().map(|(_, len)| len).sum::<u64>() <= MAX_AHEAD);
    }
}
