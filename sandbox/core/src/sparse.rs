//! Reads and copies files that are mostly holes, such as disks and snapshots of memory.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The unit in which [`for_each_chunk`] reads.
pub const BLOCK: usize = 4096;

/// The most that [`for_each_chunk`] reads at once.
pub const CHUNK: usize = 1 << 20;

/// What [`for_each_chunk`] reads at once from a small file, for which a large buffer would cost more
/// page faults than it saved calls.
const SMALL_CHUNK: usize = 64 << 10;
const SMALL_FILE: u64 = 16 << 20;

/// Returns the parts of the first `len` bytes that are not holes, in order. Moves the file's
/// offset.
pub fn extents(file: &File, len: u64) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        // Unless an extent is found below, the next call starts at `len` and ends the iteration.
        let from = end;
        end = len;
        let start = match seek(file, SeekFrom::Data(from)) {
            Ok(start) if start < len => start,
            Ok(_) | Err(Errno::NXIO) => return None,
            Err(error) => return Some(Err(error.into())),
        };
        // Another process may be punching holes. Each extent is at least one byte long, so that the
        // iteration still ends.
        let hole = seek(file, SeekFrom::Hole(start)).map(|hole| hole.clamp(start + 1, len));
        match hole {
            Ok(hole) => {
                end = hole;
                Some(Ok(start..hole))
            }
            Err(error) => Some(Err(error.into())),
        }
    })
}

/// Reads all that is not a hole, in order, and gives `visit` each chunk with its offset.
///
/// A chunk starts at a multiple of [`BLOCK`], and is whole blocks unless it ends the file.
pub fn for_each_chunk(
    file: &File,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let found = file.metadata()?;
    let len = found.len();
    let most = if found.blocks() * 512 <= SMALL_FILE { SMALL_CHUNK } else { CHUNK };
    let mut buffer = vec![0; most];
    let mut offset = 0;
    for extent in extents(file, len) {
        let Range { start, end } = extent?;
        offset = offset.max(start - start % BLOCK as u64);
        let end = end.next_multiple_of(BLOCK as u64).min(len);
        while offset < end {
            let size = usize::try_from(end - offset).map_or(most, |left| left.min(most));
            file.read_exact_at(&mut buffer[..size], offset)?;
            visit(offset, &buffer[..size])?;
            offset += size as u64;
        }
    }
    Ok(())
}

/// Gives `update` a file's length, and each block that is not all zeros with its offset. That is what a
/// checksum or a digest covers, so that a copy by a tool that fills or makes holes still matches.
pub fn describe_contents(file: &File, mut update: impl FnMut(&[u8])) -> io::Result<()> {
    update(&file.metadata()?.len().to_le_bytes());
    for_each_chunk(file, |start, chunk| {
        for (offset, block) in (start..).step_by(BLOCK).zip(chunk.chunks(BLOCK)) {
            if *block != [0; BLOCK][..block.len()] {
                update(&offset.to_le_bytes());
                update(block);
            }
        }
        Ok(())
    })
}

/// Makes the empty file `to` a copy of the first `len` bytes of `from`. Moves both their offsets.
///
/// Holes cost nothing, and a file system that can share blocks between files does so.
pub fn copy(from: &File, mut to: &File, len: u64) -> io::Result<()> {
    to.set_len(len)?;
    for extent in extents(from, len) {
        let Range { start, end } = extent?;
        seek(from, SeekFrom::Start(start))?;
        seek(to, SeekFrom::Start(start))?;
        if io::copy(&mut from.take(end - start), &mut to)? < end - start {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_data_and_holes_and_stops_at_its_length() {
        const LEN: u64 = 1 << 30;
        let from = tempfile::tempfile().unwrap();
        let to = tempfile::tempfile().unwrap();
        for offset in [0, 5 * 4096 - 2, LEN - 4, LEN, 2 * LEN] {
            from.write_all_at(b"data", offset).unwrap();
        }
        copy(&from, &to, LEN).unwrap();
        for offset in [0, 5 * 4096 - 2, LEN - 4] {
            let mut found = [0; 4];
            to.read_exact_at(&mut found, offset).unwrap();
            assert_eq!(&found, b"data");
        }
        let copied = to.metadata().unwrap();
        assert_eq!(copied.len(), LEN);
        assert!(copied.blocks() * 512 < LEN / 100, "{copied:?}");
    }
}
