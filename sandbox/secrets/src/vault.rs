//! A sandbox's secrets. Values stay here unless the policy says that a program needs one itself.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bellglass_audit::{Event, Log};
use bellglass_policy::{Delivery, Denial, Policy, Secret, Target};
use memchr::memmem;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, spawn_blocking};
use zeroize::Zeroizing;

use crate::grant::{Grant, PREFIX};
use crate::leases::{Lent, Loans};
use crate::pending;
use crate::redact::redactor::{MAX_VALUES, Redactor};
use crate::revoker::{Ending, Retirement};
use crate::source::{Fetched, Supplier};
use crate::store::Store;
use crate::util::lock;
use crate::value::Value;

/// Longer than any form of a placeholder.
const SEAM: usize = 128;

/// More would only be a way to multiply its size.
const MAX_IN_A_HEADER: usize = 4;

#[derive(Clone)]
pub struct Vault(Arc<Shared>);

struct Shared {
    policies: watch::Receiver<Arc<Policy>>,
    supplier: Supplier,
    grants: Mutex<Vec<Arc<Grant>>>,
    /// These mint, renew and revoke values.
    tasks: Mutex<JoinSet<()>>,
    /// The real values that the guest has been given, oldest first.
    given: Mutex<Vec<Value>>,
    /// This is locked while those values are saved, so that an older list never replaces a newer.
    saving: Mutex<()>,
    loans: Arc<tokio::sync::Mutex<Loans>>,
    is_closed: watch::Sender<bool>,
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

/// A value that was fetched for a step. If the step fails to start or is cancelled, it is revoked.
struct Unlent {
    vault: Vault,
    fetched: Option<Fetched>,
}

impl Drop for Unlent {
    fn drop(&mut self) {
        if let Some(fetched) = self.fetched.take() {
            let supplier = self.vault.0.supplier.clone();
            self.vault.spawn(async move { supplier.discard(fetched).await });
        }
    }
}

impl Vault {
    /// From here on, `log` is redacted.
    pub fn new(policies: watch::Receiver<Arc<Policy>>, log: Log, redactor: Redactor) -> Self {
        let (for_texts, for_names) = (redactor.clone(), redactor.clone());
        log.redact_with(Arc::new(move |text| for_texts.redact_record(text)));
        log.redact_names_with(Arc::new(move |name| for_names.redact_name(name)));
        Self(Arc::new(Shared {
            policies,
            supplier: Supplier { log, redactor, mints: Arc::default() },
            grants: Mutex::default(),
            tasks: Mutex::default(),
            given: Mutex::default(),
            saving: Mutex::default(),
            loans: Arc::default(),
            is_closed: watch::Sender::new(false),
        }))
    }

    /// Gives the vault its place on the disk, and the key for its marks. It must come before any
    /// secret is used: without a store, no mint command runs.
    pub fn set_store(&self, store: Store) {
        self.redactor().set_store(store);
    }

    fn log(&self) -> &Log {
        &self.0.supplier.log
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = lock(&self.0.tasks);
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }

    fn policy(&self) -> Arc<Policy> {
        self.0.policies.borrow().clone()
    }

    pub fn redactor(&self) -> &Redactor {
        &self.0.supplier.redactor
    }

    /// Whether the guest's memory may hold a real value.
    pub fn has_given_value(&self) -> bool {
        !lock(&self.0.given).is_empty()
    }

    /// Those values, which a copy of the guest would hold too.
    pub fn given_values(&self) -> Vec<Vec<u8>> {
        lock(&self.0.given).iter().map(|value| value.expose().to_vec()).collect()
    }

    /// The names of those values' secrets, in the same order.
    pub fn given_names(&self) -> Vec<String> {
        lock(&self.0.given).iter().map(|value| value.name().to_owned()).collect()
    }

    /// Takes on the values of the guest that this one is a copy of. Names may be missing.
    pub fn inherit(&self, values: &[Vec<u8>], names: &[String]) -> Result<()> {
        for (index, bytes) in values.iter().enumerate() {
            self.note_given(&Value::named(names.get(index).map_or("unnamed", |it| it), &**bytes));
        }
        if values.is_empty() { Ok(()) } else { self.save_given() }
    }

    /// Takes on the values that were given to a guest whose daemon died.
    pub fn restore_given(&self) -> Result<()> {
        let values = self.0.supplier.store()?.load_given(self.log().id())?;
        values.iter().for_each(|value| self.note_given(value));
        Ok(())
    }

    /// Ends the `grants` that a dead daemon left open in the log, once their minted values are
    /// revoked. Each is a record's number and a secret's name.
    pub fn end_grants(&self, grants: Vec<(u64, String)>, reason: &str) -> Result<()> {
        let (store, log) = (self.0.supplier.store()?, self.log().id());
        let mut by_secret = BTreeMap::<String, Vec<u64>>::new();
        for (grant, secret) in grants {
            by_secret.entry(secret).or_default().push(grant);
        }
        for (secret, grants) in by_secret {
            let (store, supplier) = (store.clone(), self.0.supplier.clone());
            let ending = Ending { reason: reason.to_owned(), leaked_to: None };
            let is_closed = self.0.is_closed.subscribe();
            self.spawn(async move {
                let name = secret.clone();
                let files = store.blocking(move |store| pending::used_by(store, log, &name)).await;
                // If the files cannot be listed, the log must not claim that their values are revoked.
                let Ok(files) = files else { return };
                Retirement::new(supplier, secret, grants).finish(files, ending, is_closed).await;
            });
        }
        Ok(())
    }

    /// Writes the given values to the store, for the daemon that may adopt this guest.
    fn save_given(&self) -> Result<()> {
        let Some(store) = self.redactor().store() else { return Ok(()) };
        let _turn = lock(&self.0.saving);
        let values = lock(&self.0.given).clone();
        let saved = store.save_given(self.log().id(), &values);
        saved.context("cannot store the secret's value, which must be redacted after a crash")
    }

    fn note_given(&self, value: &Value) {
        self.redactor().learn(value);
        let mut given = lock(&self.0.given);
        let count = given.len();
        given.retain(|known| known.expose() != value.expose());
        let is_new = given.len() == count;
        given.push(value.clone());
        let excess = given.len().saturating_sub(MAX_VALUES);
        given.drain(..excess);
        if is_new {
            self.redactor().note_given(&given);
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
        let mut all_unlent = Vec::new();
        for secret in &secrets {
            let unlent = self.fetch(secret).await;
            all_unlent
                .push(unlent.with_context(|| format!("cannot get the secret {}", secret.name))?);
        }
        let is_real = |secret: &Secret| secret.delivery != Delivery::Placeholder;
        if secrets.iter().copied().any(is_real) {
            let real = secrets.iter().zip(&all_unlent).filter(|(secret, _)| is_real(secret));
            real.flat_map(|(_, it)| &it.fetched).for_each(|it| self.note_given(&it.value));
            let vault = self.clone();
            spawn_blocking(move || vault.save_given()).await??;
        }
        let (command, mut step) = (record()?, Step::default());
        for (secret, unlent) in secrets.into_iter().zip(all_unlent).rev() {
            self.lend(secret, unlent, command, &mut step)?;
        }
        Ok(step)
    }

    /// Fetches in a task, so that a mint runs to its end even if the caller stops waiting.
    async fn fetch(&self, secret: &Secret) -> Result<Unlent> {
        let (vault, secret, (sender, receiver)) =
            (self.clone(), secret.clone(), oneshot::channel());
        self.spawn(async move {
            let fetched = vault.0.supplier.fetch(&secret).await;
            let _ = sender.send(fetched.map(|fetched| {
                vault.redactor().learn(&fetched.value);
                Unlent { vault, fetched: Some(fetched) }
            }));
        });
        receiver.await?
    }

    /// Brings the record and the redaction of the tenant's own secrets up to date.
    pub async fn review(&self) {
        self.review_loans().await;
    }

    pub async fn review_loans(&self) -> Lent {
        let mut loans = self.0.loans.clone().lock_owned().await;
        let (vault, policy) = (self.clone(), self.policy());
        if loans.is_empty() && policy.references().is_empty() {
            return Lent::new();
        }
        // A long value is slow to learn, and the tenant chooses it.
        let review = move || loans.review(&policy, vault.log(), vault.redactor());
        spawn_blocking(review).await.unwrap_or_default()
    }

    /// Ends every grant, waits for one attempt to revoke each minted value, and deletes the stored
    /// copy of the given values. The guest must have stopped.
    pub async fn close(&self) {
        self.0.is_closed.send_replace(true);
        self.0.loans.lock().await.close(self.log());
        loop {
            let grants = std::mem::take(&mut *lock(&self.0.grants));
            grants.iter().for_each(|grant| grant.revoke("its sandbox has stopped", None));
            // A mint that ends now leaves another task, which revokes its value.
            let mut tasks = std::mem::take(&mut *lock(&self.0.tasks));
            if tasks.is_empty() {
                break;
            }
            while tasks.join_next().await.is_some() {}
        }
        if let Some(store) = self.redactor().store().filter(|_| self.has_given_value()) {
            let log = self.log().id();
            // A file that stays is deleted by `Store::prune_given`.
            let _ = store.blocking(move |store| Ok(store.remove_given(log)?)).await;
        }
    }

    fn lend(
        &self,
        secret: &Secret,
        mut unlent: Unlent,
        command: u64,
        step: &mut Step,
    ) -> Result<()> {
        let id = self.log().write(Event::SecretGranted {
            secret: secret.name.clone(),
            command,
            delivery: secret.delivery.name().to_owned(),
            hosts: secret.hosts.iter().map(ToString::to_string).collect(),
        })?;
        let fetched = unlent.fetched.take().expect("a value is lent once");
        let value = fetched.value.clone();
        let grant = Arc::new(Grant::new(id, secret.clone(), value.clone(), self.log().clone()));
        let granted = match &grant.placeholder {
            Some(placeholder) => Granted::Placeholder(placeholder.clone()),
            None => Granted::Value { value, in_environment: secret.delivery == Delivery::Variable },
        };
        step.granted.push((secret.name.clone(), granted));
        step.grants.push(grant.clone());

        let mut grants = lock(&self.0.grants);
        grants.retain(|grant| !grant.is_revoked());
        grants.push(grant.clone());
        let (supplier, policies) = (self.0.supplier.clone(), self.0.policies.clone());
        let is_closed = self.0.is_closed.subscribe();
        self.spawn(async move { grant.maintain(fetched, supplier, policies, is_closed).await });
        Ok(())
    }

    /// Revokes each placeholder in `bytes`, unless they go over verified TLS to a host that it is
    /// `bound` to.
    pub fn watch(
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
    pub fn watch_stream(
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
    pub fn fill(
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
        let (policy, mut places) = (self.policy(), memmem::find_iter(text, PREFIX).peekable());
        if places.peek().is_none() || !policy.secrets.iter().any(is_for) {
            return Ok(None);
        }
        let (grants, mut filled, mut done) = (lock(&self.0.grants), Zeroizing::new(Vec::new()), 0);
        for (count, start) in places.enumerate() {
            let live = grants.iter().find_map(|grant| {
                let placeholder = grant
                    .placeholder
                    .as_ref()
                    .filter(|it| text[start..].starts_with(it.as_bytes()))?;
                let value = grant.value().filter(|_| grant.is_in_policy(&policy))?;
                Some((grant, placeholder.len(), value))
            });
            let Some((grant, len, value)) = live else {
                return Err(Denial(format!(
                    "the placeholder in the {header} header is not valid: its step has ended, or it \
                     was revoked. A new step that names the secret gets a new one"
                )));
            };
            // The policy may have taken a host or a header away since the grant.
            let current = policy.secret(&grant.secret.name).unwrap_or(&grant.secret);
            if !is_for(&grant.secret) || !is_for(current) {
                let Secret { name, headers, .. } = current;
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
