//! Where a view's records come from: a file or a pipe, as it is or as it grows.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellglass_audit::{Event, LogFile, PublicKey, Reader, Report, Verdict, verify};

use crate::{Entry, Narrator};

const POLL: Duration = Duration::from_millis(100);

pub trait Visitor {
    fn visit(&mut self, entry: &Entry) -> Result<()>;

    /// There is nothing more to read, for now or for good.
    fn caught_up(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<F: FnMut(&Entry) -> Result<()>> Visitor for F {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        self(entry)
    }
}

/// What a reading could not show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flaws {
    pub unreadable_lines: u64,
    /// Of a log that was followed: it has no end, and nobody is writing it.
    pub writer_gone: bool,
}

/// What a key says of a log.
pub enum Check {
    Made(Report),
    /// Why nothing could be found out.
    Impossible(String),
}

impl Check {
    pub fn is_intact(&self) -> bool {
        matches!(self, Self::Made(Report { verdict: Verdict::Intact, .. }))
    }

    pub fn sentence(&self) -> String {
        match self {
            Self::Made(report) => report.to_string(),
            Self::Impossible(why) => format!("NOT VERIFIED: {why}."),
        }
    }
}

pub struct Source {
    log: LogFile,
    /// Every reading stops here, so that what is shown is what was verified.
    len: Option<u64>,
}

impl Source {
    /// A log that is all in one file or pipe.
    pub fn new(file: File) -> Self {
        Self { log: file.into(), len: None }
    }

    /// The log that starts at `path`, with any later segments.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { log: LogFile::open(path)?, len: None })
    }

    pub fn log(&self) -> &LogFile {
        &self.log
    }

    pub fn is_pipe(&self) -> bool {
        self.log.first().metadata().is_ok_and(|it| !it.is_file())
    }

    /// Whether the log has more than `most` lines that are not blank. It reads no further than that.
    pub(crate) fn is_longer_than(&mut self, most: u64) -> Result<bool> {
        let (mut log, mut lines) = (self.rewound()?, 0);
        while lines <= most {
            match log.skip_until(b'\n').context("cannot read the log")? {
                0 => return Ok(false),
                len => lines += u64::from(len > "\r\n".len()),
            }
        }
        Ok(true)
    }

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

    /// The key that the log says it is signed with. An error if it is of a later format.
    pub fn named_key(&mut self) -> Result<Option<PublicKey>> {
        Ok(match Reader::new(self.rewound()?).next_record()?.map(|(record, _)| record.event) {
            Some(Event::LogOpened { key, .. }) => key.parse().ok(),
            _ => None,
        })
    }

    /// Visits what the log held when it was first read.
    pub fn read(&mut self, visitor: &mut dyn Visitor) -> Result<Flaws> {
        let mut reading = Reading::new(self.rewound()?);
        reading.drain(visitor)?;
        ensure!(reading.records > 0, "it is not an audit log: it has no records");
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

    /// A pipe is first copied to a file, since most views take two passes.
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

pub(crate) fn has_writer(log: &File) -> io::Result<bool> {
    match log.try_lock_shared() {
        Ok(()) => log.unlock().map(|()| false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

struct Reading<R> {
    reader: Reader<R>,
    narrator: Narrator,
    records: u64,
    flaws: Flaws,
    is_closed: bool,
    is_eager: bool,
}

impl<R: BufRead> Reading<R> {
    fn new(log: R) -> Self {
        let (narrator, records, flaws, is_closed, is_eager) = Default::default();
        Self { reader: Reader::new(log), narrator, records, flaws, is_closed, is_eager }
    }

    fn drain(&mut self, visitor: &mut dyn Visitor) -> Result<()> {
        loop {
            match self.reader.next_record() {
                Ok(None) => return Ok(()),
                Ok(Some((record, line))) => {
                    self.records += 1;
                    self.is_closed = matches!(record.event, Event::Ended { .. } | Event::Paused);
                    visitor.visit(&self.narrator.entry(record, line))?;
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
