//! One command in a sandbox's table, as its supervisor and its clients share it.

use std::sync::Arc;

use bellglass_agent_client::{Controls, Stdin};
use bellglass_core::text::printable_up_to;
use bellglass_protocol::Stream;

use crate::backlog::{Backlog, Chunk};
use crate::handover::Handover;

/// A command that runs, or whose end no client has heard yet.
pub struct Process {
    /// The guest's id for the command.
    pub id: u64,
    /// The id of its first process, in the guest.
    pub pid: u32,
    /// The name that its client gave it.
    pub tag: Option<String>,
    /// The command as its client gave it, in JSON, unless only the guest has that.
    pub config: Option<String>,
    /// Whether it has a terminal in place of pipes.
    pub is_on_terminal: bool,
    /// Its input, until that is closed.
    pub stdin: tokio::sync::Mutex<Option<Stdin>>,
    /// The way to signal it, and to resize its terminal.
    pub controls: Controls,
    pub(crate) backlog: Arc<Backlog>,
    pub(crate) handover: Handover,
}

impl Process {
    /// Says whether the command has not ended yet.
    pub fn is_running(&self) -> bool {
        !self.backlog.is_finished()
    }

    /// Adds a line of ours to the command's stderr.
    pub(crate) fn announce(&self, words: &str) {
        self.backlog.push(self.notice(words));
    }

    /// Makes such a line.
    pub(crate) fn notice(&self, words: &str) -> Chunk {
        let line_end = if self.is_on_terminal { "\r\n" } else { "\n" };
        let line = format!("bellglass: {}{line_end}", printable_up_to(words, 1000));
        Chunk { stream: Stream::Stderr, bytes: line.into(), end: 0 }
    }
}
