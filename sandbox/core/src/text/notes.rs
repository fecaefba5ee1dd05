//! Collects what a copy did not deliver as it was, for one message at the copy's end.

use anyhow::{Result, bail};

/// The most notes that are kept. The rest are only counted.
const MAX_NOTES: usize = 1000;

/// A bounded list of notes on the entries that a copy changed or left out.
#[derive(Default)]
pub struct Notes {
    lines: Vec<String>,
    unlisted: u64,
}

impl Notes {
    /// Adds a note, or only counts it if the list is full.
    pub fn add(&mut self, line: String) {
        if self.lines.len() < MAX_NOTES {
            self.lines.push(line);
        } else {
            self.unlisted += 1;
        }
    }

    /// Adds the note that says why the copy ended early, which is kept however many came before.
    pub fn add_last(&mut self, line: String) {
        self.lines.push(line);
    }

    /// Succeeds if there is no note. Otherwise the error lists the notes under `heading`.
    pub fn into_result(mut self, heading: &str) -> Result<()> {
        if self.lines.is_empty() {
            return Ok(());
        }
        if self.unlisted > 0 {
            self.lines.push(format!("and {} more", self.unlisted));
        }
        bail!("{heading}:\n  {}", self.lines.join("\n  "))
    }
}
