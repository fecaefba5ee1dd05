//! One secret's loan to one step, from its start to the revocation of its last value.

use std::sync::Mutex;
use std::time::Duration;

use bellglass_audit::{Event, Log, hex};
use bellglass_policy::{Delivery, Secret, Source, Target};
use memchr::memmem::Finder;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::source::{self, Value};
use crate::redact::forms;
use crate::{Redactor, lock, random};

pub const PREFIX: &str = "bellglass-placeholder-";

/// Of a placeholder that is not renewed.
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

    /// Takes effect at once, whether or not it can be recorded.
    pub fn revoke(&self, reason: &str, leaked_to: Option<String>) {
        if lock(&self.lease).take().is_some() {
            let (secret, leaked_to) = (self.secret.name.clone(), leaked_to.map(Into::into));
            let _ = self.log.write(Event::SecretRevoked {
                secret,
                grant: self.id,
                reason: reason.into(),
                leaked_to,
            });
            self.revoked.notify_one();
        }
    }

    /// Renews it until it is revoked, and has each value that it was given revoked in its turn.
    pub async fn tend(&self, first: Value, redactor: &Redactor) {
        let mut values = vec![first];
        if self.placeholder.is_some() {
            self.keep_renewed(&mut values, redactor).await;
            self.revoke("it could not be renewed in time", None);
        } else {
            self.revoked.notified().await;
        }
        for value in &values {
            self.retire(value).await;
        }
    }

    /// Waits for `time`, unless it is revoked first. Nothing else is cut short by that: a value
    /// whose mint was would never be revoked.
    async fn lives_until(&self, time: Instant) -> bool {
        timeout_at(time, self.revoked.notified()).await.is_err()
    }

    /// Returns once it lapses or is revoked. `values` are those not yet retired, oldest first.
    async fn keep_renewed(&self, values: &mut Vec<Value>, redactor: &Redactor) {
        let mut fetched_at = Instant::now();
        loop {
            let Some((old, end)) = lock(&self.lease).clone() else { return };
            if !self.lives_until(end - GRACE).await {
                return;
            }
            let is_due = match self.secret.source {
                Source::Command { refresh, .. } => {
                    fetched_at.elapsed() + Duration::from_secs(1) >= refresh
                }
                _ => true,
            };
            let mut value = old.clone();
            if is_due {
                let Some(fetched) = self.fetch_before(end).await else { return };
                (value, fetched_at) = (fetched, Instant::now());
            }
            let new_value = value.expose() != old.expose();
            if new_value {
                redactor.learn(&value);
                values.push(value.clone());
            }
            let renewal = Event::SecretRenewed {
                secret: self.secret.name.clone(),
                grant: self.id,
                new_value,
            };
            if self.value().is_none() || self.log.write(renewal).is_err() {
                return;
            }
            lock(&self.lease)
                .iter_mut()
                .for_each(|lease| *lease = (value.clone(), Instant::now() + LIFE));
            if new_value {
                if !self.lives_until(Instant::now() + GRACE).await {
                    return;
                }
                self.retire(&old).await;
                values.remove(0);
            }
        }
    }

    async fn fetch_before(&self, end: Instant) -> Option<Value> {
        while Instant::now() < end {
            match source::fetch(&self.secret).await {
                Ok(value) => return Some(value),
                Err(_) if self.lives_until(end.min(Instant::now() + BETWEEN_TRIES)).await => {}
                Err(_) => break,
            }
        }
        None
    }

    async fn retire(&self, value: &Value) {
        if let Some(outcome) = source::revoke(&self.secret, value).await {
            let error = outcome.err().map(|error| format!("{error:#}").into());
            let _ = self.log.write(Event::SecretRetired {
                secret: self.secret.name.clone(),
                grant: self.id,
                error,
            });
        }
    }
}
