//! A sandbox's secrets. Values stay here unless the policy says that a program needs one itself.

mod grant;
mod loans;
mod source;

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bellglass_audit::{Event, Log};
use bellglass_policy::{Delivery, Denial, Policy, Secret, Target};
use memchr::memmem;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use zeroize::Zeroizing;

use self::grant::{Grant, PREFIX};
pub use self::loans::Lent;
use self::loans::Loans;
pub use self::source::Value;
use crate::redact::MAX_VALUES;
use crate::{Redactor, lock};

/// Longer than any form of a placeholder.
const SEAM: usize = 128;

/// More would only be a way to multiply its size.
const MAX_IN_A_HEADER: usize = 4;

#[derive(Clone)]
pub struct Vault(Arc<Shared>);

struct Shared {
    policies: watch::Receiver<Arc<Policy>>,
    log: Log,
    redactor: Redactor,
    grants: Mutex<Vec<Arc<Grant>>>,
    /// One for each grant.
    tasks: Mutex<JoinSet<()>>,
    /// The real values that the guest has been given, oldest first.
    given: Mutex<Vec<Value>>,
    loans: Arc<tokio::sync::Mutex<Loans>>,
}

/// What a step gets for a secret.
#[derive(Debug)]
pub enum Granted {
    Placeholder(String),
    Value { value: Value, in_environment: bool },
}

/// Dropping it revokes what the step was granted.
#[derive(Default)]
pub struct Step {
    pub granted: Vec<(String, Granted)>,
    grants: Vec<Arc<Grant>>,
}

impl Drop for Step {
    fn drop(&mut self) {
        self.grants.iter().for_each(|grant| grant.revoke("its step has ended", None));
    }
}

/// Values that were fetched for a step. If that fails or is cancelled, they are revoked.
struct Unlent<'a> {
    vault: &'a Vault,
    values: Vec<(Secret, Value)>,
}

impl Drop for Unlent<'_> {
    fn drop(&mut self) {
        for (secret, value) in self.values.drain(..) {
            // They were never granted, so there is no record to which an error could belong.
            lock(&self.vault.0.tasks)
                .spawn(async move { drop(source::revoke(&secret, &value).await) });
        }
    }
}

impl Vault {
    pub(crate) fn new(
        policies: watch::Receiver<Arc<Policy>>,
        log: Log,
        redactor: Redactor,
    ) -> Self {
        let (grants, tasks, given, loans) = Default::default();
        Self(Arc::new(Shared { policies, log, redactor, grants, tasks, given, loans }))
    }

    fn policy(&self) -> Arc<Policy> {
        self.0.policies.borrow().clone()
    }

    pub fn redactor(&self) -> &Redactor {
        &self.0.redactor
    }

    /// Whether the guest's memory may hold a real value.
    pub fn has_given_value(&self) -> bool {
        !lock(&self.0.given).is_empty()
    }

    /// Those values, which a copy of the guest would hold too.
    pub fn given_values(&self) -> Vec<Vec<u8>> {
        lock(&self.0.given).iter().map(|value| value.expose().to_vec()).collect()
    }

    /// For a guest that is a copy of one that was given `values`.
    pub fn inherit(&self, values: &[Vec<u8>]) {
        for value in values.iter().cloned().map(Value::new) {
            self.0.redactor.learn(&value);
            self.note_given(&value);
        }
    }

    fn note_given(&self, value: &Value) {
        let mut given = lock(&self.0.given);
        let count = given.len();
        given.retain(|known| known.expose() != value.expose());
        let is_new = given.len() == count;
        given.push(value.clone());
        let excess = given.len().saturating_sub(MAX_VALUES);
        given.drain(..excess);
        if is_new {
            self.0.redactor.note_given(&given);
        }
    }

    /// Fetches the named secrets' values. Only then is `record` called, which puts the step's
    /// command on record and returns its number, so that a value among its arguments is redacted.
    pub async fn grant(
        &self,
        names: &[String],
        record: impl FnOnce() -> Result<u64>,
    ) -> Result<Step> {
        self.review().await;
        let policy = self.policy();
        let mut secrets: Vec<_> =
            names.iter().map(|name| policy.secret(name)).collect::<Result<_>>()?;
        secrets.sort_by_key(|secret| &secret.name);
        secrets.dedup();
        let (mut unlent, mut step) = (Unlent { vault: self, values: Vec::new() }, Step::default());
        for secret in secrets {
            let value = source::fetch(secret).await;
            let value = value.with_context(|| format!("cannot get the secret {}", secret.name))?;
            self.0.redactor.learn(&value);
            unlent.values.push((secret.clone(), value));
        }
        let command = record()?;
        while let Some((secret, value)) = unlent.values.last() {
            self.lend(secret, value, command, &mut step)?;
            unlent.values.pop();
        }
        Ok(step)
    }

    /// Brings the record and the redaction of the tenant's own secrets up to date.
    pub async fn review(&self) {
        self.review_loans().await;
    }

    pub(crate) async fn review_loans(&self) -> Lent {
        let mut loans = self.0.loans.clone().lock_owned().await;
        let (vault, policy) = (self.clone(), self.policy());
        if loans.is_empty() && policy.references().is_empty() {
            return Lent::new();
        }
        // A long value is slow to learn, and the tenant chooses it.
        let review = move || loans.review(&policy, &vault.0.log, &vault.0.redactor);
        spawn_blocking(review).await.unwrap_or_default()
    }

    /// Revokes every grant, and waits for the commands that revoke minted values.
    pub async fn close(&self) {
        let grants = std::mem::take(&mut *lock(&self.0.grants));
        grants.iter().for_each(|grant| grant.revoke("its sandbox has stopped", None));
        self.0.loans.lock().await.close(&self.0.log);
        let mut tasks = std::mem::take(&mut *lock(&self.0.tasks));
        while tasks.join_next().await.is_some() {}
    }

    fn lend(&self, secret: &Secret, value: &Value, command: u64, step: &mut Step) -> Result<()> {
        let Shared { log, redactor, grants, tasks, .. } = &*self.0;
        let id = log.write(Event::SecretGranted {
            secret: secret.name.clone(),
            command,
            delivery: secret.delivery.name().to_owned(),
            hosts: secret.hosts.iter().map(ToString::to_string).collect(),
        })?;
        let grant = Arc::new(Grant::new(id, secret.clone(), value.clone(), log.clone()));
        let granted = grant.placeholder.clone().map_or_else(
            || {
                self.note_given(value);
                Granted::Value {
                    value: value.clone(),
                    in_environment: secret.delivery == Delivery::Variable,
                }
            },
            Granted::Placeholder,
        );
        step.granted.push((secret.name.clone(), granted));
        step.grants.push(grant.clone());

        let (mut grants, mut tasks) = (lock(grants), lock(tasks));
        grants.retain(|grant| !grant.is_revoked());
        grants.push(grant.clone());
        while tasks.try_join_next().is_some() {}
        let (value, redactor) = (value.clone(), redactor.clone());
        tasks.spawn(async move { grant.tend(value, &redactor).await });
        Ok(())
    }

    /// Revokes each placeholder in `bytes`, unless they go over verified TLS to a host that it is
    /// `bound` to.
    pub(crate) fn watch(
        &self,
        bytes: &[u8],
        bound: Option<&Target>,
        to: impl Display,
    ) -> Result<(), Denial> {
        let mut leaked = Vec::new();
        for grant in lock(&self.0.grants).iter().filter(|grant| !grant.is_revoked()) {
            if !bound.is_some_and(|target| grant.is_bound_to(target)) && grant.is_in(bytes) {
                grant
                    .revoke("its placeholder was on its way to another host", Some(to.to_string()));
                leaked.push(grant.secret.name.clone());
            }
        }
        if leaked.is_empty() {
            return Ok(());
        }
        Err(Denial(format!(
            "the placeholder for {} was on its way to {to}, where it may not go, and is now revoked. \
             It is only for HTTPS to its own hosts",
            leaked.join(" and ")
        )))
    }

    /// The same for a stream. `seam` carries the end of one part over to the next.
    pub(crate) fn watch_stream(
        &self,
        seam: &mut Vec<u8>,
        bytes: &[u8],
        bound: Option<&Target>,
        to: &Target,
    ) -> Result<(), Denial> {
        seam.extend(&bytes[..bytes.len().min(SEAM)]);
        self.watch(seam, bound, to).and_then(|()| self.watch(bytes, bound, to))?;
        if bytes.len() > SEAM {
            *seam = bytes[bytes.len() - SEAM..].to_vec();
        }
        seam.drain(..seam.len().saturating_sub(SEAM));
        Ok(())
    }

    /// `text` with values in place of its placeholders, if it has any and `header` may hold them.
    pub(crate) fn fill(
        &self,
        text: &[u8],
        target: &Target,
        header: &str,
        connection: u64,
        uses: &mut Vec<Event>,
    ) -> Result<Option<Zeroizing<Vec<u8>>>, Denial> {
        let is_for = |secret: &Secret| {
            secret.headers.iter().any(|it| it == header)
                && secret.hosts.iter().any(|it| it.matches(target))
        };
        let mut places = memmem::find_iter(text, PREFIX).peekable();
        if places.peek().is_none() || !self.policy().secrets.iter().any(is_for) {
            return Ok(None);
        }
        let (grants, mut filled, mut done) = (lock(&self.0.grants), Zeroizing::new(Vec::new()), 0);
        for (count, start) in places.enumerate() {
            let live = grants.iter().find_map(|grant| {
                let placeholder = grant
                    .placeholder
                    .as_ref()
                    .filter(|it| text[start..].starts_with(it.as_bytes()))?;
                Some((grant, placeholder.len(), grant.value()?))
            });
            let Some((grant, len, value)) = live else {
                return Err(Denial(format!(
                    "the placeholder in the {header} header is not valid: its step has ended, or it \
                     was revoked. A new step that names the secret gets a new one"
                )));
            };
            if !is_for(&grant.secret) {
                let Secret { name, headers, .. } = &grant.secret;
                return Err(Denial(format!(
                    "the placeholder for {name} is not for this header; put it in {}",
                    headers.join(" or ")
                )));
            }
            if count == MAX_IN_A_HEADER {
                return Err(Denial(format!(
                    "a header may hold at most {MAX_IN_A_HEADER} placeholders"
                )));
            }
            filled.extend(text[done..start].iter().chain(value.expose()));
            done = start + len;
            let (secret, host) = (grant.secret.name.clone(), target.host.to_string().into());
            uses.push(Event::SecretUsed {
                secret,
                grant: grant.id,
                connection,
                host,
                header: header.to_owned(),
            });
        }
        filled.extend(&text[done..]);
        Ok(Some(filled))
    }
}
