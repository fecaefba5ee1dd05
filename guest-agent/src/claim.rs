//! What lets a host find a command again, after a snapshot or its own restart cut their connection.

use std::time::Instant;

use bellglass_protocol::{Event, Reclaimed};

pub struct Claim {
    pub id: u64,
    pid: u32,
    label: String,
    began: Instant,
    /// What the command left as it exited with no host to hear it. That is at most its pipes' contents.
    last_events: Vec<Event>,
}

impl Claim {
    pub fn new(id: u64, pid: u32, label: String) -> Self {
        Self { id, pid, label, began: Instant::now(), last_events: Vec::new() }
    }

    pub fn has_exited(&self) -> bool {
        matches!(self.last_events.last(), Some(Event::Exited(_)))
    }

    pub fn keep(&mut self, event: &Event) {
        if !self.has_exited() {
            self.last_events.push(event.clone());
        }
    }

    /// What its new host is to hear first.
    pub fn redeem(&mut self, takes_input: bool) -> Vec<Event> {
        let (id, pid, label, age) = (self.id, self.pid, self.label.clone(), self.began.elapsed());
        let found = Event::Reclaimed(Reclaimed { id, pid, label, age, takes_input });
        [found].into_iter().chain(self.last_events.drain(..)).collect()
    }
}
