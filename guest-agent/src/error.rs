//! Builds the agent's errors, and the failures that it sends to the host.

use std::fmt::Display;
use std::io;

use bellglass_protocol::{Failure, FailureKind};

/// Adds to an error what it was that failed.
pub trait Context<T> {
    /// Puts `what` before the message of any error.
    fn context(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("{what}: {}", error.into())))
    }
}

/// Turns the error of a system call into a failure for the host.
pub fn system_failure(error: io::Error) -> Failure {
    Failure::new(FailureKind::System, error.to_string())
}

/// Returns a part of a request, cut so that a message that quotes it always fits a frame.
pub fn excerpt(text: &[u8]) -> String {
    String::from_utf8_lossy(&text[..text.len().min(4096)]).into_owned()
}
