//! Finds and reads the files of one log.
//!
//! A log starts in `NAME`, and rolls on to `NAME.d/000002.jsonl`, `NAME.d/000003.jsonl` and so on.
//! The segments, joined in that order, are the log.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::folders::unless_missing;

/// The number of the segment that has the log's own name.
pub const FIRST: u32 = 1;

/// Returns the folder of the segments after the first.
pub fn folder(log: &Path) -> PathBuf {
    let mut name = log.as_os_str().to_owned();
    name.push(".d");
    name.into()
}

/// Returns the path of the segment with this number.
pub fn path(log: &Path, number: u32) -> PathBuf {
    if number == FIRST { log.to_owned() } else { folder(log).join(format!("{number:06}.jsonl")) }
}

/// Returns the numbers of the segments after the first, in order.
pub fn later(log: &Path) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    for entry in unless_missing(fs::read_dir(folder(log)))?.into_iter().flatten() {
        let name = entry?.file_name();
        let number = name.to_str().and_then(|name| name.strip_suffix(".jsonl")?.parse().ok());
        if let Some(number) = number
            && number > FIRST
        {
            numbers.push(number);
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Returns the size of all the log's segments together.
pub fn size(log: &Path) -> io::Result<u64> {
    // Listing comes first, so that only the last segment that is measured can still grow.
    let numbers = later(log)?;
    Ok(fs::metadata(log)?.len() + size_of(log, &numbers)?)
}

fn size_of(log: &Path, numbers: &[u32]) -> io::Result<u64> {
    let mut size = 0;
    for number in numbers {
        size += unless_missing(fs::metadata(path(log, *number)))?.map_or(0, |file| file.len());
    }
    Ok(size)
}

/// Returns when the log was last written to.
pub fn modified(log: &Path) -> io::Result<SystemTime> {
    let last = later(log)?.pop().unwrap_or(FIRST);
    fs::metadata(path(log, last))?.modified()
}

/// Reads all the segments of a log as one stream, also while the log grows and rolls on.
pub struct LogFile {
    first: File,
    /// The path of the first segment. A log that came as an open file has no other segments.
    path: Option<PathBuf>,
    /// The segment that is being read, unless that is the first.
    later: Option<LaterSegment>,
}

struct LaterSegment {
    file: File,
    number: u32,
    /// The offset of the segment's first byte in the whole log.
    start: u64,
}

impl From<File> for LogFile {
    fn from(first: File) -> Self {
        Self { first, path: None, later: None }
    }
}

impl LogFile {
    /// Opens the log whose first segment is at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let first = File::open(path)?;
        let path = first.metadata()?.is_file().then(|| path.to_owned());
        Ok(Self { first, path, later: None })
    }

    /// Returns the first segment, which a writer keeps locked.
    pub fn first(&self) -> &File {
        &self.first
    }

    /// Returns the paths of the segments after the first.
    pub fn later_paths(&self) -> io::Result<Vec<PathBuf>> {
        let Some(log) = &self.path else { return Ok(Vec::new()) };
        Ok(later(log)?.into_iter().map(|number| path(log, number)).collect())
    }

    /// Returns the size of all the log's segments together.
    pub fn size(&self) -> io::Result<u64> {
        let Some(log) = &self.path else { return Ok(self.first.metadata()?.len()) };
        let numbers = later(log)?;
        Ok(self.first.metadata()?.len() + size_of(log, &numbers)?)
    }

    /// Makes the next read begin at `offset` in the whole log.
    pub fn seek_to(&mut self, offset: u64) -> io::Result<()> {
        self.later.take_if(|segment| segment.start > offset);
        while offset > self.end_of_current()? {
            let Some((file, number)) = self.open_next()? else { break };
            // The current segment has its final size only now that the next one is there.
            let start = self.end_of_current()?;
            if offset >= start {
                self.later = Some(LaterSegment { file, number, start });
            }
        }
        let start = self.later.as_ref().map_or(0, |segment| segment.start);
        self.current().seek(SeekFrom::Start(offset - start)).map(drop)
    }

    fn current(&self) -> &File {
        self.later.as_ref().map_or(&self.first, |segment| &segment.file)
    }

    fn end_of_current(&self) -> io::Result<u64> {
        let start = self.later.as_ref().map_or(0, |segment| segment.start);
        Ok(start + self.current().metadata()?.len())
    }

    /// Opens the next segment that holds anything. A missing one is passed over, since a damaged
    /// log must still be readable, and `verify` finds the gap.
    fn open_next(&self) -> io::Result<Option<(File, u32)>> {
        let Some(log) = &self.path else { return Ok(None) };
        let open = |number| match unless_missing(File::open(path(log, number)))? {
            Some(file) if file.metadata()?.len() > 0 => Ok(Some((file, number))),
            _ => io::Result::Ok(None),
        };
        let current = self.later.as_ref().map_or(FIRST, |segment| segment.number);
        if let Some(number) = current.checked_add(1)
            && let Some(next) = open(number)?
        {
            return Ok(Some(next));
        }
        for number in later(log)?.into_iter().filter(|number| *number > current) {
            if let Some(next) = open(number)? {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }
}

impl Read for LogFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.current().read(buffer)?;
            if len > 0 || buffer.is_empty() {
                return Ok(len);
            }
            let Some((file, number)) = self.open_next()? else { return Ok(0) };
            // The writer may have finished the current segment since the read above.
            let len = self.current().read(buffer)?;
            if len > 0 {
                return Ok(len);
            }
            self.later = Some(LaterSegment { file, number, start: self.end_of_current()? });
        }
    }
}
