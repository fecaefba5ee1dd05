//! Records a snapshot's working set, which makes it quick to restore. Nearly all of a clone's start
//! goes to page faults.
//!
//! Clones of one snapshot all write much the same pages first. One trial run shows which, and every
//! later VMM copies those before its guest runs. What they only read can be shared in huge pages.
#![allow(unsafe_code, reason = "the page cache takes advice only through a mapping")]

use std::collections::BTreeMap;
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

/// The most bytes that are copied ahead. More would cost a clone that does something else more than
/// it could gain.
const MAX_WRITTEN: u64 = 16 << 20;
/// The most huge pages that are shared. The lowest are chosen, so the guest's kernel is always
/// among them.
const MAX_HUGE_PAGES: usize = 16;

/// The parts of a snapshot's memory that a clone needs for its first command.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkingSet {
    /// Offsets and lengths in the memory file, as the VMM's `prefault` takes them.
    pub written: Vec<(u64, u64)>,
    /// The offsets of huge pages that are at least half in use.
    shared: Vec<u64>,
}

impl WorkingSet {
    /// Works out a snapshot's working set. `diff` is the memory of a diff snapshot of a clone that
    /// has run its first command.
    pub fn learn(memory: &File, diff: &File) -> io::Result<Self> {
        let len = memory.metadata()?.len();
        let mut written = Vec::new();
        let mut total = 0;
        for extent in sparse::extents(diff, len) {
            let extent = extent?;
            let start = extent.start / PAGE * PAGE;
            let end = extent.end.next_multiple_of(PAGE);
            total += end - start;
            if total > MAX_WRITTEN {
                break;
            }
            written.push((start, end - start));
        }
        let counts = bytes_in_each_huge_page(memory, len)?.into_iter();
        let offsets = counts.filter(|(_, bytes)| *bytes >= HUGE_PAGE / 2).map(|(at, _)| at);
        Ok(Self { shared: offsets.take(MAX_HUGE_PAGES).collect(), written })
    }

    /// Returns the working set of the snapshot in `folder`, which is empty if it has had no trial
    /// run.
    pub fn of(folder: &Path) -> io::Result<Self> {
        match fs::read(folder.join(WORKING_SET)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            json => Ok(serde_json::from_slice(&json?)?),
        }
    }

    /// Works out the working set from `diff`, and stores it with the snapshot in `folder`.
    pub fn add_to(folder: &Path, diff: &File) -> io::Result<()> {
        let set = Self::learn(&File::open(folder.join(MEMORY))?, diff)?;
        fs::write(folder.join(WORKING_SET), serde_json::to_vec(&set)?)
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
        let set = WorkingSet::learn(&memory, &file_with(&written)).unwrap();
        assert_eq!(
            set,
            WorkingSet { written: written.into(), shared: vec![2 * MIB, 4 * MIB, 12 * MIB] }
        );
    }

    #[test]
    fn both_lists_are_bounded() {
        let diff = file_with(&[(0, PAGE), (30 * MIB, MAX_WRITTEN)]);
        let set = WorkingSet::learn(&file_with(&[(0, 40 * MIB)]), &diff).unwrap();
        assert_eq!((set.written.len(), set.shared.len()), (1, MAX_HUGE_PAGES));
    }
}
