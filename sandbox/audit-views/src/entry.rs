//! Turns each record into an [`Entry`], which has all that any view needs to show it.

use std::collections::HashMap;

use bellglass_audit::{Event, Observer, Record, SandboxId, Text, Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::describe::describe;
use crate::{Description, inert, units};

/// A guest need never say that a program has ended, so the names of only this many are kept.
const MOST_NAMES: usize = 1 << 16;
/// The daemon keeps fewer names, since it has a formatter for each log that it shows or sends.
const MOST_NAMES_IN_DAEMON: usize = 1 << 10;
const NAME_LIMIT: usize = 60;

/// A record with its line and its description.
pub struct Entry<'a> {
    pub record: Record,
    /// The line as the log has it, which is not inert.
    pub line: &'a [u8],
    /// The record's type, inert, even if it is one of a later release's.
    pub kind: String,
    pub sandbox: Option<SandboxId>,
    pub description: Description,
    /// Whether the line was too long to parse, so that only its number, time and type are known.
    pub is_abridged: bool,
}

impl Entry<'_> {
    /// Returns `host` or `guest`, for who saw the event happen.
    pub fn observer(&self) -> &'static str {
        match self.record.by {
            Observer::Host => "host",
            Observer::Guest => "guest",
        }
    }

    /// Returns the event's own fields that have a value, each inert and cut at `limit`, and the
    /// record's hash.
    pub(crate) fn fields(&self, limit: usize) -> (Vec<(String, String)>, String) {
        if self.is_abridged {
            return Default::default();
        }
        let mut all: Map<String, Value> = serde_json::from_slice(self.line).unwrap_or_default();
        let hash = all.remove("hash").map(|hash| field_text(&hash, 64)).unwrap_or_default();
        all.retain(|name, value| {
            !value.is_null() && !matches!(&**name, "seq" | "time" | "by" | "type" | "signature")
        });
        let mut fields = Vec::with_capacity(all.len());
        for (name, value) in &all {
            fields.push((inert::line(name.as_bytes(), NAME_LIMIT), field_text(value, limit)));
        }
        (fields, hash)
    }
}

/// Returns a field's value as one inert line.
fn field_text(value: &Value, limit: usize) -> String {
    if let Ok(Text(bytes)) = Text::deserialize(value) {
        return inert::line(&bytes, limit);
    }
    match Vec::<Text>::deserialize(value) {
        Ok(words) => inert::words(&words, limit),
        Err(_) => inert::line(value.to_string().as_bytes(), limit),
    }
}

/// Turns a log's records, in order, into entries. Its memory is bounded.
pub struct EventFormatter {
    sandbox: Option<SandboxId>,
    /// The names of the programs that have started and not ended, by their numbers.
    running: HashMap<u64, String>,
    most_names: usize,
}

impl Default for EventFormatter {
    fn default() -> Self {
        Self { sandbox: None, running: HashMap::new(), most_names: MOST_NAMES }
    }
}

impl EventFormatter {
    /// Makes a formatter for the daemon, which may begin to read after the record that names the
    /// sandbox.
    pub(crate) fn for_daemon(sandbox: SandboxId) -> Self {
        Self { sandbox: Some(sandbox), most_names: MOST_NAMES_IN_DAEMON, ..Self::default() }
    }

    /// Makes an entry from the fields that begin every line, and leaves the rest unparsed.
    pub(crate) fn abridged_entry<'a>(&self, line: &'a [u8]) -> Option<Entry<'a>> {
        #[derive(Deserialize)]
        struct Head {
            seq: u64,
            time: Timestamp,
            by: Observer,
            r#type: String,
        }
        // None of these four values holds a comma.
        let head = Vec::from_iter(line.split(|byte| *byte == b',').take(4)).join(&b',');
        let Head { seq, time, by, r#type } =
            serde_json::from_slice(&[&head[..], b"}"].concat()).ok()?;
        let size = units::size(line.len() as u64);
        let summary = format!("a record of {size}, which only `bellglass audit show` describes");
        Some(Entry {
            record: Record { seq, time, by, event: Event::Unknown },
            line,
            kind: inert::line(r#type.as_bytes(), NAME_LIMIT),
            sandbox: self.sandbox,
            description: Description { summary, concern: None },
            is_abridged: true,
        })
    }

    /// Makes the entry for the next record of the log, which was parsed from `line`.
    pub fn entry<'a>(&mut self, record: Record, line: &'a [u8]) -> Entry<'a> {
        #[derive(Default, Deserialize)]
        struct Tag {
            r#type: String,
        }
        let kind = serde_json::from_slice::<Tag>(line).unwrap_or_default().r#type;
        let description = describe(&record, &|program| {
            let name = self.running.get(&program).map_or("program", String::as_str);
            format!("{name} #{program}")
        });
        match &record.event {
            Event::LogOpened { sandbox, .. } if self.sandbox.is_none() => {
                self.sandbox = Some(*sandbox)
            }
            Event::ProgramStarted { program, path, .. } if self.running.len() < self.most_names => {
                self.running.insert(*program, inert::line(file_name(path), NAME_LIMIT));
            }
            Event::ProgramEnded { program, .. } => {
                self.running.remove(program);
            }
            _ => {}
        }
        let kind = inert::line(kind.as_bytes(), NAME_LIMIT);
        Entry { record, line, kind, sandbox: self.sandbox, description, is_abridged: false }
    }
}

/// Returns the part of a path after its last slash.
pub(crate) fn file_name(path: &Text) -> &[u8] {
    path.0.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}
