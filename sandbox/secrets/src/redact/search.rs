//! Finds known values and the policy's patterns in a part of a stream, and says where one may have
//! begun that the part does not finish. `redactor` uses both to decide what to hide and what to
//! hold back.

use std::ops::Range;
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use bellglass_policy::Policy;
use regex_automata::Anchored;
use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::util::start;

use super::forms;
use super::marks::{Hidden, Mark};
use crate::value::Value;

/// A pattern's match is at most this long, which bounds what is held back.
const MAX_MATCH_LEN: usize = 4096;

/// Another match may start this far before the end of one. To look further back would make a long
/// run cost its square.
const OVERLAP: usize = 256;

/// A searcher for every form of some values.
pub struct Literals {
    automaton: AhoCorasick,
    /// Each form with its value's mark, sorted by form. The automaton numbers them in this order.
    sorted: Vec<(Vec<u8>, Arc<Mark>)>,
    /// The length of the longest form.
    longest: usize,
}

impl Literals {
    /// Builds a searcher for `values`, whose matches get the marks that `mark_of` returns.
    pub fn new<'a>(
        values: impl IntoIterator<Item = &'a Value>,
        mark_of: impl Fn(&Value) -> Arc<Mark>,
    ) -> Arc<Self> {
        let mut sorted = Vec::new();
        for value in values {
            let mark = mark_of(value);
            sorted.extend(forms::of(value.expose()).into_iter().map(|form| (form, mark.clone())));
        }
        sorted.sort_by(|(one, _), (other, _)| one.cmp(other));
        sorted.dedup_by(|(one, _), (other, _)| one == other);
        let automaton = AhoCorasick::builder()
            .kind(Some(aho_corasick::AhoCorasickKind::ContiguousNFA))
            .build(sorted.iter().map(|(form, _)| form));
        let longest = sorted.iter().map(|(form, _)| form.len()).max().unwrap_or(0);
        Arc::new(Self {
            automaton: automaton.expect("values are limited in size and number"),
            sorted,
            longest,
        })
    }

    /// Returns every match in `text`, overlapping ones included.
    pub fn matches(&self, text: &[u8]) -> impl Iterator<Item = Hidden> {
        self.automaton.find_overlapping_iter(text).map(|found| Hidden {
            range: found.range(),
            mark: self.sorted[found.pattern().as_usize()].1.clone(),
        })
    }

    /// Returns the longest end of `text` that is only the beginning of a literal.
    pub fn unfinished(&self, text: &[u8]) -> Option<Hidden> {
        (text.len().saturating_sub(self.longest)..text.len()).find_map(|start| {
            let end = &text[start..];
            let next = self.sorted.partition_point(|(literal, _)| &literal[..] <= end);
            let (_, mark) =
                self.sorted.get(next).filter(|(literal, _)| literal.starts_with(end))?;
            Some(Hidden { range: start..text.len(), mark: mark.clone() })
        })
    }
}

/// A searcher for the regular expressions in the policy's `redact` list.
pub struct Patterns {
    dfa: DFA,
    cache: Cache,
}

/// The automaton is set never to give up, and has no byte that it quits on.
const NEVER_FAILS: &str = "the automaton cannot fail";

impl Patterns {
    /// Compiles `patterns` into one lazy DFA.
    pub fn new(patterns: &[String]) -> Result<Self> {
        let dfa = Policy::compile_patterns(patterns)?;
        Ok(Self { cache: dfa.create_cache(), dfa })
    }

    /// Adds the matches from `from` on to `found`, and returns where to go on once there is more
    /// text. `before` is the byte that came before `text`.
    pub fn search(
        &mut self,
        text: &[u8],
        mut from: usize,
        before: Option<u8>,
        is_end: bool,
        found: &mut Vec<Range<usize>>,
    ) -> usize {
        while from < text.len() {
            let before = from.checked_sub(1).map_or(before, |last| Some(text[last]));
            let Some(len) = self.longest_match(&text[from..], before, is_end) else { break };
            if len > 0 {
                found.push(from..from + len);
            }
            from += len.saturating_sub(OVERLAP).max(1);
        }
        from
    }

    /// Returns the length of the longest match at the start of `text`: 0 for no match, and `None`
    /// if it is too early to say.
    fn longest_match(&mut self, text: &[u8], before: Option<u8>, is_end: bool) -> Option<usize> {
        let Self { dfa, cache } = self;
        let config = start::Config::new().anchored(Anchored::Yes).look_behind(before);
        let mut state = dfa.start_state(cache, &config).expect(NEVER_FAILS);
        let mut longest = 0;
        for (len, byte) in text.iter().enumerate() {
            state = dfa.next_state(cache, state, *byte).expect(NEVER_FAILS);
            // A match shows one byte late.
            if state.is_match() {
                longest = len;
            }
            if state.is_dead() || len == MAX_MATCH_LEN {
                return Some(longest);
            }
        }
        if !is_end {
            return self.is_final(state).then_some(longest);
        }
        let is_match = dfa.next_eoi_state(cache, state).expect(NEVER_FAILS).is_match();
        Some(if is_match { text.len() } else { longest })
    }

    /// Returns whether nothing that could follow would make a longer match.
    fn is_final(&mut self, state: LazyStateID) -> bool {
        let Self { dfa, cache } = self;
        // Once the cache has been cleared, `state` means nothing.
        let clearings = cache.clear_count();
        for byte in 0..=u8::MAX {
            let is_dead = dfa.next_state(cache, state, byte).expect(NEVER_FAILS).is_dead();
            if !is_dead || cache.clear_count() != clearings {
                return false;
            }
        }
        !dfa.next_eoi_state(cache, state).expect(NEVER_FAILS).is_match()
    }
}
