//! Takes secrets out of a stream, wherever it is cut. Only what could still become one is held back.
//!
//! A byte is hidden if any match covers it, so a short secret never unmasks part of a longer one.
//!
//! To hold back or hide the mere start of a value confirms a guess at it, and a guest that reads its
//! own output could so learn it byte by byte. That is therefore done only for values that it has.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;

use super::marks::{Audience, Hidden, Marker, View};
use super::search::{Literals, Patterns};
use crate::store::Store;
use crate::util::lock;
use crate::value::Value;

/// Past this, the oldest that is no longer granted is forgotten.
pub const MAX_VALUES: usize = 256;

/// A stream that ends this far into a secret was cut off in it.
const TELLING_START: usize = 8;

/// Knows every value that a sandbox has been granted, and its policy's patterns.
#[derive(Clone, Default)]
pub struct Redactor {
    known: Arc<Mutex<Known>>,
    patterns: Option<Arc<Mutex<Patterns>>>,
    store: Arc<OnceLock<Store>>,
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

    fn add(&mut self, values: Vec<Value>, marker: &Marker) {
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
            self.literals = Some(Literals::new(&self.values, |value| marker.for_operator(value)));
        }
    }
}

impl Redactor {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let patterns = (!patterns.is_empty()).then(|| Patterns::new(patterns)).transpose()?;
        Ok(Self { patterns: patterns.map(Mutex::new).map(Arc::new), ..Self::default() })
    }

    /// Returns a redactor for one value alone, which also hides a start of it that ends a text.
    pub(crate) fn of_one(value: &Value) -> Self {
        let redactor = Self::default();
        redactor.learn(value);
        redactor.note_given(std::slice::from_ref(value));
        redactor
    }

    /// Sets where the key for the marks in records comes from.
    pub(crate) fn set_store(&self, store: Store) {
        self.store.get_or_init(|| store);
    }

    pub(crate) fn store(&self) -> Option<Store> {
        self.store.get().cloned()
    }

    fn marker(&self) -> Marker {
        Marker(self.store())
    }

    pub fn learn(&self, value: &Value) {
        lock(&self.known).add(vec![value.clone()], &self.marker());
    }

    /// Replaces a tenant's values. Streams run on meanwhile.
    pub(crate) fn learn_lent<'a>(&self, values: impl Iterator<Item = &'a Value>) {
        let literals = Literals::new(values, |value| self.marker().for_tenant(value));
        lock(&self.known).lent = Some(literals);
    }

    /// Says which of the values that it has learnt are in the guest.
    pub fn note_given(&self, values: &[Value]) {
        let literals = Literals::new(values, |value| self.marker().for_operator(value));
        lock(&self.known).given = Some(literals);
    }

    /// For a guest that was copied from `other`'s, and may hold what that one did.
    pub fn learn_from(&self, other: &Self) {
        let copy = |value: &Value| Value::named(value.name(), value.expose());
        let copies = lock(&other.known).values.iter().map(copy).collect();
        lock(&self.known).add(copies, &self.marker());
    }

    /// Redacts a whole text that a client will see.
    pub fn redact(&self, text: &mut Vec<u8>) {
        self.redact_for(Audience::Client, text);
    }

    /// Redacts a whole text for the audit log.
    pub fn redact_record(&self, text: &mut Vec<u8>) {
        self.redact_for(Audience::Log, text);
    }

    /// Redacts a host, a program's path or the like for the audit log. A tenant's secret hides none.
    pub(crate) fn redact_name(&self, name: &mut Vec<u8>) {
        self.redact_for(Audience::LogNames, name);
    }

    fn redact_for(&self, audience: Audience, text: &mut Vec<u8>) {
        if !self.is_idle() {
            [*text] = Scan::new(self.clone()).advance(text, true, &mut [View::new(audience)]);
        }
    }

    /// For what the guest will see. It keeps the length, and hides only whole values: hiding the
    /// start of one would confirm a guess at it.
    pub fn scrubbing(&self) -> Redacting {
        let scan = Scan::new(Self { patterns: None, ..self.clone() });
        Redacting { scan, view: [View::new(Audience::Guest)] }
    }

    /// Whether there is nothing to look for.
    pub fn is_idle(&self) -> bool {
        self.patterns.is_none() && lock(&self.known).searches().iter().all(Option::is_none)
    }
}

/// Scrubs a stream that is on its way to the guest.
pub struct Redacting {
    scan: Scan,
    view: [View; 1],
}

impl Redacting {
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let [scrubbed] = self.scan.advance(bytes, false, &mut self.view);
        scrubbed
    }

    /// Gives the rest. After it, a new stream begins.
    pub fn finish(&mut self) -> Vec<u8> {
        let [rest] = self.scan.advance(&[], true, &mut self.view);
        rest
    }

    pub fn scrub_chunk(&mut self, bytes: &[u8], is_last: bool) -> Vec<u8> {
        let mut scrubbed = self.push(bytes);
        if is_last {
            scrubbed.extend(self.finish());
        }
        scrubbed
    }
}

/// The search for secrets in one stream.
pub(super) struct Scan {
    redactor: Redactor,
    pub held: Vec<u8>,
    /// What has gone out before `held`, as far as it could begin a value that the guest lacks.
    passed: Vec<u8>,
    /// The parts of `held` that are known to be secret.
    pub hidden: Vec<Hidden>,
    /// How many bytes of `held` have been searched for the start of a pattern.
    searched: usize,
    /// The byte before `held`.
    last: Option<u8>,
}

impl Scan {
    pub fn new(redactor: Redactor) -> Self {
        let (held, passed, hidden) = (Vec::new(), Vec::new(), Vec::new());
        Self { redactor, held, passed, hidden, searched: 0, last: None }
    }

    /// Takes in `bytes`, and returns for each view all that can no longer become part of a secret.
    pub fn advance<const N: usize>(
        &mut self,
        bytes: &[u8],
        is_end: bool,
        views: &mut [View; N],
    ) -> [Vec<u8>; N] {
        let is_for_guest = views[0].audience == Audience::Guest;
        let (awaited, others) = match &*lock(&self.redactor.known) {
            known if is_for_guest => (known.searches(), [None, None]),
            known => ([known.given.clone(), None], known.searches()),
        };
        self.held.extend(bytes);
        let mut settled = self.held.len();
        for literals in awaited.into_iter().flatten() {
            self.hidden.extend(literals.matches(&self.held));
            match literals.unfinished(&self.held) {
                Some(open) if !is_end => settled = settled.min(open.range.start),
                Some(open) if !is_for_guest && open.range.len() >= TELLING_START => {
                    self.hidden.push(open);
                }
                _ => {}
            }
        }
        let (behind, mut keep_from) = (self.passed.len(), usize::MAX);
        if others.iter().any(Option::is_some) {
            self.passed.extend(&self.held);
        }
        for literals in others.into_iter().flatten() {
            self.hidden.extend(literals.matches(&self.passed).map(|it| it.moved_back(behind)));
            let open = literals.unfinished(&self.passed);
            keep_from = keep_from.min(open.map_or(usize::MAX, |open| open.range.start));
        }
        settled = settled.min(self.search_patterns(is_end));

        // The longest match at a place comes first, so that those within it need no marks.
        self.hidden.sort_by_key(|it| (it.range.start, Reverse(it.range.end)));
        self.hidden.dedup_by(|next, first| next.range == first.range && next.mark == first.mark);
        let rendered =
            views.each_mut().map(|view| view.render(&self.held[..settled], &self.hidden));
        if is_end {
            *self = Self::new(self.redactor.clone());
            *views = views.each_ref().map(|view| View::new(view.audience));
        } else {
            self.passed.truncate(behind + settled);
            self.passed.drain(..keep_from.min(self.passed.len()));
            self.drop_held(settled);
        }
        rendered
    }

    /// Notes the patterns' matches, and returns where one may have begun that is not finished.
    fn search_patterns(&mut self, is_end: bool) -> usize {
        let Some(patterns) = &self.redactor.patterns else { return self.held.len() };
        let (mut found, mut covered) = (Vec::new(), 0);
        self.searched =
            lock(patterns).search(&self.held, self.searched, self.last, is_end, &mut found);
        for range in found {
            if range.end > covered {
                covered = range.end;
                let mark = self.redactor.marker().for_pattern(&self.held[range.clone()]);
                self.hidden.push(Hidden { range, mark });
            }
        }
        self.searched
    }

    /// Drops the first bytes of `held`, and frees their memory, since a stream may be idle for long.
    fn drop_held(&mut self, len: usize) {
        self.last = self.held.drain(..len).next_back().or(self.last);
        self.searched = self.searched.saturating_sub(len);
        let moved = self.hidden.drain(..).map(|it| it.moved_back(len));
        self.hidden = moved.filter(|it| !it.range.is_empty()).collect();
        self.held.shrink_to_fit();
        self.passed.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests;
