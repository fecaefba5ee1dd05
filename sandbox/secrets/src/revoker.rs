//! Revokes a grant's minted values, and says so in the log only once that is true.

use std::mem;
use std::time::Duration;

use bellglass_audit::Event;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::pending::delay_after;
use crate::revoke::Outcome;
use crate::source::Supplier;

/// The shortest wait before a failed revoke command runs again.
const FIRST_RETRY: Duration = Duration::from_secs(5);

/// Why a grant has ended.
#[derive(Clone)]
pub struct Ending {
    pub reason: String,
    /// Where its placeholder was on its way to.
    pub leaked_to: Option<String>,
}

impl Ending {
    pub fn event(self, secret: &str, grant: u64) -> Event {
        let (reason, leaked_to) = (self.reason.into(), self.leaked_to.map(Into::into));
        Event::SecretRevoked { secret: secret.to_owned(), grant, reason, leaked_to }
    }
}

pub struct Retirement {
    supplier: Supplier,
    secret: String,
    /// The numbers of the `secret.granted` records. After a crash it is unknown which of a secret's
    /// grants had which value, so they end together.
    grants: Vec<u64>,
    /// The files of the values whose revoke command has failed.
    failed: Vec<String>,
    /// Whether some value will not be revoked for this grant, so that the log must never say it is.
    has_left_some: bool,
}

impl Retirement {
    pub fn new(supplier: Supplier, secret: String, grants: Vec<u64>) -> Self {
        Self { supplier, secret, grants, failed: Vec::new(), has_left_some: false }
    }

    /// Makes one attempt to revoke the value in the file `name`, and records it.
    pub async fn retire(&mut self, name: String, ending: Option<&Ending>) {
        let error = match self.supplier.revoke(&name).await {
            Outcome::Revoked => None,
            Outcome::Failed(error) => {
                self.failed.push(name);
                Some(format!("{error:#}"))
            }
            Outcome::InUse => {
                self.has_left_some = true;
                Some("another step still uses this value, and revokes it at its own end".into())
            }
            Outcome::GivenUp => {
                self.has_left_some = true;
                Some("the revoke command has failed for too long, and is no longer tried".into())
            }
        };
        // A leak must be on record even while `secret.revoked` cannot be.
        let error = error.map(|error| match ending.and_then(|it| it.leaked_to.as_ref()) {
            Some(host) => format!("{error}; its placeholder was on its way to {host}").into(),
            None => error.into(),
        });
        let (secret, grant) = (self.secret.clone(), self.grants[0]);
        // A revocation goes on whether or not it can be recorded.
        let _ = self.supplier.log.write(Event::SecretRetired { secret, grant, error });
    }

    /// Revokes the values in the files `names`, and retries failures until the sandbox stops. What
    /// is left then stays on the disk for the next user of the home.
    pub async fn finish(
        mut self,
        names: Vec<String>,
        ending: Ending,
        mut is_closed: watch::Receiver<bool>,
    ) {
        let mut names = [mem::take(&mut self.failed), names].concat();
        for round in 1.. {
            for name in names {
                self.retire(name, Some(&ending)).await;
            }
            names = mem::take(&mut self.failed);
            if names.is_empty() {
                break;
            }
            let delay = delay_after(round).max(FIRST_RETRY);
            if timeout(delay, is_closed.wait_for(|is_closed| *is_closed)).await.is_ok() {
                return;
            }
        }
        if !self.has_left_some {
            let events = self.grants.iter().map(|grant| ending.clone().event(&self.secret, *grant));
            let _ = self.supplier.log.write_all(events);
        }
    }
}
