//! Checks a log's hash chain and signatures with nothing but the public key.

use std::borrow::Cow;
use std::fmt;
use std::io::BufRead;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::reader::check_format;
use crate::{Event, Position, PublicKey, Reader, Record, SandboxId, line};

/// What verification concludes about a log as a whole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "verdict", rename_all = "snake_case")]
pub enum Verdict {
    /// Every record is signed for, up to a signed end.
    Intact,
    /// The log was changed. `record` is the first that cannot be trusted.
    Tampered { record: u64, problem: String },
    /// The records are in order, but the signed end is missing.
    Unfinished { paused: bool },
    /// The records are in order, but the last line stops after `bytes`, as a crash would leave it.
    Torn { bytes: usize },
}

/// The result of verifying a log: the verdict, and how far the log is in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub verdict: Verdict,
    pub sandbox: Option<SandboxId>,
    /// How many records are in order, and the hash of the last of those.
    pub records: u64,
    pub last_hash: String,
    /// The last record that a signature covers.
    pub signed_through: u64,
    /// Whether records that a crash had left unsigned were signed afterwards.
    pub recovered: bool,
    /// The number of the segment that the last record in order says comes next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missing_segment: Option<u32>,
    #[serde(skip)]
    pub(crate) keep_days: Option<u32>,
    #[serde(skip)]
    pub(crate) last_pausing: Option<Position>,
}

/// The fields of a record that verification needs. Only these are read, so that a record of a later
/// release's type is checked like any other.
#[derive(Deserialize)]
struct Envelope<'a> {
    seq: u64,
    #[serde(borrow, rename = "type")]
    kind: Cow<'a, str>,
}

/// Checks a whole log: all its segments, one after the other.
///
/// An error means that nothing was found out, as with the wrong key or a later format.
pub fn verify(log: impl BufRead, key: &PublicKey) -> Result<Report> {
    verify_from(log, key, None)
}

/// Checks a log from the start of the `later` segment, given by its sandbox and number, or else
/// from its own start. That segment's signed first record vouches for the chain before it.
pub(crate) fn verify_from(
    log: impl BufRead,
    key: &PublicKey,
    mut later: Option<(SandboxId, u32)>,
) -> Result<Report> {
    let mut report = Report {
        verdict: Verdict::Unfinished { paused: false },
        sandbox: None,
        records: 0,
        last_hash: String::new(),
        signed_through: 0,
        recovered: false,
        missing_segment: None,
        keep_days: None,
        last_pausing: None,
    };
    let mut reader = Reader::new(log);
    while let Some(line) = reader.next_line()? {
        if let Some((sandbox, segment)) = later.take() {
            ensure!(report.start_at(line, sandbox, segment), "segment {segment} is not this log's");
        }
        report.verdict = report.check_line(line, key)?;
        if matches!(report.verdict, Verdict::Tampered { .. }) {
            return Ok(report);
        }
    }
    let rest = reader.unfinished_line();
    let next = report.records + 1;
    // After a power cut, blocks that were never written read as zeros.
    let written = rest.split(|byte| *byte == 0).next().unwrap_or_default();
    let record_start = format!("{{\"seq\":{next},");
    let could_begin =
        written.iter().zip(record_start.bytes()).all(|(found, expected)| *found == expected);
    if !rest.trim_ascii().is_empty() {
        report.verdict = match report.verdict {
            Verdict::Unfinished { .. } if could_begin => Verdict::Torn { bytes: rest.len() },
            _ => tampered(next, "was added: the last line is no record, nor the start of one"),
        };
    }
    Ok(report)
}

fn tampered(record: u64, problem: impl Into<String>) -> Verdict {
    Verdict::Tampered { record, problem: problem.into() }
}

impl Report {
    /// Takes the state of the chain from a segment's first line, which is checked afterwards like
    /// any other. Returns whether the line opens the given segment.
    fn start_at(&mut self, line: &[u8], id: SandboxId, number: u32) -> bool {
        let Ok(Record { seq, event, .. }) = serde_json::from_slice(line) else { return false };
        let Event::Continued { segment, sandbox, keep_days, previous_hash, pausing } = event else {
            return false;
        };
        self.records = seq.saturating_sub(1);
        self.signed_through = self.records;
        self.last_hash = previous_hash;
        self.sandbox = Some(sandbox);
        self.keep_days = keep_days;
        self.last_pausing = pausing;
        (sandbox, segment) == (id, number)
    }

    /// Checks the next line, and returns what the verdict would be if it were the last.
    fn check_line(&mut self, line: &[u8], key: &PublicKey) -> Result<Verdict> {
        let expected = self.records + 1;
        if self.verdict == Verdict::Intact {
            return Ok(tampered(expected, "was added after the signed end"));
        }
        let (Some(parts), Ok(Envelope { seq, kind })) =
            (line::split(line), serde_json::from_slice(line))
        else {
            return Ok(tampered(expected, "was changed or added: its line is not a record"));
        };
        if let Some(segment) = self.missing_segment
            && seq != expected
        {
            let problem = format!("was removed or moved: segment {segment} is not in its place");
            return Ok(tampered(expected, problem));
        }
        if seq != expected {
            let problem = if seq < expected {
                format!("is not in its place: an added or moved record {seq} is")
            } else {
                format!("was removed or moved: record {seq} is in its place")
            };
            return Ok(tampered(expected, problem));
        }
        let hash = line::chain(&self.last_hash, parts.body);
        if hash.as_bytes() != parts.hash {
            return Ok(tampered(seq, "was changed or added: it does not match its hash"));
        }
        if seq == 1 && !self.check_opening(line, key)? {
            return Ok(tampered(seq, "is not the opening of a log"));
        }
        let must_be_signed = matches!(
            &*kind,
            "log.checkpoint"
                | "log.refused"
                | "log.rolled"
                | "log.continued"
                | "sandbox.paused"
                | "sandbox.ended"
        );
        match parts.signature {
            Some(signature) if key.has_signed(&hash, signature) => self.signed_through = seq,
            None if !must_be_signed => {}
            _ => {
                let problem = format!(
                    "or one after it was forged: the signature of record {seq} does not hold"
                );
                return Ok(tampered(self.signed_through + 1, problem));
            }
        }
        if kind == "sandbox.pausing" {
            self.last_pausing = Some(Position { seq, hash: hash.clone() });
        }
        self.missing_segment = None;
        if kind == "log.rolled"
            && let Ok(Record { event: Event::Rolled { segment }, .. }) =
                serde_json::from_slice(line)
        {
            self.missing_segment = Some(segment);
        }
        self.records = seq;
        self.last_hash = hash;
        self.recovered |= kind == "log.recovered";
        Ok(match &*kind {
            "sandbox.ended" => Verdict::Intact,
            kind => Verdict::Unfinished { paused: kind == "sandbox.paused" },
        })
    }

    /// Reads a log's first line, and returns whether it is an opening record. Another key or format
    /// is an error.
    fn check_opening(&mut self, line: &[u8], key: &PublicKey) -> Result<bool> {
        check_format(line)?;
        let Ok(Record { event: Event::LogOpened { sandbox, key: named, keep_days, .. }, .. }) =
            serde_json::from_slice(line)
        else {
            return Ok(false);
        };
        let Ok(named) = named.parse::<PublicKey>() else { return Ok(false) };
        if named != *key {
            bail!(
                "record 1 names the key {named}, not {key}: the log is another host's, or forged"
            );
        }
        self.sandbox = Some(sandbox);
        self.keep_days = keep_days;
        Ok(true)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { records, signed_through, .. } = *self;
        match &self.verdict {
            Verdict::Tampered { record, problem } => {
                return write!(f, "TAMPERED: record {record} {problem}");
            }
            Verdict::Intact => write!(f, "Intact: {records} records, up to a signed end.")?,
            Verdict::Unfinished { paused: true } => write!(
                f,
                "UNFINISHED: the log stops at record {records}, a pause. \
                 The sandbox is still paused, or the rest was cut off."
            )?,
            Verdict::Unfinished { paused: false } => write!(
                f,
                "UNFINISHED: the log stops after record {records}, without a signed end. \
                 It was cut off, or its writer was killed or is still at work."
            )?,
            Verdict::Torn { bytes } => write!(
                f,
                "TORN: record {} stops after {bytes} bytes, as a crash would leave it. \
                 The {records} before it show no tampering.",
                records + 1
            )?,
        }
        if let Some(segment) = self.missing_segment {
            write!(f, " It goes on in segment {segment}, which is missing.")?;
        }
        if signed_through < records {
            write!(f, " No signature covers records {} to {records}.", signed_through + 1)?;
        }
        if self.recovered {
            write!(f, " Its writer died, and its last records were signed afterwards.")?;
        }
        Ok(())
    }
}
