//! Sends the host what the kernel has witnessed, one batch at a time.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use bellglass_protocol::{Batch, Event, JournalControl, JournalRequest};
use rustix::event::PollFlags;

use crate::connection::Connection;
use crate::witness::Witness;

/// How long news waits for more. A batch costs as much as starting a small program.
const GATHERING: Duration = Duration::from_millis(25);

pub struct Journal {
    witness: Witness,
    connection: Option<Connection>,
    /// Sent, but not yet in the host's log.
    unlogged: Option<Batch>,
    pub due: Option<Instant>,
    /// Up to this position, nothing waits.
    hurry_to: u64,
}

#[derive(Clone, Copy)]
pub enum Wake {
    Host,
    Kernel,
}

impl Journal {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            witness: Witness::open()?,
            connection: None,
            unlogged: None,
            due: None,
            hurry_to: 0,
        })
    }

    pub fn configure(&self, request: &JournalRequest) -> io::Result<()> {
        self.witness.configure(request)
    }

    pub fn attach(&mut self, mut connection: Connection, since: Option<u64>) {
        let end = self.witness.end();
        while since.is_none() && self.witness.position < end && self.witness.read().is_some() {}
        let logged = since.unwrap_or(self.witness.position);
        self.unlogged.take_if(|batch| batch.through <= logged);
        // A host that does not know how far the last one came learns it here.
        let logged = if self.unlogged.is_some() { logged } else { self.witness.position };
        connection.send(&Event::JournalAt(logged));
        self.unlogged.iter().for_each(|batch| connection.send(&Event::Journal(batch.clone())));
        self.connection = Some(connection);
    }

    pub fn interests<'a>(&'a self, mut watch: impl FnMut(BorrowedFd<'a>, PollFlags, Wake)) {
        let Some(connection) = &self.connection else { return };
        watch(connection.as_fd(), connection.interest(), Wake::Host);
        if self.unlogged.is_none() && self.due.is_none() {
            watch(self.witness.as_fd(), PollFlags::IN, Wake::Kernel);
        }
    }

    pub fn wake(&mut self, wake: Wake, buffer: &mut [u8]) {
        match wake {
            Wake::Kernel => self.due = Some(Instant::now() + GATHERING),
            Wake::Host if self.listen(buffer).is_none() => self.connection = None,
            Wake::Host => {}
        }
    }

    /// Sends all that has happened so far without delay, and tells the host what to wait for.
    pub fn hurry(&mut self) -> Option<Event> {
        self.connection.as_ref()?;
        self.hurry_to = self.witness.end();
        Some(Event::JournalAt(self.hurry_to))
    }

    pub fn flush(&mut self, now: Instant) {
        let is_due = self.due.take_if(|due| *due <= now).is_some();
        let Some(connection) = &mut self.connection else { return };
        if self.unlogged.is_none() && (is_due || self.witness.position < self.hurry_to) {
            (self.due, self.hurry_to) = (None, self.witness.end());
            self.unlogged = self.witness.read();
            self.unlogged.iter().for_each(|batch| connection.send(&Event::Journal(batch.clone())));
        }
        connection.flush();
    }

    /// `None` if the host has gone, or makes no sense.
    fn listen(&mut self, buffer: &mut [u8]) -> Option<()> {
        self.connection.as_mut()?.receive(buffer).ok()?;
        while let Some(control) = self.connection.as_mut()?.inbox.pop().ok()? {
            match control {
                JournalControl::Logged => self.unlogged = None,
                JournalControl::Hurry => {
                    let position = self.hurry()?;
                    self.connection.as_mut()?.send(&position);
                }
            }
        }
        Some(())
    }
}
