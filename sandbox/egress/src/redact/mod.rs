//! Takes secrets out of a stream, wherever it is cut. Only what could still become one is held back.
//!
//! A byte is hidden if any match covers it, so a short secret never unmasks part of a longer one.
//!
//! To hold back or hide the mere start of a value confirms a guess at it, and a guest that reads its
//! own output could so learn it byte by byte. That is therefore done only for values that it has.

pub mod forms;
mod search;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anyhow::Result;

use self::search::{Literals, Patterns};
use crate::{Value, lock};

const MARK: &[u8] = b"[REDACTED]";

/// Past this, the oldest that is no longer granted is forgotten.
pub const MAX_VALUES: usize = 256;

/// A stream that ends this far into a secret was cut off in it.
const TELLING_START: usize = 8;

/// Knows every value that a sandbox has been granted, and its policy's patterns.
#[derive(Clone)]
pub struct Redactor {
    known: Arc<Mutex<Known>>,
    patterns: Option<Arc<Mutex<Patterns>>>,
}

#[derive(Default)]
struct Known {
    values: VecDeque<Value>,
    literals: Option<Arc<Literals>>,
    /// A tenant's are apart, so that they never crowd out the operator's.
    lent: Option<Arc<Literals>>,
    /// Those that the guest has.
    given: Option<Arc<Literals>>,
}

impl Known {
    fn searches(&self) -> [Option<Arc<Literals>>; 2] {
        [self.literals.clone(), self.lent.clone()]
    }

    fn add(&mut self, values: Vec<Value>) {
        let mut has_news = false;
        for value in values {
            let is_same = |it: &Value| it.expose() == value.expose();
            has_news |= !self.values.iter().any(is_same);
            self.values.retain(|it| it.is_shared() || !is_same(it));
            self.values.push_back(value);
        }
        if has_news {
            while self.values.len() > MAX_VALUES
                && let Some(oldest) = self.values.iter().position(|it| !it.is_shared())
            {
                self.values.remove(oldest);
            }
            let forms = self.values.iter().flat_map(|value| forms::of(value.expose()));
            self.literals = Some(Arc::new(Literals::new(forms)));
        }
    }
}

impl Redactor {
    pub(crate) fn new(patterns: &[String]) -> Result<Self> {
        let patterns = (!patterns.is_empty()).then(|| Patterns::new(patterns)).transpose()?;
        Ok(Self { known: Arc::default(), patterns: patterns.map(Mutex::new).map(Arc::new) })
    }

    pub(crate) fn learn(&self, value: &Value) {
        lock(&self.known).add(vec![value.clone()]);
    }

    /// Replaces a tenant's values. Streams run on meanwhile.
    pub(crate) fn learn_lent<'a>(&self, values: impl Iterator<Item = &'a Value>) {
        let literals = Literals::new(values.flat_map(|value| forms::of(value.expose())));
        lock(&self.known).lent = Some(Arc::new(literals));
    }

    /// Says which of the values that it has learnt are in the guest.
    pub(crate) fn note_given(&self, values: &[Value]) {
        let literals = Literals::new(values.iter().flat_map(|value| forms::of(value.expose())));
        lock(&self.known).given = Some(Arc::new(literals));
    }

    /// For a guest that was copied from `other`'s, and may hold what that one did.
    pub fn learn_from(&self, other: &Self) {
        let copies = lock(&other.known).values.iter().map(|it| Value::new(it.expose())).collect();
        lock(&self.known).add(copies);
    }

    /// For a text that is whole.
    pub fn redact(&self, text: &mut Vec<u8>) {
        if !self.is_idle() {
            let mut stream = self.stream();
            *text = [stream.push(text), stream.finish()].concat();
        }
    }

    /// For output that people and logs will see.
    pub fn stream(&self) -> Redacting {
        Redacting { redactor: self.clone(), is_for_guest: false, state: State::default() }
    }

    /// For what the guest will see. It keeps the length, and hides only whole values: hiding the
    /// start of one would confirm a guess at it.
    pub(crate) fn scrubbing(&self) -> Redacting {
        let redactor = Self { known: self.known.clone(), patterns: None };
        Redacting { redactor, is_for_guest: true, state: State::default() }
    }

    /// Whether there is nothing to look for.
    pub fn is_idle(&self) -> bool {
        self.patterns.is_none() && lock(&self.known).searches().iter().all(Option::is_none)
    }
}

pub struct Redacting {
    redactor: Redactor,
    is_for_guest: bool,
    state: State,
}

#[derive(Default)]
struct State {
    held: Vec<u8>,
    /// What has gone out before `held`, as far as it could begin a value that the guest lacks.
    passed: Vec<u8>,
    /// The parts of `held` that are known to be secret.
    hidden: Vec<Range<usize>>,
    // These two count bytes at the start of `held`.
    /// Let out by [`Redacting::release`].
    released: usize,
    /// Already searched for the start of a pattern.
    searched: usize,
    /// The byte before `held`, and whether it was hidden.
    last: Option<(u8, bool)>,
}

impl Redacting {
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.state.held.extend(bytes);
        self.drain(false)
    }

    /// Gives the rest. After it, a new stream begins.
    pub fn finish(&mut self) -> Vec<u8> {
        let rest = self.drain(true);
        self.state = State::default();
        rest
    }

    pub fn is_holding(&self) -> bool {
        self.state.held.len() > self.state.released
    }

    /// Whether so little is held that it gives nothing away, as when a typed letter is echoed.
    pub fn can_release(&self) -> bool {
        self.is_holding() && self.state.held.len() < forms::SHORTEST && self.state.hidden.is_empty()
    }

    /// If those bytes turn out to begin a secret, the rest of it is still hidden.
    pub fn release(&mut self) -> Vec<u8> {
        if !self.can_release() {
            return Vec::new();
        }
        let State { held, released, last, .. } = &mut self.state;
        last.iter_mut().for_each(|(_, was_hidden)| *was_hidden = false);
        held[mem::replace(released, held.len())..].to_vec()
    }

    fn drain(&mut self, is_end: bool) -> Vec<u8> {
        let State { held, passed, hidden, released, searched, last } = &mut self.state;
        let mut settled = held.len();
        let (awaited, others) = match &*lock(&self.redactor.known) {
            known if self.is_for_guest => (known.searches(), [None, None]),
            known => ([known.given.clone(), None], known.searches()),
        };
        for literals in awaited.into_iter().flatten() {
            hidden.extend(literals.matches(held));
            let open = literals.unfinished(held);
            if !is_end {
                settled = settled.min(open);
            } else if !self.is_for_guest && held.len() - open >= TELLING_START {
                hidden.push(open..held.len());
            }
        }
        let (behind, mut keep_from) = (passed.len(), usize::MAX);
        if others.iter().any(Option::is_some) {
            passed.extend(&*held);
        }
        for literals in others.into_iter().flatten() {
            let within =
                |it: Range<usize>| it.start.saturating_sub(behind)..it.end.saturating_sub(behind);
            hidden.extend(literals.matches(passed).map(within));
            keep_from = keep_from.min(literals.unfinished(passed));
        }
        if let Some(patterns) = &self.redactor.patterns {
            let before = last.map(|(byte, _)| byte);
            *searched = lock(patterns).search(held, *searched, before, is_end, hidden);
            settled = settled.min(*searched);
        }

        hidden.sort_by_key(|range| (range.start, range.end));
        hidden.dedup();
        let (mut out, mut done) = (Vec::with_capacity(settled), settled.min(*released));
        let mut is_hiding = last.is_some_and(|(_, was_hidden)| was_hidden);
        for range in hidden.iter().chain([&(settled..settled)]) {
            let (start, end) = (range.start.clamp(done, settled), range.end.clamp(done, settled));
            out.extend(&held[done..start]);
            is_hiding &= start == done;
            if self.is_for_guest {
                out.resize(out.len() + end - start, b'*');
            } else if end > start && !mem::replace(&mut is_hiding, true) {
                out.extend(MARK);
            }
            done = end;
        }

        passed.truncate(behind + settled);
        passed.drain(..keep_from.min(passed.len()));
        let moved = |place: usize| place.saturating_sub(settled);
        hidden.iter_mut().for_each(|range| *range = moved(range.start)..moved(range.end));
        hidden.retain(|range| !range.is_empty());
        (*searched, *released) = (moved(*searched), moved(*released));
        *last = held.drain(..settled).next_back().map(|byte| (byte, is_hiding)).or(*last);
        out
    }
}

#[cfg(test)]
mod tests;
