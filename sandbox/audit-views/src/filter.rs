//! Chooses which of a log's records `audit show` prints.

use std::collections::HashSet;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use bellglass_audit::{Event, Observer, Timestamp};

use crate::{Concern, Entry, inert};

/// The conditions on a record. A record must meet every one that is set.
#[derive(Clone, Default)]
pub struct Filter {
    /// The record has one of these types, or is in a family of types that one of them names.
    pub types: Vec<String>,
    pub by: Option<Observer>,
    /// This text is in the summary or in any field, in any letter case.
    pub grep: Option<String>,
    /// The record is about one of these programs or their descendants.
    pub programs: HashSet<u64>,
    pub since: Option<Moment>,
    pub until: Option<Moment>,
    /// The record is a denial or a leak.
    pub denied: bool,
}

impl Filter {
    /// Returns a function that tests entries. It follows programs' descendants, so it must be given
    /// every record in order.
    pub(crate) fn test(&self) -> impl FnMut(&Entry) -> bool {
        let mut family = self.programs.clone();
        let mut start = None;
        // Fields are searched in their inert spelling, which the text may or may not be in.
        let needles = self.grep.as_ref().map(|text| {
            [text.to_lowercase(), inert::line(text.as_bytes(), usize::MAX).to_lowercase()]
        });
        move |entry| {
            let time = entry.record.time;
            let start = *start.get_or_insert(time);
            let concern = entry.description.concern;
            (self.programs.is_empty() || follow_family(&mut family, &entry.record.event))
                && (self.types.is_empty()
                    || self.types.iter().any(|wanted| has_type(&entry.kind, wanted)))
                && self.by.is_none_or(|by| by == entry.record.by)
                && self.since.is_none_or(|since| time >= since.resolve(start))
                && self.until.is_none_or(|until| time <= until.resolve(start))
                && (!self.denied || matches!(concern, Some(Concern::Denied | Concern::Leak)))
                && needles.as_ref().is_none_or(|needles| mentions(entry, needles))
        }
    }
}

/// Returns whether `event` is about a program in `family`. A child of such a program is added to
/// it.
fn follow_family(family: &mut HashSet<u64>, event: &Event) -> bool {
    match event {
        Event::ProgramStarted { program, parent: Some(parent), .. } if family.contains(parent) => {
            family.insert(*program);
            true
        }
        Event::ProgramStarted { program, .. }
        | Event::ProgramEnded { program, .. }
        | Event::FileAccessed { program, .. } => family.contains(program),
        _ => false,
    }
}

fn has_type(kind: &str, wanted: &str) -> bool {
    let wanted = wanted.trim().trim_end_matches('.');
    kind.eq_ignore_ascii_case(wanted)
        || kind.split_once('.').is_some_and(|(family, _)| family.eq_ignore_ascii_case(wanted))
}

fn mentions(entry: &Entry, needles: &[String; 2]) -> bool {
    let has = |text: &str| {
        let text = text.to_lowercase();
        needles.iter().any(|needle| text.contains(needle))
    };
    has(&entry.description.summary)
        || entry.fields(usize::MAX).0.iter().any(|(_, value)| has(value))
}

/// A time that bounds a filter, as `--since` and `--until` give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    At(Timestamp),
    /// The time is this many nanoseconds after the log's first record.
    AfterStart(u64),
}

impl Moment {
    fn resolve(self, start: Timestamp) -> Timestamp {
        match self {
            Self::At(time) => time,
            Self::AfterStart(nanos) => Timestamp(start.0.saturating_add(nanos)),
        }
    }
}

impl FromStr for Moment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let nanos = |text| {
            let span: Duration = humantime::parse_duration(text).ok()?;
            u64::try_from(span.as_nanos()).ok()
        };
        let text = text.trim();
        let time = |text: &str| humantime::parse_rfc3339_weak(&text.to_ascii_uppercase()).ok();
        // A date alone means its midnight.
        let absolute = time(text).or_else(|| time(&format!("{text} 00:00:00")));
        let moment = if let Some(span) = text.strip_prefix('+') {
            nanos(span).map(Self::AfterStart)
        } else if let Some(time) = absolute {
            Some(Self::At(time.into()))
        } else {
            nanos(text).map(|ago| Self::At(Timestamp(Timestamp::now().0.saturating_sub(ago))))
        };
        moment.context(
            "give a time in UTC (2030-01-31T12:00:00Z), an age (10m), or a time into the log (+90s)",
        )
    }
}
