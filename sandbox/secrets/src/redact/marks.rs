//! Decides what stands in place of a secret, which depends on who reads the text.
//!
//! A client sees `[REDACTED]`. The audit log gets `[REDACTED:LABEL:HASH]`, so that the operator can
//! tell which value stood there. Otherwise a tenant could hide any words by storing them as a
//! secret.

use std::ops::Range;
use std::sync::Arc;

use bellglass_audit::hex;

use crate::store::Store;
use crate::value::Value;

/// The text that a client sees in place of a secret.
pub const PLAIN: &[u8] = b"[REDACTED]";

/// A mark shows this many bytes of the keyed hash.
const HASH_LEN: usize = 8;

/// A tenant's secret that is shorter than this hides nothing in the log, since it could be any
/// common word.
const MIN_LEN_IN_LOG: usize = 8;

/// The reader of a redacted text. The order matters: see `Mark::last_audience`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Audience {
    /// The guest gets a star for each byte, so that lengths stay the same.
    Guest,
    /// The user or program that runs a command gets [`PLAIN`].
    #[default]
    Client,
    /// The audit log gets a mark that names the secret.
    Log,
    /// The fields of the log that say what ran and where it went, such as hosts and programs' paths.
    LogNames,
}

/// The replacement for one secret, and the audiences that it applies to.
#[derive(Debug, PartialEq, Eq)]
pub struct Mark {
    /// The text that the log shows.
    text: String,
    /// The match is hidden from this audience, and from those that come before it.
    last_audience: Audience,
}

/// A part of a stream that is secret.
pub struct Hidden {
    pub range: Range<usize>,
    pub mark: Arc<Mark>,
}

impl Hidden {
    /// Returns the same part, for a text that begins `len` bytes later.
    pub fn shifted_back(self, len: usize) -> Self {
        let range = self.range.start.saturating_sub(len)..self.range.end.saturating_sub(len);
        Self { range, mark: self.mark }
    }
}

/// A maker of marks. It hashes values with the store's key, if there is a store.
#[derive(Clone, Default)]
pub struct Marker(pub Option<Store>);

impl Marker {
    /// Returns the mark for one of the policy's secrets, which is hidden from every audience.
    pub fn for_operator(&self, value: &Value) -> Arc<Mark> {
        self.mark(&format!("policy.{}", value.name()), value.expose(), Audience::LogNames)
    }

    /// Returns the mark for one of a tenant's own secrets, which hides no name in the log.
    pub fn for_tenant(&self, value: &Value) -> Arc<Mark> {
        let is_short = value.expose().len() < MIN_LEN_IN_LOG;
        let last_audience = if is_short { Audience::Client } else { Audience::Log };
        self.mark(&format!("project.{}", value.name()), value.expose(), last_audience)
    }

    /// Returns the mark for a match of one of the policy's patterns.
    pub fn for_pattern(&self, matched: &[u8]) -> Arc<Mark> {
        self.mark("pattern", matched, Audience::LogNames)
    }

    /// Builds a mark. The label is hashed too, or a tenant could test a guess at the operator's
    /// secret by storing that guess as its own and comparing the two marks.
    fn mark(&self, label: &str, value: &[u8], last_audience: Audience) -> Arc<Mark> {
        let digest = self.0.as_ref().and_then(|store| store.digest(label, value).ok());
        let hash = digest.map_or_else(|| "no-key".to_owned(), |digest| hex(&digest[..HASH_LEN]));
        Arc::new(Mark { text: format!("[REDACTED:{label}:{hash}]"), last_audience })
    }
}

/// The state of one audience's copy of a stream.
#[derive(Default)]
pub struct View {
    pub audience: Audience,
    /// The number of bytes at the start of the held text that this audience has had already.
    pub emitted: usize,
    /// The mark that covers the last byte that was given.
    open_mark: Option<Arc<Mark>>,
}

impl View {
    /// Makes the view of a stream that has not begun.
    pub fn new(audience: Audience) -> Self {
        Self { audience, ..Self::default() }
    }

    /// Returns `text` with marks in place of the `hidden` parts, which are sorted by their starts.
    pub fn render(&mut self, text: &[u8], hidden: &[Hidden]) -> Vec<u8> {
        let mut done = text.len().min(self.emitted);
        let mut rendered = Vec::with_capacity(text.len() - done);
        self.emitted = self.emitted.saturating_sub(text.len());
        for Hidden { range, mark } in hidden {
            let start = range.start.max(done);
            let end = range.end.min(text.len());
            if start >= end || self.audience > mark.last_audience {
                continue;
            }
            self.pass(&text[done..start], &mut rendered);
            let before = self.open_mark.replace(mark.clone());
            match self.audience {
                Audience::Guest => rendered.resize(rendered.len() + end - start, b'*'),
                Audience::Client if before.is_none() => rendered.extend(PLAIN),
                Audience::Log | Audience::LogNames if before.as_ref() != Some(mark) => {
                    rendered.extend(mark.text.as_bytes());
                }
                _ => {}
            }
            done = end;
        }
        self.pass(&text[done..], &mut rendered);
        rendered
    }

    /// Returns the part of `held` that this audience has not had, without redacting it.
    pub fn release(&mut self, held: &[u8]) -> Vec<u8> {
        let mut released = Vec::new();
        self.pass(held.get(self.emitted..).unwrap_or_default(), &mut released);
        self.emitted = self.emitted.max(held.len());
        released
    }

    /// Appends text that is not secret, which ends the open mark.
    fn pass(&mut self, plain: &[u8], rendered: &mut Vec<u8>) {
        if !plain.is_empty() {
            self.open_mark = None;
            rendered.extend(plain);
        }
    }
}
