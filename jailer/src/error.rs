//! The jailer's error type. Every error ends the jailer, so an error is only a sentence for the
//! operator.

use std::fmt::Display;

/// A result whose error is the message to print.
pub type Result<T> = std::result::Result<T, String>;

/// Adds the failed action to an error's message.
pub trait Context<T> {
    /// Puts what was being done in front of the cause.
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| format!("{doing}: {cause}"))
    }
}
