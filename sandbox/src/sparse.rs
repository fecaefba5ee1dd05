//! Files that are mostly holes.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The parts of the first `len` bytes that are not holes, in order. Moves the file's offset.
pub fn extents(file: &File, len: u64) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = match seek(file, SeekFrom::Data(std::mem::replace(&mut end, len))) {
            Ok(start) if start < len => start,
            Ok(_) | Err(Errno::NXIO) => return None,
            Err(error) => return Some(Err(error.into())),
        };
        // Whoever else has the file open may be punching holes, and must not hold us here.
        let hole = seek(file, SeekFrom::Hole(start)).map(|hole| hole.clamp(start + 1, len));
        Some(hole.inspect(|&hole| end = hole).map(|hole| start..hole).map_err(Into::into))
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
    use std::os::unix::fs::{FileExt, MetadataExt};

    use super::*;

    #[test]
    fn a_copy_keeps_data_and_holes_and_stops_at_its_length() {
        const LEN: u64 = 1 << 30;
        let [from, to] = [(); 2].map(|()| tempfile::tempfile().unwrap());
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
        assert!(copied.len() == LEN && copied.blocks() * 512 < LEN / 100, "{copied:?}");
    }
}
