//! Chooses among a log's records.

use std::collections::HashSet;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use bellglass_audit::{Event, Observer, Timestamp};

use crate::{Concern, Entry, inert};

/// A record must pass every part that is set.
#[derive(Clone, Default)]
pub struct Filter {
    /// Any of these types, or of the families of types that they name.
    pub types: Vec<String>,
    pub by: Option<Observer>,
    /// In the summary or in any field, in any letter case.
    pub grep: Option<String>,
    /// The events of these programs and their descendants.
    pub programs: HashSet<u64>,
    pub since: Option<Moment>,
    pub until: Option<Moment>,
    pub denied: bool,
}

impl Filter {
    /// The test, which must be given every record in order.
    pub(crate) fn test(&self) -> impl FnMut(&Entry) -> bool {
        let (mut family, mut start) = (self.programs.clone(), None);
        // Fields are searched in their inert spelling, which the text may or may not be in.
        let needles = self.grep.as_ref().map(|text| {
            [text.to_lowercase(), inert::line(text.as_bytes(), usize::MAX).to_lowercase()]
        });
        move |entry| {
            let time = entry.record.time;
            let start = *start.get_or_insert(time);
            let concern = entry.description.concern;
            (self.programs.is_empty() || joins(&mut family, &entry.record.event))
                && (self.types.is_empty() || self.types.iter().any(|it| is_of(&entry.kind, it)))
                && self.by.is_none_or(|by| by == entry.record.by)
                && self.since.is_none_or(|since| time >= since.resolve(start))
                && self.until.is_none_or(|until| time <= until.resolve(start))
                && (!self.denied || matches!(concern, Some(Concern::Denied | Concern::Leak)))
                && needles.as_ref().is_none_or(|needles| mentions(entry, needles))
        }
    }
}

fn joins(family: &mut HashSet<u64>, event: &Event) -> bool {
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

fn is_of(kind: &str, wanted: &str) -> bool {
    let wanted = wanted.trim().trim_end_matches('.');
    kind.eq_ignore_ascii_case(wanted)
        || kind.split_once('.').is_some_and(|(family, _)| family.eq_ignore_ascii_case(wanted))
}

fn mentions(entry: &Entry, needles: &[String; 2]) -> bool {
    let has = |text: &str| {
        let text = text.to_lowercase();
        needles.iter().any(|needle| text.contains(needle))
    };
    has(&entry.description.summary) || entry.fields(usize::MAX).0.iter().any(|(_, it)| has(it))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    At(Timestamp),
    /// Nanoseconds after the log's first record.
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
        let moment =
            match (text.strip_prefix('+'), time(text).or(time(&format!("{text} 00:00:00")))) {
                (Some(span), _) => nanos(span).map(Self::AfterStart),
                (_, Some(time)) => Some(Self::At(time.into())),
                _ => nanos(text)
                    .map(|ago| Self::At(Timestamp(Timestamp::now().0.saturating_sub(ago)))),
            };
        moment.context(
            "give a time in UTC (2030-01-31T12:00:00Z), an age (10m), or a time into the log (+90s)",
        )
    }
}
