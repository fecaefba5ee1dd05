//! A tenant's own secrets, lent to the proxy for the headers of a sandbox's transforms.
//!
//! The keyring is asked anew for each request, so nobody need tell a sandbox of a change.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bellglass_audit::{Event, Log, Refused};
use bellglass_policy::{Denial, Policy, Reference};

use crate::redact::redactor::Redactor;
use crate::value::Value;

/// So many bytes of the values that were replaced or withdrawn are still redacted.
const REMEMBERED: usize = 8 << 10;

#[derive(Clone)]
pub struct Loan {
    /// The number of its `secret.granted` record.
    pub grant: u64,
    pub secret: String,
    pub value: Value,
    hosts: Vec<String>,
}

/// Each secret that the transforms name, or why it cannot be had.
pub type Lent = BTreeMap<Reference, Result<Loan, Denial>>;

#[derive(Default)]
pub struct Loans {
    current: BTreeMap<Reference, Loan>,
    /// Oldest first.
    former: VecDeque<Value>,
}

impl Loans {
    pub fn is_empty(&self) -> bool {
        self.current.is_empty()
    }

    /// Makes them those that `policy` names, with the values that they have now. It blocks.
    pub fn review(&mut self, policy: &Policy, log: &Log, redactor: &Redactor) -> Lent {
        let (before, mut lent) = (self.current.clone(), Lent::new());
        let named = policy.references();
        for (_, loan) in self.current.extract_if(.., |reference, _| !named.contains(reference)) {
            loan.end("no rule names it any more", log);
        }
        for reference in named {
            let loan = renew(self.current.remove(reference), reference, policy, log);
            self.current.extend(loan.iter().map(|loan| (reference.clone(), loan.clone())));
            lent.insert(reference.clone(), loan);
        }

        let has = |loans: &BTreeMap<_, Loan>, value: &Value| {
            loans.values().any(|loan| loan.value.expose() == value.expose())
        };
        let has_news = self.current.values().any(|loan| !has(&before, &loan.value));
        let values = before.into_values().map(|loan| loan.value);
        self.former.extend(values.filter(|value| !has(&self.current, value)));
        if has_news {
            while self.former.iter().map(|value| value.expose().len()).sum::<usize>() > REMEMBERED {
                self.former.pop_front();
            }
            redactor.learn_lent(self.current.values().map(|loan| &loan.value).chain(&self.former));
        }
        lent
    }

    pub fn close(&mut self, log: &Log) {
        let loans = mem::take(&mut self.current).into_values();
        loans.for_each(|loan| loan.end("its sandbox has stopped", log));
    }
}

impl Loan {
    fn end(self, reason: &str, log: &Log) {
        let (secret, grant, reason) = (self.secret, self.grant, reason.into());
        // It has ended whether or not that can be recorded.
        let _ = log.write(Event::SecretRevoked { secret, grant, reason, leaked_to: None });
    }
}

fn renew(
    old: Option<Loan>,
    reference: &Reference,
    policy: &Policy,
    log: &Log,
) -> Result<Loan, Denial> {
    let kept = match policy.keyring.find(reference) {
        Ok(Some(kept)) => Ok(kept),
        Ok(None) => Err(format!("the project's secret {reference} has been deleted")),
        Err(error) => Err(format!("the project's secret {reference} cannot be read: {error}")),
    };
    let kept = match kept {
        Ok(kept) => kept,
        Err(why) => {
            old.into_iter().for_each(|old| old.end(&why, log));
            return Err(Denial(format!("{why}, and a rule for this host needs it")));
        }
    };
    let (secret, value) = (kept.name.clone(), Value::named(&kept.name, kept.value));
    let naming = policy.transforms().iter().filter(|it| it.references().any(|it| it == reference));
    let hosts = Vec::from_iter(naming.map(|transform| transform.hosts.to_string()));
    let record = |event| log.write(event).map_err(|refusal: Refused| Denial(refusal.to_string()));
    let grant = match old {
        Some(old) if old.hosts == hosts => {
            if old.value.expose() != value.expose() {
                let (secret, grant) = (old.secret, old.grant);
                record(Event::SecretRenewed { secret, grant, new_value: true })?;
            }
            old.grant
        }
        old => {
            old.into_iter().for_each(|old| old.end("its hosts have changed", log));
            let (secret, delivery, hosts) = (secret.clone(), "rule".to_owned(), hosts.clone());
            record(Event::SecretGranted { secret, command: 0, delivery, hosts })?
        }
    };
    Ok(Loan { grant, secret, value, hosts })
}
