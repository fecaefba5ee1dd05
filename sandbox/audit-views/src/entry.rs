//! A record, made ready for any view.

use std::collections::HashMap;

use bellglass_audit::{Event, Observer, Record, SandboxId, Text, Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::describe::describe;
use crate::{Description, inert, units};

/// A guest need never say that a program has ended, so the names of only this many are kept.
const MOST_NAMES: usize = 1 << 16;
/// The daemon keeps fewer, since it has a narrator for each log that it shows or sends.
const MOST_NAMES_IN_DAEMON: usize = 1 << 10;
const NAME_LIMIT: usize = 60;

pub struct Entry<'a> {
    pub record: Record,
    /// As the log has it, which is not inert.
    pub line: &'a [u8],
    /// The record's type, inert, even if it is one of a later release's.
    pub kind: String,
    pub sandbox: Option<SandboxId>,
    pub description: Description,
    /// Whether the line was too long to parse, so that only its number, time and type are known.
    pub is_abridged: bool,
}

impl Entry<'_> {
    pub fn observer(&self) -> &'static str {
        match self.record.by {
            Observer::Host => "host",
            Observer::Guest => "guest",
        }
    }

    /// The event's own fields that have a value, each inert and cut at `limit`, and its hash.
    pub(crate) fn fields(&self, limit: usize) -> (Vec<(String, String)>, String) {
        if self.is_abridged {
            return Default::default();
        }
        let mut all: Map<String, Value> = serde_json::from_slice(self.line).unwrap_or_default();
        let hash = all.remove("hash").map(|hash| spell(&hash, 64)).unwrap_or_default();
        all.retain(|name, value| {
            !value.is_null() && !matches!(&**name, "seq" | "time" | "by" | "type" | "signature")
        });
        let named = |(name, value): (&String, _)| {
            (inert::line(name.as_bytes(), NAME_LIMIT), spell(value, limit))
        };
        (all.iter().map(named).collect(), hash)
    }
}

fn spell(value: &Value, limit: usize) -> String {
    if let Ok(Text(bytes)) = Text::deserialize(value) {
        return inert::line(&bytes, limit);
    }
    Vec::<Text>::deserialize(value).map_or_else(
        |_| inert::line(value.to_string().as_bytes(), limit),
        |words| inert::words(&words, limit),
    )
}

/// Turns a log's records, in order, into entries. Its memory is bounded.
pub struct Narrator {
    sandbox: Option<SandboxId>,
    running: HashMap<u64, String>,
    most_names: usize,
}

impl Default for Narrator {
    fn default() -> Self {
        Self { sandbox: None, running: HashMap::new(), most_names: MOST_NAMES }
    }
}

impl Narrator {
    /// For the daemon's readings, which may begin after the record that names the sandbox.
    pub(crate) fn of(sandbox: SandboxId) -> Self {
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
            Event::LogOpened { sandbox, .. } => drop(self.sandbox.get_or_insert(*sandbox)),
            Event::ProgramStarted { program, path, .. } if self.running.len() < self.most_names => {
                self.running.insert(*program, inert::line(file_name(path), NAME_LIMIT));
            }
            Event::ProgramEnded { program, .. } => drop(self.running.remove(program)),
            _ => {}
        }
        let kind = inert::line(kind.as_bytes(), NAME_LIMIT);
        Entry { record, line, kind, sandbox: self.sandbox, description, is_abridged: false }
    }
}

pub(crate) fn file_name(path: &Text) -> &[u8] {
    path.0.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}
