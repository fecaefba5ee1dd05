//! Revokes a grant's minted values, and writes `secret.revoked` to the log only once that is true.
//! This module adds retries and records to the single attempts that `revoke` makes.

use std::mem;
use std::time::Duration;

use bellglass_audit::Event;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::pending::delay_after;
use crate::revoke::RevokeOutcome;
use crate::source::Fetcher;

/// The shortest wait before a failed revoke command runs again.
const FIRST_RETRY: Duration = Duration::from_secs(5);

/// The reason why a grant has ended.
#[derive(Clone)]
pub struct GrantEnd {
    pub reason: String,
    /// The host that the placeholder was on its way to, if a leak ended the grant.
    pub leaked_to: Option<String>,
}

impl GrantEnd {
    /// Returns the `secret.revoked` record for the grant with the number `grant`.
    pub fn event(self, secret: &str, grant: u64) -> Event {
        let reason = self.reason.into();
        let leaked_to = self.leaked_to.map(Into::into);
        Event::SecretRevoked { secret: secret.to_owned(), grant, reason, leaked_to }
    }
}

/// The progress in revoking the values of one grant, or of one secret's grants after a crash.
pub struct GrantRevoker {
    fetcher: Fetcher,
    secret: String,
    /// The numbers of the `secret.granted` records. After a crash it is unknown which of a secret's
    /// grants had which value, so they end together.
    grants: Vec<u64>,
    /// The files of the values whose revoke command has failed.
    failed: Vec<String>,
    /// Whether some value will not be revoked for this grant, so that the log must never say it is.
    has_unrevoked: bool,
}

impl GrantRevoker {
    /// Makes a revoker for `grants`, which must not be empty.
    pub fn new(fetcher: Fetcher, secret: String, grants: Vec<u64>) -> Self {
        Self { fetcher, secret, grants, failed: Vec::new(), has_unrevoked: false }
    }

    /// Makes one attempt to revoke the value in the file `name`, and records that attempt as
    /// `secret.retired`.
    pub async fn retire(&mut self, name: String, ending: Option<&GrantEnd>) {
        let error = match self.fetcher.revoke(&name).await {
            RevokeOutcome::Revoked => None,
            RevokeOutcome::Failed(error) => {
                self.failed.push(name);
                Some(format!("{error:#}"))
            }
            RevokeOutcome::InUse => {
                self.has_unrevoked = true;
                Some("another step still uses this value, and revokes it at its own end".into())
            }
            RevokeOutcome::GivenUp => {
                self.has_unrevoked = true;
                Some("the revoke command has failed for too long, and is no longer tried".into())
            }
        };
        // A leak must be on record even while `secret.revoked` cannot be.
        let leaked_to = ending.and_then(|ending| ending.leaked_to.as_ref());
        let error = error.map(|error| match leaked_to {
            Some(host) => format!("{error}; its placeholder was on its way to {host}").into(),
            None => error.into(),
        });
        let secret = self.secret.clone();
        let grant = self.grants[0];
        // A revocation goes on whether or not it can be recorded.
        let _ = self.fetcher.log.write(Event::SecretRetired { secret, grant, error });
    }

    /// Revokes the values in the files `names`, and retries failures until the sandbox stops. What
    /// is left then stays on the disk for the next user of the home.
    pub async fn finish(
        mut self,
        names: Vec<String>,
        ending: GrantEnd,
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
        if !self.has_unrevoked {
            let events = self.grants.iter().map(|grant| ending.clone().event(&self.secret, *grant));
            let _ = self.fetcher.log.write_all(events);
        }
    }
}
