//! Remembers how much of each kept command's output is in the log, so that what the guest sends
//! again after a pause or a crash is not logged twice.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

/// How many commands are remembered. The guest has had a receipt for any that wrote less recently.
const MAX_COMMANDS: usize = 512;

/// Each command's id in the guest, with a position in its stdout and one in its stderr. The command
/// that wrote last comes last.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LoggedOutput(VecDeque<(u64, [u64; 2])>);

impl LoggedOutput {
    /// Returns how far a command's two streams are in the log.
    pub fn of(&self, command: u64) -> [u64; 2] {
        self.0.iter().rfind(|(id, _)| *id == command).map_or([0; 2], |(_, positions)| *positions)
    }

    /// Notes that one of the command's streams is logged up to `end`.
    pub fn advance(&mut self, command: u64, stream: usize, end: u64) {
        let place = self.0.iter().rposition(|(id, _)| *id == command);
        let (_, mut positions) = place.and_then(|place| self.0.remove(place)).unwrap_or_default();
        positions[stream] = positions[stream].max(end);
        if self.0.len() >= MAX_COMMANDS {
            self.0.pop_front();
        }
        self.0.push_back((command, positions));
    }
}
