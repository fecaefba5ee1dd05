//! Reads the records for a view from a file or a pipe, as it is or as it grows.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellglass_audit::{Event, LogFile, PublicKey, Reader, Report, Verdict, verify};

use crate::{Entry, EventFormatter};

const POLL: Duration = Duration::from_millis(100);

/// A view that is given a log's entries in order.
pub trait Visitor {
    /// Takes the next entry. An error ends the reading.
    fn visit(&mut self, entry: &Entry) -> Result<()>;

    /// Tells the view that there is nothing more to read, for now or for good.
    fn caught_up(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(&Entry) -> Result<()>> Visitor for F {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        self(entry)
    }
}

/// What went wrong while a log was read, without ending the reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flaws {
    pub unreadable_lines: u64,
    /// Whether a log that was followed has no end, and nobody is writing it.
    pub writer_gone: bool,
}

/// The outcome of an attempt to verify a log.
pub enum Check {
    Made(Report),
    /// Nothing could be found out, for this reason.
    Impossible(String),
}

impl Check {
    /// Returns whether the log was verified up to a signed end.
    pub fn is_intact(&self) -> bool {
        matches!(self, Self::Made(Report { verdict: Verdict::Intact, .. }))
    }

    /// Returns the outcome in words, for a reader.
    pub fn sentence(&self) -> String {
        match self {
            Self::Made(report) => report.to_string(),
            Self::Impossible(why) => format!("NOT VERIFIED: {why}."),
        }
    }
}

/// A log that views read, perhaps several times.
pub struct Source {
    log: LogFile,
    /// Every reading stops here, so that what is shown is what was verified.
    len: Option<u64>,
}

impl Source {
    /// Reads a log that is all in one file or pipe.
    pub fn new(file: File) -> Self {
        Self { log: file.into(), len: None }
    }

    /// Opens the log that starts at `path`, with any later segments.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { log: LogFile::open(path)?, len: None })
    }

    /// Returns the log's files.
    pub fn log(&self) -> &LogFile {
        &self.log
    }

    /// Returns whether the log comes from a pipe, or anything else that is not a regular file.
    pub fn is_pipe(&self) -> bool {
        self.log.first().metadata().is_ok_and(|metadata| !metadata.is_file())
    }

    /// Returns whether the log has more than `most` lines that are not blank. It reads no further
    /// than that.
    pub(crate) fn is_longer_than(&mut self, most: u64) -> Result<bool> {
        let mut log = self.rewound()?;
        let mut lines = 0;
        while lines <= most {
            match log.skip_until(b'\n').context("cannot read the log")? {
                0 => return Ok(false),
                len => lines += u64::from(len > "\r\n".len()),
            }
        }
        Ok(true)
    }

    /// Verifies the log with `key`. Only a failure to read it is an error.
    pub fn check(&mut self, key: Option<&PublicKey>) -> Result<Check> {
        let Some(key) = key else {
            return Ok(Check::Impossible("there is no key here; pass --key".to_owned()));
        };
        match verify(self.rewound()?, key) {
            Ok(report) => Ok(Check::Made(report)),
            Err(error) if error.is::<io::Error>() => Err(error.context("cannot read the log")),
            Err(error) => Ok(Check::Impossible(error.to_string())),
        }
    }

    /// Returns the key that the log says it is signed with. A log of a later format is an error.
    pub fn named_key(&mut self) -> Result<Option<PublicKey>> {
        let mut reader = Reader::new(self.rewound()?);
        let Some((record, _)) = reader.next_record()? else { return Ok(None) };
        let Event::LogOpened { key, .. } = record.event else { return Ok(None) };
        Ok(key.parse().ok())
    }

    /// Visits what the log held when it was first read.
    pub fn read(&mut self, visitor: &mut dyn Visitor) -> Result<Flaws> {
        let mut reading = Reading::new(self.rewound()?);
        reading.drain(visitor)?;
        ensure!(reading.records > 0, "the input is not an audit log: it has no records");
        visitor.caught_up()?;
        let is_torn = !reading.reader.unfinished_line().trim_ascii().is_empty();
        reading.flaws.unreadable_lines += u64::from(is_torn);
        Ok(reading.flaws)
    }

    /// Visits records as they are written, until the log ends or pauses, or has no writer.
    pub fn follow(&mut self, visitor: &mut dyn Visitor) -> Result<Flaws> {
        let is_pipe = self.is_pipe();
        if !is_pipe {
            self.log.seek_to(0)?;
        }
        let first = self.log.first().try_clone()?;
        let mut reading = Reading::new(BufReader::new(&mut self.log));
        // A pipe cannot say that it is about to keep us waiting.
        reading.is_eager = is_pipe;
        let mut is_written = !is_pipe;
        loop {
            reading.drain(visitor)?;
            visitor.caught_up()?;
            if reading.is_closed || !is_written {
                return Ok(Flaws { writer_gone: !reading.is_closed, ..reading.flaws });
            }
            thread::sleep(POLL);
            // The next round finds whatever the writer added before it let go.
            is_written = has_writer(&first)?;
        }
    }

    /// Returns a reader at the log's start. A pipe is first copied to a file, since most views take
    /// two passes.
    fn rewound(&mut self) -> Result<BufReader<io::Take<&mut LogFile>>> {
        if self.is_pipe() {
            let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
            io::copy(&mut self.log, &mut copy).context("cannot read the log")?;
            self.log = copy.into();
        }
        let len = *self.len.get_or_insert(self.log.size()?);
        self.log.seek_to(0)?;
        Ok(BufReader::with_capacity(1 << 16, (&mut self.log).take(len)))
    }
}

/// Returns whether a writer has locked `log`, which must be a first segment.
pub(crate) fn has_writer(log: &File) -> io::Result<bool> {
    match log.try_lock_shared() {
        Ok(()) => log.unlock().map(|()| false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// The state of one pass through a log.
struct Reading<R> {
    reader: Reader<R>,
    formatter: EventFormatter,
    records: u64,
    flaws: Flaws,
    /// Whether the last record was an end or a pause.
    is_closed: bool,
    /// Whether the visitor is told after each record that it has caught up.
    is_eager: bool,
}

impl<R: BufRead> Reading<R> {
    fn new(log: R) -> Self {
        Self {
            reader: Reader::new(log),
            formatter: EventFormatter::default(),
            records: 0,
            flaws: Flaws::default(),
            is_closed: false,
            is_eager: false,
        }
    }

    fn drain(&mut self, visitor: &mut dyn Visitor) -> Result<()> {
        loop {
            match self.reader.next_record() {
                Ok(None) => return Ok(()),
                Ok(Some((record, line))) => {
                    self.records += 1;
                    self.is_closed = matches!(record.event, Event::Ended { .. } | Event::Paused);
                    visitor.visit(&self.formatter.entry(record, line))?;
                    if self.is_eager {
                        visitor.caught_up()?;
                    }
                }
                Err(error) if self.records == 0 || error.is::<io::Error>() => {
                    bail!("cannot read the log: {error}")
                }
                // A damaged log is the one that most needs reading.
                Err(_) => self.flaws.unreadable_lines += 1,
            }
        }
    }
}
