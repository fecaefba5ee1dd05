//! Keeps the values of a build's own variables out of its log and its errors.

use std::collections::BTreeSet;

/// The length of the shortest value that is hidden. Shorter ones, such as `1`, `true` and `8080`,
/// are no secrets, and hiding them garbles a log.
const SHORTEST_HIDDEN: usize = 6;

/// The text that stands in for a hidden value.
const MARK: &str = "[REDACTED]";

/// A set of values to hide, which [`Mask::apply`] replaces in a text.
#[derive(Default)]
pub struct Mask {
    values: BTreeSet<String>,
    longest: usize,
}

impl Mask {
    /// Adds the values of these variables. A log is made of lines, so each line is hidden by itself.
    pub fn add(&mut self, variables: &[(String, String)]) {
        let lines = variables.iter().flat_map(|(_, value)| value.lines()).map(str::trim);
        for line in lines.filter(|line| line.len() >= SHORTEST_HIDDEN) {
            self.longest = self.longest.max(line.len());
            self.values.insert(line.to_owned());
        }
    }

    /// Returns the length in bytes of the longest text that is hidden.
    pub fn longest(&self) -> usize {
        self.longest
    }

    /// Replaces each stretch of `text` that values cover. All are looked for in the original text,
    /// so that a short value cannot uncover part of a longer one.
    pub fn apply(&self, text: &str) -> String {
        let mut is_hidden = vec![false; text.len()];
        for value in &self.values {
            for (start, _) in text.match_indices(value) {
                is_hidden[start..start + value.len()].fill(true);
            }
        }
        let mut masked = String::new();
        for (index, character) in text.char_indices() {
            if !is_hidden[index] {
                masked.push(character);
            } else if index == 0 || !is_hidden[index - 1] {
                masked += MARK;
            }
        }
        masked
    }
}
