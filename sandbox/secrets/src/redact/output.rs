//! Redacts a command's output for its client and for the audit log, with one search for both.

use super::forms;
use super::marks::{Audience, View};
use super::redactor::{Redactor, Scan};

/// The same part of a stream, redacted for each of its two readers.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Redacted {
    /// The bytes for the client.
    pub shown: Vec<u8>,
    /// The bytes for the audit log.
    pub recorded: Vec<u8>,
}

/// One stream of a command's output, which is redacted as it arrives.
pub struct RedactingOutput {
    scan: Scan,
    /// The client's view, and then the log's.
    views: [View; 2],
}

impl Redactor {
    /// Begins to redact a stream of a command's output.
    pub fn output(&self) -> RedactingOutput {
        RedactingOutput::new(self.clone())
    }
}

impl RedactingOutput {
    fn new(redactor: Redactor) -> Self {
        Self { scan: Scan::new(redactor), views: [Audience::Client, Audience::Log].map(View::new) }
    }

    /// Leaves out the first bytes of the stream, which a client and the log have had already. They
    /// are still searched, since a secret may begin in them.
    pub fn skip(&mut self, shown: usize, recorded: usize) {
        self.views[0].emitted = shown;
        self.views[1].emitted = recorded;
    }

    /// Takes the stream's next bytes, and returns all that can no longer become part of a secret.
    pub fn push(&mut self, bytes: &[u8]) -> Redacted {
        self.scan.advance(bytes, false, &mut self.views).into()
    }

    /// Returns what was held back, at the stream's end.
    pub fn finish(&mut self) -> Redacted {
        self.scan.advance(&[], true, &mut self.views).into()
    }

    /// Returns how many of the bytes that were pushed are held back.
    pub fn held_len(&self) -> usize {
        self.scan.held.len().saturating_sub(self.views[0].emitted)
    }

    /// Returns whether so little is held back that it gives nothing away, as when a typed letter is
    /// echoed.
    pub fn can_release(&self) -> bool {
        self.held_len() > 0 && self.scan.held.len() < forms::SHORTEST && self.scan.hidden.is_empty()
    }

    /// Returns the held bytes if [`Self::can_release`] allows it. If they turn out to begin a
    /// secret, the rest of that is still hidden.
    pub fn release(&mut self) -> Redacted {
        if !self.can_release() {
            return Redacted::default();
        }
        self.views.each_mut().map(|view| view.release(&self.scan.held)).into()
    }
}

impl From<[Vec<u8>; 2]> for Redacted {
    fn from([shown, recorded]: [Vec<u8>; 2]) -> Self {
        Self { shown, recorded }
    }
}
