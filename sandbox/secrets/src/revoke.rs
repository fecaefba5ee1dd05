//! Runs the revoke command for a minted value that no step uses any more.

use std::time::Duration;

use anyhow::{Error, Result};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::pending::{self, Access, GIVE_UP_AFTER, Locked};
use crate::program::Program;
use crate::redact::redactor::Redactor;
use crate::store::{NoticeKind, Store};
use crate::value::Value;

/// How many of the revocations that were left behind run at once.
const AT_ONCE: usize = 8;

/// How often to look whether another process has finished revoking a value.
const POLL: Duration = Duration::from_millis(100);

pub enum Outcome {
    Revoked,
    /// Another step has the same value, and revokes it at its own end.
    InUse,
    /// The value stays on the disk, to be tried again.
    Failed(Error),
    GivenUp,
}

impl Store {
    /// Revokes the values that a crash or a failed revoke command has left behind. If there are
    /// none, it costs one look into a folder.
    pub async fn finish_revocations(&self) {
        let names = self.blocking(pending::all).await.unwrap_or_else(|error| {
            let text = format!("cannot list those in {}: {error:#}", self.0.folder().display());
            self.report(NoticeKind::NotRevoked, "(any)", text);
            Vec::new()
        });
        let mut running = JoinSet::new();
        for name in names {
            if running.len() == AT_ONCE {
                running.join_next().await;
            }
            running.spawn(self.clone().finish_revocation(name));
        }
        running.join_all().await;
    }

    async fn finish_revocation(self, name: String) {
        let file_name = name.clone();
        let due = self.blocking(move |store| match pending::acquire(store, &file_name)? {
            Access::Granted(locked) if locked.is_due()? => Ok(Some(locked)),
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
    pub(crate) async fn revoke(&self, name: &str, redactor: &Redactor) -> Outcome {
        loop {
            let name = name.to_owned();
            match self.blocking(move |store| pending::acquire(store, &name)).await {
                Ok(Access::Granted(locked)) => {
                    let attempt = self.attempt(locked, redactor).await;
                    return attempt.map_or_else(Outcome::Failed, |_| Outcome::Revoked);
                }
                Ok(Access::BeingRevoked) => sleep(POLL).await,
                Ok(Access::Revoked) => return Outcome::Revoked,
                Ok(Access::InUse) => return Outcome::InUse,
                Ok(Access::GivenUp) => return Outcome::GivenUp,
                Err(error) => return Outcome::Failed(error),
            }
        }
    }

    /// Returns the secret's name, unless the file was empty. A failure is reported to the operator.
    async fn attempt(&self, locked: Locked, redactor: &Redactor) -> Result<Option<String>> {
        let (order, locked) = self.blocking(|store| Ok((locked.open(store), locked))).await?;
        let (secret, result) = match order {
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
        let (value, redactor) = (value.clone(), redactor.clone());
        let _ = self
            .blocking(move |store| {
                Redactor::of_one(&value).redact(&mut text);
                redactor.redact(&mut text);
                let text = String::from_utf8_lossy(text.trim_ascii()).into_owned();
                store.report(NoticeKind::Stderr, value.name(), text);
                Ok(())
            })
            .await;
    }
}
