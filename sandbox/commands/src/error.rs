//! Why something inside a sandbox has failed. The node turns each reason into an error of its own.

use std::sync::Arc;

/// The outcome of something that is done inside a sandbox.
pub type CommandResult<T> = Result<T, CommandError>;

/// Why a command or a watch has failed. Each client of a command gets a copy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CommandError {
    /// The sandbox was paused or killed, or its guest has ended.
    #[error("the guest has gone")]
    Gone,
    /// The command was killed at its time limit.
    #[error("the command reached its time limit")]
    TimedOut,
    /// The sandbox runs this many commands, and may run no more.
    #[error("the sandbox runs its limit of {0} commands")]
    TooManyCommands(usize),
    /// The command has this many clients, and may have no more.
    #[error("the command has its limit of {0} clients")]
    TooManyClients(usize),
    /// The sandbox has this many watches, and may have no more.
    #[error("the sandbox has its limit of {0} watches")]
    TooManyWatches(usize),
    /// The guest's queue of changes has overflowed.
    #[error("the watch was read too slowly, and lost events")]
    LostChanges,
    /// No command has that pid or tag.
    #[error("there is no such process")]
    NoSuchProcess,
    /// No polled watch has that id.
    #[error("there is no such watcher")]
    NoSuchWatch,
    /// The guest has ended the watch.
    #[error("the watch has ended")]
    WatchEnded,
    /// The guest refused, or the host failed.
    #[error("{0:#}")]
    Failed(Arc<anyhow::Error>),
}
