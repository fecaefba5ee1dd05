//! A guest while it is in service, which everything that is under way inside it shares.

use std::ops::Deref;
use std::sync::Arc;

use bellglass_sandbox::Guest;
use tokio::sync::watch;

use crate::error::CommandError;

/// A [`Guest`] that also says when it has been paused or killed.
#[derive(Clone)]
pub struct LiveGuest {
    guest: Guest,
    has_ended: watch::Sender<bool>,
}

impl LiveGuest {
    /// Wraps a guest that has just entered service.
    pub fn new(guest: Guest) -> Self {
        Self { guest, has_ended: watch::Sender::default() }
    }

    /// Tells all that use the guest that it has been paused or killed.
    pub fn end(&self) {
        self.has_ended.send_replace(true);
    }

    /// Waits until the guest has been paused or killed.
    pub async fn ended(&self) {
        let _ = self.has_ended.subscribe().wait_for(|has_ended| *has_ended).await;
    }

    /// Classifies a failure to use the guest. One that comes of its end is no fault of the host's.
    pub fn classify(&self, error: anyhow::Error) -> CommandError {
        if *self.has_ended.borrow() || self.guest.exit_watch.has_exited() {
            CommandError::Gone
        } else {
            CommandError::Failed(Arc::new(error))
        }
    }
}

impl Deref for LiveGuest {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}
