//! Reads a log a little at a time, from any offset, without ever waiting for more. The daemon's
//! page and its OTLP sender read logs this way.

use std::io::{BufRead, BufReader, Read};

use anyhow::Result;
use bellglass_audit::{LogFile, SandboxId};
use serde::{Deserialize, Serialize};

use crate::{Entry, EventFormatter};

/// One step ends with the line that takes it past this many bytes.
const STEP_BYTES: u64 = 256 << 10;

/// This limit on a line is well above the longest record.
const LONGEST_LINE: u64 = 32 << 20;

/// A longer line gives an abridged entry, since parsing can take fifty times a line's size.
const LONGEST_PARSED_LINE: usize = 512 << 10;

/// What the last record that was read says of its sandbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Running,
    Paused,
    Ended,
}

/// A reader's place in a log. Between steps it holds neither the file nor a line.
pub struct Tail {
    /// The next record is the first that begins at or after this byte.
    pub offset: u64,
    pub phase: Phase,
    formatter: EventFormatter,
}

impl Tail {
    /// Begins at `offset` in a log. Programs that started before that are known only by their
    /// numbers.
    pub fn new(log: SandboxId, offset: u64) -> Self {
        Self { offset, phase: Phase::default(), formatter: EventFormatter::for_daemon(log) }
    }

    /// Visits the next few records that begin before `end`, each with its offset. Returns whether
    /// it got any further.
    pub fn step(
        &mut self,
        file: &mut LogFile,
        end: u64,
        visit: &mut dyn FnMut(u64, &Entry) -> Result<()>,
    ) -> Result<bool> {
        let start = self.offset;
        let mut line = Vec::new();
        // With the byte before it, the first line is either a line's rest or a mere line ending.
        let mut at = start.saturating_sub(1);
        file.seek_to(at)?;
        let mut reader = BufReader::new(file);
        while at < end.min(start.saturating_add(STEP_BYTES)) {
            line.clear();
            let len = reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64;
            if !line.ends_with(b"\n") && len < LONGEST_LINE {
                break;
            }
            if at >= start
                && let Some(entry) = self.entry(line.trim_ascii())
            {
                self.phase = match &*entry.kind {
                    "sandbox.ended" => Phase::Ended,
                    "sandbox.paused" => Phase::Paused,
                    _ => Phase::Running,
                };
                visit(at, &entry)?;
            }
            at += len;
            self.offset = at;
        }
        Ok(self.offset > start)
    }

    fn entry<'a>(&mut self, line: &'a [u8]) -> Option<Entry<'a>> {
        if line.len() > LONGEST_PARSED_LINE {
            return self.formatter.abridged_entry(line);
        }
        Some(self.formatter.entry(serde_json::from_slice(line).ok()?, line))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::{Seek, SeekFrom, Write};

    use bellglass_audit::{Event, Observer, Record, Timestamp};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Returns twenty records with a damaged line among them. The last record is a pause.
    fn log() -> Vec<u8> {
        let line = |seq| {
            let event = if seq == 20 { Event::Paused } else { Event::Checkpoint };
            let record = Record { seq, time: Timestamp(seq), by: Observer::Host, event };
            serde_json::to_string(&record).unwrap() + if seq == 7 { "\n{\"seq\n" } else { "\n" }
        };
        String::from_iter((1..=20).map(line)).into()
    }

    fn tail(offset: u64) -> Tail {
        Tail::new("0".repeat(24).parse().unwrap(), offset)
    }

    fn numbers(tail: &mut Tail, file: &File, end: u64) -> Vec<u64> {
        let mut found = Vec::new();
        let mut note = |_, entry: &Entry| {
            found.push(entry.record.seq);
            Ok(())
        };
        let file = &mut file.try_clone().unwrap().into();
        while tail.step(file, end, &mut note).unwrap() {}
        found
    }

    #[test]
    fn a_huge_record_is_abridged_for_the_page_but_keeps_its_line() {
        let event = Event::Resolving { name: "x".repeat(LONGEST_PARSED_LINE).into() };
        let record = Record { seq: 7, time: Timestamp(0), by: Observer::Host, event };
        let line = serde_json::to_string(&record).unwrap();
        let mut file = tempfile::tempfile().unwrap();
        writeln!(file, "{line}").unwrap();
        let mut rows = Vec::new();
        let mut note = |offset, entry: &Entry| {
            assert_eq!(entry.line, line.as_bytes());
            rows.push(crate::live::row(offset, entry));
            Ok(())
        };
        tail(0).step(&mut file.into(), u64::MAX, &mut note).unwrap();
        assert_eq!(rows[0]["seq"], 7);
        assert_eq!(rows[0]["kind"], "net.resolving");
        assert_eq!(rows[0]["fields"], serde_json::json!([]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_record_comes_once_however_the_log_grows_or_is_divided(cut in 0..log().len()) {
            let log = log();
            let mut file = tempfile::tempfile().unwrap();
            let mut growing = tail(0);
            file.write_all(&log[..cut]).unwrap();
            let early = numbers(&mut growing, &file, u64::MAX);
            file.seek(SeekFrom::End(0)).unwrap();
            file.write_all(&log[cut..]).unwrap();
            let late = numbers(&mut growing, &file, u64::MAX);
            prop_assert_eq!([early, late].concat(), Vec::from_iter(1..=20));
            prop_assert_eq!(growing.phase, Phase::Paused);

            let cut = cut as u64;
            let halves = [numbers(&mut tail(0), &file, cut), numbers(&mut tail(cut), &file, u64::MAX)];
            prop_assert_eq!(halves.concat(), Vec::from_iter(1..=20));
        }
    }
}
