//! Reads a log, which may still be growing. It checks nothing: that is [`verify`](crate::verify).

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, ensure};

use crate::{Event, FORMAT, Record};

/// Well above the longest record, a command's arguments with every byte escaped.
const LONGEST_LINE: usize = 32 << 20;

pub struct Reader<R> {
    source: R,
    line: Vec<u8>,
    /// Whether `line` has been handed out.
    is_spent: bool,
    number: u64,
}

impl<R: BufRead> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, line: Vec::new(), is_spent: false, number: 0 }
    }

    /// The next record and its line. After `None`, a later call finds what has been added since.
    pub fn next_record(&mut self) -> Result<Option<(Record, &[u8])>> {
        if self.next_line()?.is_none() {
            return Ok(None);
        }
        let (line, number) = (tidy(&self.line), self.number);
        // Serde's message would quote the line, escapes and all.
        let record: Option<Record> = serde_json::from_slice(line).ok();
        if record.is_none() {
            check_format(line)?;
        }
        let record = record.with_context(|| format!("line {number} is not an audit record"))?;
        if matches!(record.event, Event::LogOpened { .. }) {
            check_format(line)?;
        }
        Ok(Some((record, line)))
    }

    /// Without what an editor or another system may have put around it.
    pub(crate) fn next_line(&mut self) -> io::Result<Option<&[u8]>> {
        loop {
            if std::mem::take(&mut self.is_spent) {
                self.line.clear();
            }
            let room = LONGEST_LINE - self.line.len();
            self.source.by_ref().take(room as u64).read_until(b'\n', &mut self.line)?;
            let is_whole =
                self.line.ends_with(b"\n") || crate::line::split(tidy(&self.line)).is_some();
            if !is_whole && self.line.len() < LONGEST_LINE {
                return Ok(None);
            }
            self.is_spent = true;
            self.number += 1;
            if !tidy(&self.line).is_empty() {
                return Ok(Some(tidy(&self.line)));
            }
        }
    }

    /// What follows the last whole line.
    pub fn unfinished_line(&self) -> &[u8] {
        if self.is_spent { &[] } else { &self.line }
    }
}

fn tidy(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}

pub(crate) fn check_format(line: &[u8]) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Opening {
        format: u32,
    }
    let format = serde_json::from_slice(line).map_or(FORMAT, |opening: Opening| opening.format);
    ensure!(format == FORMAT, "it has format {format}, but this build reads format {FORMAT}");
    Ok(())
}
