//! Runs the revoke command for a minted value that no step uses any more. `pending` keeps those
//! values on disk, and `revoker` records the attempts in the audit log.

use std::time::Duration;

use anyhow::{Error, Result};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::pending::{self, GIVE_UP_AFTER, LockOutcome, LockedFile};
use crate::program::Program;
use crate::redact::redactor::Redactor;
use crate::store::{NoticeKind, Store};
use crate::value::Value;

/// The most revocations that run at once, of those that were left behind.
const MAX_CONCURRENT: usize = 8;

/// The wait between checks whether another process has finished revoking a value.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The result of one attempt to revoke a value.
pub enum RevokeOutcome {
    Revoked,
    /// Another step has the same value, and revokes it at its own end.
    InUse,
    /// The value stays on the disk, to be tried again.
    Failed(Error),
    /// The revoke command has failed for too long, and is no longer tried.
    GivenUp,
}

impl Store {
    /// Revokes the values that a crash or a failed revoke command has left behind. If there are
    /// none, it costs one look into a folder.
    pub async fn finish_revocations(&self) {
        let names = self.blocking(pending::all).await.unwrap_or_else(|error| {
            let folder = self.0.folder();
            let text =
                format!("cannot list the pending revocations in {}: {error:#}", folder.display());
            self.report(NoticeKind::NotRevoked, "(any)", text);
            Vec::new()
        });
        let mut running = JoinSet::new();
        for name in names {
            if running.len() == MAX_CONCURRENT {
                running.join_next().await;
            }
            running.spawn(self.clone().finish_revocation(name));
        }
        running.join_all().await;
    }

    /// Revokes the value in the file `name`, if nobody uses it and a retry is due.
    async fn finish_revocation(self, name: String) {
        let file_name = name.clone();
        let due = self.blocking(move |store| match pending::acquire(store, &file_name)? {
            LockOutcome::Granted(locked) if locked.is_due()? => Ok(Some(locked)),
            _ => Ok(None),
        });
        match due.await {
            Ok(Some(locked)) => {
                if let Ok(Some(secret)) = self.attempt(locked, &Redactor::default()).await {
                    self.report(NoticeKind::Revoked, &secret, "it had been left behind".into());
                }
            }
            Ok(None) => {}
            Err(error) => self.report(NoticeKind::NotRevoked, &name, format!("{error:#}")),
        }
    }

    /// Revokes the value in the file `name`, unless another step uses it.
    pub(crate) async fn revoke(&self, name: &str, redactor: &Redactor) -> RevokeOutcome {
        loop {
            let name = name.to_owned();
            match self.blocking(move |store| pending::acquire(store, &name)).await {
                Ok(LockOutcome::Granted(locked)) => {
                    let attempt = self.attempt(locked, redactor).await;
                    return attempt.map_or_else(RevokeOutcome::Failed, |_| RevokeOutcome::Revoked);
                }
                Ok(LockOutcome::BeingRevoked) => sleep(POLL_INTERVAL).await,
                Ok(LockOutcome::Revoked) => return RevokeOutcome::Revoked,
                Ok(LockOutcome::InUse) => return RevokeOutcome::InUse,
                Ok(LockOutcome::GivenUp) => return RevokeOutcome::GivenUp,
                Err(error) => return RevokeOutcome::Failed(error),
            }
        }
    }

    /// Runs the revoke command of a locked file, and returns the secret's name unless the file was
    /// empty. A failure is reported to the operator.
    async fn attempt(&self, locked: LockedFile, redactor: &Redactor) -> Result<Option<String>> {
        let (request, locked) = self.blocking(|store| Ok((locked.open(store), locked))).await?;
        let (secret, result) = match request {
            Ok(None) => return self.blocking(|_| locked.remove()).await.map(|()| None),
            Ok(Some((program, value))) => {
                (value.name().to_owned(), self.run_revoke(&program, &value, redactor).await)
            }
            Err(error) => (locked.name.clone(), Err(error)),
        };
        let Err(error) = result else {
            return self.blocking(|_| locked.note_revoked()).await.map(|()| Some(secret));
        };
        let next = match self.blocking(|_| locked.note_failure()).await {
            Ok(Some(path)) => {
                let days = GIVE_UP_AFTER.as_secs() / (24 * 3600);
                format!("after {days} days it is given up, and kept as {}", path.display())
            }
            _ => "it will be tried again".to_owned(),
        };
        self.report(NoticeKind::NotRevoked, &secret, format!("{error:#}; {next}"));
        Err(error)
    }

    /// Runs `program` with `value` on its stdin, and passes its stderr to the operator.
    pub(crate) async fn run_revoke(
        &self,
        program: &Program,
        value: &Value,
        redactor: &Redactor,
    ) -> Result<()> {
        let run = program.run(Some(value.expose())).await;
        self.report_stderr(run.stderr, value, redactor).await;
        run.result
    }

    /// Passes a command's stderr to the operator, without `value` or any that `redactor` knows.
    pub(crate) async fn report_stderr(
        &self,
        mut text: Vec<u8>,
        value: &Value,
        redactor: &Redactor,
    ) {
        if text.trim_ascii().is_empty() {
            return;
        }
        let value = value.clone();
        let redactor = redactor.clone();
        let report = move |store: &Self| {
            Redactor::for_value(&value).redact(&mut text);
            redactor.redact(&mut text);
            let text = String::from_utf8_lossy(text.trim_ascii()).into_owned();
            store.report(NoticeKind::Stderr, value.name(), text);
            Ok(())
        };
        let _ = self.blocking(report).await;
    }
}
