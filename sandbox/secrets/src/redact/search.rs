//! Finds known values and the policy's patterns in a part of a stream, and says where one may have
//! begun that the part does not finish.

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

/// A pattern's match ends here at the latest, which bounds what is held back.
const LONGEST_MATCH: usize = 4096;

/// Another match may start this far before the end of one. To look further back would make a long
/// run cost its square.
const OVERLAP: usize = 256;

/// Every form of some values, each with its value's mark.
pub struct Literals {
    automaton: AhoCorasick,
    sorted: Vec<(Vec<u8>, Arc<Mark>)>,
    longest: usize,
}

impl Literals {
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

pub struct Patterns {
    dfa: DFA,
    cache: Cache,
}

/// The automaton is set never to give up, and has no byte that it quits on.
const NEVER_FAILS: &str = "the automaton cannot fail";

impl Patterns {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let dfa = Policy::compile_patterns(patterns)?;
        Ok(Self { cache: dfa.create_cache(), dfa })
    }

    /// Adds the matches from `from` on to `found`, and returns where to go on once there is more.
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
            found.extend((len > 0).then_some(from..from + len));
            from += len.saturating_sub(OVERLAP).max(1);
        }
        from
    }

    /// 0 for no match, and `None` if it is too early to say.
    fn longest_match(&mut self, text: &[u8], before: Option<u8>, is_end: bool) -> Option<usize> {
        let Self { dfa, cache } = self;
        let config = start::Config::new().anchored(Anchored::Yes).look_behind(before);
        let (mut state, mut longest) = (dfa.start_state(cache, &config).expect(NEVER_FAILS), 0);
        for (len, byte) in text.iter().enumerate() {
            state = dfa.next_state(cache, state, *byte).expect(NEVER_FAILS);
            // A match shows one byte late.
            if state.is_match() {
                longest = len;
            }
            if state.is_dead() || len == LONGEST_MATCH {
                return Some(longest);
            }
        }
        if !is_end {
            return self.is_spent(state).then_some(longest);
        }
        let is_match = dfa.next_eoi_state(cache, state).expect(NEVER_FAILS).is_match();
        Some(if is_match { text.len() } else { longest })
    }

    /// Whether nothing that could follow would make a longer match.
    fn is_spent(&mut self, state: LazyStateID) -> bool {
        let Self { dfa, cache } = self;
        // Once the cache has been cleared, `state` means nothing.
        let clearings = cache.clear_count();
        (0..=u8::MAX).all(|byte| {
            dfa.next_state(cache, state, byte).expect(NEVER_FAILS).is_dead()
                && cache.clear_count() == clearings
        }) && !dfa.next_eoi_state(cache, state).expect(NEVER_FAILS).is_match()
    }
}
