//! One secret's grant to one step, from its start to the revocation of its last value.

use std::future::pending;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use bellglass_audit::{Event, Log, hex};
use bellglass_policy::{Delivery, Policy, Secret, Source, Target};
use memchr::memmem::Finder;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use crate::program::TIME_LIMIT;
use crate::rate::MintRateExceeded;
use crate::redact::forms;
use crate::revoker::{Ending, Retirement};
use crate::source::{Fetched, Supplier};
use crate::util::{lock, random};
use crate::value::Value;

pub const PREFIX: &str = "bellglass-placeholder-";

/// How long a placeholder lives if it is not renewed.
const LIFE: Duration = Duration::from_secs(60);

/// It is renewed this long before its end. The value that a renewal replaces lasts as long, for
/// the requests that are under way.
const GRACE: Duration = Duration::from_secs(15);

const BETWEEN_TRIES: Duration = Duration::from_secs(5);

pub struct Grant {
    /// The number of its `secret.granted` record.
    pub id: u64,
    pub secret: Secret,
    /// It stays the same, since a running program's environment does.
    pub placeholder: Option<String>,
    /// Each form of the placeholder's random part.
    traces: Vec<Finder<'static>>,
    /// `None` once it is revoked.
    lease: Mutex<Option<(Value, Instant)>>,
    revoked: Notify,
    ending: OnceLock<Ending>,
    log: Log,
}

impl Grant {
    pub fn new(id: u64, secret: Secret, value: Value, log: Log) -> Self {
        let token = (secret.delivery == Delivery::Placeholder).then(|| hex(&random::<16>()));
        let traces = token
            .iter()
            .flat_map(|it| forms::of(it.as_bytes()).into_iter().chain([it.to_uppercase().into()]));
        Self {
            traces: traces.map(|form| Finder::new(&form).into_owned()).collect(),
            placeholder: token.map(|token| format!("{PREFIX}{token}")),
            lease: Mutex::new(Some((value, Instant::now() + LIFE))),
            revoked: Notify::new(),
            ending: OnceLock::new(),
            id,
            secret,
            log,
        }
    }

    /// What the placeholder stands for, while it lives.
    pub fn value(&self) -> Option<Value> {
        lock(&self.lease).clone().filter(|(_, end)| Instant::now() < *end).map(|(value, _)| value)
    }

    pub fn is_bound_to(&self, target: &Target) -> bool {
        self.secret.hosts.iter().any(|endpoint| endpoint.matches(target))
    }

    pub fn is_revoked(&self) -> bool {
        lock(&self.lease).is_none()
    }

    pub fn is_in(&self, bytes: &[u8]) -> bool {
        self.traces.iter().any(|trace| trace.find(bytes).is_some())
    }

    /// Ends the grant at once. If its values have a revoke command, [`Grant::maintain`] records the
    /// end once that has succeeded.
    pub fn revoke(&self, reason: &str, leaked_to: Option<String>) {
        if lock(&self.lease).take().is_none() {
            return;
        }
        let ending = Ending { reason: reason.to_owned(), leaked_to };
        if matches!(self.secret.source, Source::Command { revoke: Some(_), .. }) {
            self.ending.get_or_init(|| ending);
        } else {
            let _ = self.log.write(ending.event(&self.secret.name, self.id));
        }
        self.revoked.notify_one();
    }

    /// Whether `policy` still has this secret, from the same source.
    pub fn is_in_policy(&self, policy: &Policy) -> bool {
        let Secret { name, source, .. } = &self.secret;
        policy.secrets.iter().any(|secret| secret.name == *name && secret.source == *source)
    }

    /// Renews the grant until it ends, and revokes each value that it has had.
    pub async fn maintain(
        &self,
        first: Fetched,
        supplier: Supplier,
        mut policies: watch::Receiver<Arc<Policy>>,
        is_closed: watch::Receiver<bool>,
    ) {
        let mut retirement =
            Retirement::new(supplier.clone(), self.secret.name.clone(), vec![self.id]);
        let mut values = vec![first];
        if self.placeholder.is_some() {
            let withdrawal = async {
                if policies.wait_for(|policy| !self.is_in_policy(policy)).await.is_ok() {
                    self.revoke("the policy no longer has it", None);
                }
                pending().await
            };
            tokio::select! {
                () = self.keep_renewed(&mut values, &supplier, &mut retirement) => {}
                () = withdrawal => {}
            }
            self.revoke("it could not be renewed in time", None);
        } else {
            self.revoked.notified().await;
        }
        if let Some(ending) = self.ending.get().cloned() {
            let names = values.into_iter().filter_map(Fetched::release).collect();
            retirement.finish(names, ending, is_closed).await;
        }
    }

    /// Waits for `time`, and returns false if the grant ends first. The end cuts nothing else short,
    /// since a value whose mint was cancelled would never be revoked.
    async fn lives_until(&self, time: Instant) -> bool {
        timeout_at(time, self.revoked.notified()).await.is_err()
    }

    /// Returns once the grant lapses or ends. `values` are those still in use, oldest first.
    async fn keep_renewed(
        &self,
        values: &mut Vec<Fetched>,
        supplier: &Supplier,
        retirement: &mut Retirement,
    ) {
        let mut fetched_at = Instant::now();
        loop {
            let Some((mut value, end)) = lock(&self.lease).clone() else { return };
            if !self.lives_until(end - GRACE).await {
                return;
            }
            let is_due = match self.secret.source {
                Source::Command { refresh, .. } => {
                    fetched_at.elapsed() + Duration::from_secs(1) >= refresh
                }
                _ => true,
            };
            let mut new_value = false;
            match if is_due { self.fetch_before(end, supplier).await } else { Renewal::Same } {
                Renewal::Fetched(fetched) => {
                    fetched_at = Instant::now();
                    new_value = fetched.value.expose() != value.expose();
                    if new_value {
                        value = fetched.value.clone();
                        supplier.redactor.learn(&value);
                        values.push(fetched);
                    }
                }
                Renewal::Same => {}
                Renewal::Failed => return,
            }
            let secret = self.secret.name.clone();
            let renewal = Event::SecretRenewed { secret, grant: self.id, new_value };
            if self.value().is_none() || self.log.write(renewal).is_err() {
                return;
            }
            if let Some(lease) = &mut *lock(&self.lease) {
                *lease = (value, Instant::now() + LIFE);
            }
            if new_value {
                if !self.lives_until(Instant::now() + GRACE).await {
                    return;
                }
                if let Some(name) = values.remove(0).release() {
                    retirement.retire(name, None).await;
                }
            }
        }
    }

    /// Tries the source until `end`. A mint that begins before then has its whole time.
    async fn fetch_before(&self, end: Instant, supplier: &Supplier) -> Renewal {
        while Instant::now() < end {
            if matches!(self.secret.source, Source::Command { .. }) {
                self.set_end(Instant::now() + TIME_LIMIT + BETWEEN_TRIES);
            }
            match supplier.fetch(&self.secret).await {
                Ok(fetched) => return Renewal::Fetched(fetched),
                // Other steps have used up the mints, which must not end this one.
                Err(error) if error.is::<MintRateExceeded>() => return Renewal::Same,
                Err(_) => self.set_end(end),
            }
            if !self.lives_until(end.min(Instant::now() + BETWEEN_TRIES)).await {
                break;
            }
        }
        Renewal::Failed
    }

    fn set_end(&self, new_end: Instant) {
        if let Some((_, end)) = &mut *lock(&self.lease) {
            *end = new_end;
        }
    }
}

enum Renewal {
    Fetched(Fetched),
    /// The present value is used until the next renewal.
    Same,
    Failed,
}
