//! One connection and the command that it started. Either may outlive the other.

use std::os::fd::{AsFd, BorrowedFd};

use bellglass_protocol::{Event, Failure, FailureKind, FrameError, Request, Stream};
use rustix::event::PollFlags;
use rustix::process::WaitStatus;

use crate::claim::Claim;
use crate::command::{Command, OUTPUTS};
use crate::connection::{Connection, Gone};

/// What a session can be waiting for.
#[derive(Clone, Copy)]
pub enum Wake {
    Connection,
    Input,
    Output(Stream),
}

pub struct Session {
    pub connection: Option<Connection>,
    pub command: Option<Command>,
    pub claim: Option<Claim>,
    /// The host wants a greeting when the connection ends.
    pub greets_again: bool,
    /// How many processes had been killed for want of memory when the command started.
    pub earlier_kills: u64,
}

impl Session {
    pub fn new(connection: Connection) -> Self {
        let (command, claim, greets_again, earlier_kills) = Default::default();
        Self { connection: Some(connection), command, claim, greets_again, earlier_kills }
    }

    pub fn is_over(&self) -> bool {
        self.connection.is_none() && self.command.is_none() && self.claim.is_none()
    }

    /// Carries on with a labelled command, on a new connection.
    pub fn reclaim(&mut self, connection: Option<Connection>) {
        self.command.iter_mut().for_each(Command::lose_secrets);
        self.connection = connection;
        let takes_input = self.command.as_mut().is_some_and(|it| it.input.open_window());
        let events = self.claim.as_mut().map(|claim| claim.redeem(takes_input));
        events.iter().flatten().for_each(|event| self.send(event));
    }

    pub fn interests<'a>(&'a self, mut watch: impl FnMut(BorrowedFd<'a>, PollFlags, Wake)) {
        let awaits_host = || self.claim.as_ref().is_some_and(|claim| !claim.has_exited());
        let backed_up = self.connection.as_ref().map_or_else(awaits_host, Connection::is_backed_up);
        if let Some(connection) = &self.connection {
            watch(connection.as_fd(), connection.interest(), Wake::Connection);
        }
        let Some(command) = &self.command else { return };
        if let Some(sink) = command.input.blocked_on() {
            watch(sink, PollFlags::OUT, Wake::Input);
        }
        // This is the back-pressure: output stays in its pipe while the host is behind.
        for stream in OUTPUTS.into_iter().filter(|_| !backed_up) {
            if let Some(source) = command.output(stream) {
                watch(source, PollFlags::IN, Wake::Output(stream));
            }
        }
    }

    /// Does what has become possible, and returns the host's request if that has just arrived.
    pub fn wake(&mut self, wake: Wake, buffer: &mut [u8]) -> Option<Request> {
        match wake {
            Wake::Connection => match self.connection.as_mut()?.receive(buffer) {
                Ok(()) if self.command.is_none() => return self.take_request(),
                Ok(()) => self.obey_controls(),
                Err(Gone) => self.disconnect(),
            },
            Wake::Input => self.command.as_mut()?.input.flush(),
            Wake::Output(stream) => drop(self.forward(stream, buffer)),
        }
        None
    }

    fn take_request(&mut self) -> Option<Request> {
        let connection = self.connection.as_mut().filter(|it| !it.is_finished())?;
        connection.inbox.pop().unwrap_or_else(|error| {
            connection.send(&Event::Failed(bad_frame(error)));
            None
        })
    }

    pub fn obey_controls(&mut self) {
        let (Some(connection), Some(command)) = (&mut self.connection, &mut self.command) else {
            return;
        };
        while !connection.is_finished()
            && let Some(control) = connection.inbox.pop().map_err(bad_frame).transpose()
        {
            if let Err(failure) = control.and_then(|control| command.control(control)) {
                connection.send(&Event::Failed(failure));
            }
        }
    }

    /// Passes on one chunk of output and returns its length. With nobody to send it to it is
    /// dropped, so that a command left in the background neither blocks nor dies of `SIGPIPE`.
    fn forward(&mut self, stream: Stream, buffer: &mut [u8]) -> Option<usize> {
        let chunk = self.command.as_mut()?.read(stream, buffer)?;
        self.send(&match stream {
            Stream::Stdout => Event::Stdout(chunk.to_vec()),
            Stream::Stderr => Event::Stderr(chunk.to_vec()),
        });
        Some(chunk.len())
    }

    /// Sends what the first process left in its pipes, then `notes`, then its status.
    ///
    /// Waiting for the pipes to close, or even to empty, would wait for its background children.
    pub fn exited(&mut self, status: WaitStatus, notes: &[Event], buffer: &mut [u8]) {
        for stream in OUTPUTS {
            let mut unread = self.command.as_ref().map_or(0, |command| command.unread(stream));
            while unread > 0
                && let Some(len) = self.forward(stream, buffer)
            {
                unread = unread.saturating_sub(len as u64);
            }
        }
        notes.iter().for_each(|note| self.send(note));
        if let Some(exit) = self.command.as_mut().map(|command| command.exited(status)) {
            self.send(&Event::Exited(exit));
        }
    }

    pub fn send(&mut self, event: &Event) {
        match (&mut self.connection, &mut self.claim) {
            (Some(connection), _) => connection.send(event),
            (None, Some(claim)) => claim.keep(event),
            (None, None) => {}
        }
    }

    pub fn flush(&mut self) {
        let Some(connection) = &mut self.connection else { return };
        connection.flush();
        // Receipts add up while the host is behind, instead of piling up in the outbox.
        if !connection.is_backed_up()
            && let Some(taken) = self.command.as_mut().and_then(|it| it.input.take_receipt())
        {
            connection.send(&Event::InputTaken(taken));
            connection.flush();
        }
    }

    fn disconnect(&mut self) {
        if self.connection.take().is_some_and(|connection| connection.is_finished()) {
            self.claim = None;
        }
        if let Some(command) = &mut self.command {
            if self.claim.is_none() {
                command.input.end();
            }
            command.lose_secrets();
        }
    }
}

fn bad_frame(error: FrameError) -> Failure {
    Failure::new(FailureKind::BadRequest, format!("the agent cannot read the host: {error}"))
}
