//! Gets a secret's value from where the policy says.

use std::env;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use bellglass_audit::Log;
use bellglass_policy::{Delivery, Secret, Source};
use zeroize::Zeroizing;

use crate::pending::{self, Locked};
use crate::program::Program;
use crate::rate::Bucket;
use crate::redact::forms::SHORTEST;
use crate::redact::redactor::Redactor;
use crate::revoke::Outcome;
use crate::store::Store;
use crate::util::lock;
use crate::value::{LONGEST, Value};

/// A value that is in use. If it was minted and can be revoked, it is on the disk.
pub struct Fetched {
    pub value: Value,
    locked: Option<Locked>,
}

impl Fetched {
    /// Ends this use of the value, and returns the name of its file if it is to be revoked.
    pub fn release(self) -> Option<String> {
        self.locked.map(|locked| locked.name.clone())
    }
}

/// Fetches values for one sandbox.
#[derive(Clone)]
pub struct Supplier {
    pub log: Log,
    pub redactor: Redactor,
    pub mints: Arc<Mutex<Bucket>>,
}

impl Supplier {
    pub fn store(&self) -> Result<Store> {
        self.redactor.store().context("this sandbox has no place to keep secrets")
    }

    /// A mint must not be cancelled, or its value would never be revoked.
    pub async fn fetch(&self, secret: &Secret) -> Result<Fetched> {
        let mut bytes = Zeroizing::new(Vec::with_capacity(LONGEST + 1));
        match &secret.source {
            Source::Variable(name) => {
                let value = env::var_os(name)
                    .with_context(|| format!("the host's variable {name} is not set"))?;
                bytes.extend(value.into_vec());
            }
            Source::File(path) => {
                let read = File::open(path)
                    .and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes));
                read.with_context(|| format!("cannot read {}", path.display()))?;
            }
            Source::Command { mint, revoke, dir, .. } => {
                let program = |argv: &Vec<String>| Program { argv: argv.clone(), dir: dir.clone() };
                let (mint, revoke) = (program(mint), revoke.as_ref().map(program));
                // A cached token that was revoked during the first mint is replaced by the second.
                for _ in 0..2 {
                    if let Some(fetched) = self.mint(secret, &mint, revoke.as_ref()).await? {
                        return Ok(fetched);
                    }
                }
                bail!("its command keeps printing a value that has just been revoked");
            }
        }
        check(&bytes, secret.delivery)?;
        let value = Value::named(&secret.name, tidy(&bytes, secret.delivery));
        Ok(Fetched { value, locked: None })
    }

    /// Runs the revoke command once for a value that its step no longer needs.
    pub async fn revoke(&self, file_name: &str) -> Outcome {
        match self.store() {
            Ok(store) => store.revoke(file_name, &self.redactor).await,
            Err(error) => Outcome::Failed(error),
        }
    }

    /// Revokes a value that was never granted. It has no record in the log, and a failure is left
    /// to [`Store::finish_revocations`].
    pub async fn discard(&self, fetched: Fetched) {
        if let Some(name) = fetched.release() {
            self.revoke(&name).await;
        }
    }

    /// Returns `None` if the value that the command printed was revoked meanwhile.
    async fn mint(
        &self,
        secret: &Secret,
        mint: &Program,
        revoke: Option<&Program>,
    ) -> Result<Option<Fetched>> {
        let (store, began) = (self.store()?, Instant::now());
        lock(&self.mints).take(mint, began)?;
        if let Some(revoke) = revoke.cloned() {
            store.blocking(move |store| pending::check_room(store, &revoke)).await?;
        }
        let run = mint.run(None).await;
        let value = Value::named(&secret.name, tidy(&run.stdout, secret.delivery));
        // Whatever the command printed may be a live token, even if the command then failed.
        let mut locked = Ok(None);
        if let Some(revoke) = revoke.filter(|_| !value.expose().is_empty()) {
            locked = self.keep(&store, revoke, &value, began).await.map(Some);
        }
        store.report_stderr(run.stderr, &value, &self.redactor).await;
        let fetched = match locked? {
            Some(None) => return Ok(None),
            locked => Fetched { value, locked: locked.flatten() },
        };
        let verdict = run.result.context("its command");
        if let Err(error) = verdict.and_then(|()| check(&run.stdout, secret.delivery)) {
            self.discard(fetched).await;
            return Err(error);
        }
        Ok(Some(fetched))
    }

    /// Puts a minted value on the disk. One that cannot be put there is revoked at once.
    async fn keep(
        &self,
        store: &Store,
        revoke: &Program,
        value: &Value,
        began: Instant,
    ) -> Result<Option<Locked>> {
        let (log, program, kept) = (self.log.id(), revoke.clone(), value.clone());
        let added = store.blocking(move |it| pending::add(it, log, &program, &kept, began)).await;
        let Err(error) = added else { return added };
        let consequence = match store.run_revoke(revoke, value, &self.redactor).await {
            Ok(()) => "so it was revoked at once".to_owned(),
            Err(failure) => format!("and its revoke command failed too ({failure:#})"),
        };
        Err(error.context(format!("its value cannot be stored for revocation, {consequence}")))
    }
}

/// Refuses what cannot be redacted, or cannot be delivered in this way.
fn check(bytes: &[u8], delivery: Delivery) -> Result<()> {
    ensure!(bytes.len() <= LONGEST, "its value is over the limit of {LONGEST} bytes");
    let value = tidy(bytes, delivery);
    ensure!(
        value.len() >= SHORTEST,
        "its value is under {SHORTEST} bytes, too short to be redacted"
    );
    match delivery {
        Delivery::Placeholder => ensure!(
            !value.iter().any(u8::is_ascii_control),
            "its value has a line break or a control character, which no header can hold; \
             use deliver = \"file\""
        ),
        Delivery::Variable => {
            ensure!(!value.contains(&0), "its value has a NUL, which no variable can hold")
        }
        Delivery::File => {}
    }
    Ok(())
}

/// One line of text loses what an editor or `echo` put around it. A key file stays as it is.
fn tidy(bytes: &[u8], delivery: Delivery) -> &[u8] {
    let line = str::from_utf8(bytes)
        .map(|text| text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']));
    match line {
        Ok(line) if delivery == Delivery::Placeholder => line.trim().as_bytes(),
        Ok(line) if !line.contains('\n') => line.as_bytes(),
        _ => bytes,
    }
}
