//! Tells a client why the machine at the other end of its connections has gone.

use std::time::Duration;
use std::{fmt, io};

use anyhow::Error;
use tokio::sync::watch;
use tokio::time::timeout;

/// How long after a connection breaks its machine may take to exit.
const EXIT_LIMIT: Duration = Duration::from_secs(3);

/// The ways in which a guest that still runs can fail to answer. Any guest can cause them, as by
/// overloading itself, so they are no fault of the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoAnswer {
    ConnectionLost,
    TooSlow,
}

impl fmt::Display for NoAnswer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::ConnectionLost => "lost the connection to the guest",
            Self::TooSlow => "the guest's agent has stopped answering, or answers too slowly",
        })
    }
}

/// A watch on the exit of the machine at the far end of a connection, and on its reason.
#[derive(Clone)]
pub struct ExitWatch(watch::Receiver<Option<String>>);

impl ExitWatch {
    /// Returns a watch, and the sender by which the exit and its reason are announced.
    pub fn channel() -> (watch::Sender<Option<String>>, Self) {
        let (sender, receiver) = watch::channel(None);
        (sender, Self(receiver))
    }

    /// Returns whether the exit has been announced.
    pub fn has_exited(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Waits for the exit, and returns its reason as an error.
    pub async fn wait(&self) -> Error {
        let mut receiver = self.0.clone();
        let reason = match receiver.wait_for(Option::is_some).await {
            Ok(reason) => reason.clone(),
            Err(_) => None,
        };
        Error::msg(reason.unwrap_or_else(|| "the guest has stopped".to_owned()))
    }

    /// Replaces a broken connection's error with its cause, if that is the machine's end.
    pub async fn explain(&self, error: Error) -> Error {
        if !error.is::<io::Error>() {
            return error;
        }
        match timeout(EXIT_LIMIT, self.wait()).await {
            Ok(reason) => reason,
            Err(_) => error.context(NoAnswer::ConnectionLost),
        }
    }
}
