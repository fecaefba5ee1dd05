//! Parses and matches sets of TCP ports, for the rules and endpoints of a policy.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::host::parse_port;

/// A range of ports, with both of its ends.
pub type PortRange = RangeInclusive<u16>;

const ALL: PortRange = 1..=u16::MAX;

/// A set's text names at most this many ranges. The text is repeated for each host that shares the
/// set, so a long one would multiply.
const MAX_SHOWN: usize = 16;

/// A set of ports, as sorted ranges that neither overlap nor touch. Clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ports(Arc<[PortRange]>);

impl Ports {
    /// Makes a set from ranges in any order, which may overlap.
    pub fn new(ranges: impl IntoIterator<Item = PortRange>) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_by_key(|range| *range.start());
        let mut merged: Vec<PortRange> = Vec::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last) if *range.start() <= last.end().saturating_add(1) => {
                    *last = *last.start()..=*last.end().max(range.end());
                }
                _ => merged.push(range),
            }
        }
        Self(merged.into())
    }

    /// Returns the set of every port.
    pub fn all() -> Self {
        Self::new([ALL])
    }

    /// Returns the ports of HTTP and HTTPS.
    pub fn web() -> Self {
        Self::new([80..=80, 443..=443])
    }

    /// Returns the port of HTTPS alone.
    pub fn https() -> Self {
        Self::new([443..=443])
    }

    /// Returns whether the set has no port.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether the set has every port.
    pub fn is_all(&self) -> bool {
        *self.0 == [ALL]
    }

    /// Returns whether `port` is in the set.
    pub fn contains(&self, port: u16) -> bool {
        self.has_range(&(port..=port))
    }

    /// Returns whether every port of `other` is in this set.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|range| self.has_range(range))
    }

    /// Returns the text of each range, if the set's own text leaves some out.
    pub fn in_full_if_long(&self) -> Option<Vec<String>> {
        (self.0.len() > MAX_SHOWN).then(|| self.0.iter().map(range_text).collect())
    }

    fn has_range(&self, wanted: &PortRange) -> bool {
        let place = self.0.partition_point(|range| range.end() < wanted.end());
        self.0.get(place).is_some_and(|range| range.start() <= wanted.start())
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.len() > MAX_SHOWN {
            return write!(f, "({} ranges)", self.0.len());
        }
        f.write_str(&Vec::from_iter(self.0.iter().map(range_text)).join(","))
    }
}

fn range_text(range: &PortRange) -> String {
    match (range.start(), range.end()) {
        _ if *range == ALL => "*".to_owned(),
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    }
}

/// Reads `PORT`, `FIRST-LAST` or `*`.
pub fn parse_range(text: &str) -> Result<PortRange> {
    if text == "*" {
        return Ok(ALL);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = parse_port(first.trim())?..=parse_port(last.trim())?;
    ensure!(!ports.is_empty(), "{text:?} runs backwards; write {}-{}", ports.end(), ports.start());
    Ok(ports)
}
