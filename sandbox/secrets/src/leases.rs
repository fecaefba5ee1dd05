//! A tenant's own secrets, which are leased to the proxy for the headers that a sandbox's
//! transforms set. They never reach the guest.
//!
//! The keyring is asked anew for each request, so nobody need tell a sandbox of a change.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bellglass_audit::{Event, Log, Refused};
use bellglass_policy::{Denial, Policy, Reference};

use crate::redact::redactor::Redactor;
use crate::value::Value;

/// This many bytes of the values that were replaced or withdrawn are still redacted.
const MAX_FORMER_BYTES: usize = 8 << 10;

/// One of a tenant's secrets, as the proxy may use it at present.
#[derive(Clone)]
pub struct SecretLease {
    /// The number of its `secret.granted` record.
    pub grant: u64,
    /// The secret's name.
    pub secret: String,
    pub value: Value,
    /// The hosts of the transforms that name the secret. A change of them ends the lease.
    hosts: Vec<String>,
}

/// The lease for each secret that the transforms name, or the reason why there is none.
pub type LeaseMap = BTreeMap<Reference, Result<SecretLease, Denial>>;

/// All of one sandbox's leases.
#[derive(Default)]
pub struct SecretLeases {
    current: BTreeMap<Reference, SecretLease>,
    /// The values that were replaced or withdrawn, oldest first.
    former: VecDeque<Value>,
}

impl SecretLeases {
    /// Returns whether no secret is leased.
    pub fn is_empty(&self) -> bool {
        self.current.is_empty()
    }

    /// Updates the leases to the secrets that `policy` names, with the values that those have now,
    /// and teaches new values to `redactor`. This call blocks.
    pub fn review(&mut self, policy: &Policy, log: &Log, redactor: &Redactor) -> LeaseMap {
        let before = self.current.clone();
        let mut lease_map = LeaseMap::new();
        let named = policy.references();
        for (_, lease) in self.current.extract_if(.., |reference, _| !named.contains(reference)) {
            lease.end("no rule names it any more", log);
        }
        for reference in named {
            let lease = renew(self.current.remove(reference), reference, policy, log);
            if let Ok(lease) = &lease {
                self.current.insert(reference.clone(), lease.clone());
            }
            lease_map.insert(reference.clone(), lease);
        }

        let contains = |leases: &BTreeMap<_, SecretLease>, value: &Value| {
            leases.values().any(|lease| lease.value.expose() == value.expose())
        };
        let has_new_value = self.current.values().any(|lease| !contains(&before, &lease.value));
        let values = before.into_values().map(|lease| lease.value);
        self.former.extend(values.filter(|value| !contains(&self.current, value)));
        if has_new_value {
            while self.former.iter().map(|value| value.expose().len()).sum::<usize>()
                > MAX_FORMER_BYTES
            {
                self.former.pop_front();
            }
            redactor
                .learn_leased(self.current.values().map(|lease| &lease.value).chain(&self.former));
        }
        lease_map
    }

    /// Ends every lease, because the sandbox has stopped.
    pub fn close(&mut self, log: &Log) {
        for lease in mem::take(&mut self.current).into_values() {
            lease.end("its sandbox has stopped", log);
        }
    }
}

impl SecretLease {
    /// Records the end of the lease.
    fn end(self, reason: &str, log: &Log) {
        let Self { secret, grant, .. } = self;
        let reason = reason.into();
        // The lease has ended whether or not that can be recorded.
        let _ = log.write(Event::SecretRevoked { secret, grant, reason, leaked_to: None });
    }
}

/// Reads one secret from the keyring, and continues the `old` lease or starts a new one.
fn renew(
    old: Option<SecretLease>,
    reference: &Reference,
    policy: &Policy,
    log: &Log,
) -> Result<SecretLease, Denial> {
    let stored = match policy.keyring.find(reference) {
        Ok(Some(stored)) => Ok(stored),
        Ok(None) => Err(format!("the project's secret {reference} has been deleted")),
        Err(error) => Err(format!("the project's secret {reference} cannot be read: {error}")),
    };
    let stored = match stored {
        Ok(stored) => stored,
        Err(why) => {
            if let Some(old) = old {
                old.end(&why, log);
            }
            return Err(Denial(format!("{why}, and a rule for this host needs it")));
        }
    };
    let secret = stored.name.clone();
    let value = Value::named(&stored.name, stored.value);
    let hosts: Vec<String> = policy
        .transforms()
        .iter()
        .filter(|transform| transform.references().any(|named| named == reference))
        .map(|transform| transform.hosts.to_string())
        .collect();
    let record = |event| log.write(event).map_err(|refusal: Refused| Denial(refusal.to_string()));
    let grant = match old {
        Some(old) if old.hosts == hosts => {
            if old.value.expose() != value.expose() {
                record(Event::SecretRenewed {
                    secret: old.secret,
                    grant: old.grant,
                    new_value: true,
                })?;
            }
            old.grant
        }
        old => {
            if let Some(old) = old {
                old.end("its hosts have changed", log);
            }
            record(Event::SecretGranted {
                secret: secret.clone(),
                command: 0,
                delivery: "rule".to_owned(),
                hosts: hosts.clone(),
            })?
        }
    };
    Ok(SecretLease { grant, secret, value, hosts })
}
