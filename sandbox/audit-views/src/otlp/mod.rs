//! Sends records to a collector as OTLP/HTTP logs, in the JSON encoding: in batches, which are sent
//! again after a transient failure, and divided if the collector will not take them whole.

mod collector;
mod encoding;
mod request;

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;
use std::{mem, thread};

use anyhow::Result;
use bellglass_audit::SandboxId;

pub use self::collector::Collector;
use self::request::{Failure, FailureKind, Receipt};
use crate::{Entry, Visitor};

// A batch stays within both, unless one record alone is larger. With its envelope it is then under
// 1 MiB, which is nginx's default limit.
const BATCH_RECORDS: usize = 512;
const BATCH_BYTES: usize = 1_000_000;

const FIRST_WAIT: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

/// How often a batch is sent again after a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    /// The batch is sent again up to this many times, and only after a transient failure.
    Retries(u32),
    /// The batch is sent again until the collector answers, even if it cannot be reached for a
    /// lasting reason.
    Endless,
}

/// The error when an export has failed, and the records from `resume_from` on may not have arrived.
#[derive(Debug)]
pub struct Undelivered {
    pub resume_from: u64,
}

impl std::fmt::Display for Undelivered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "cannot send record {0} and those after it (resume with --from {0})",
            self.resume_from
        )
    }
}

/// The counts of the records that a collector has accepted and rejected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    pub accepted: u64,
    pub rejected: u64,
}

/// A [`Visitor`] that sends its entries to a collector. After an [`Undelivered`], it has dropped
/// the failed batch.
pub struct Exporter<'a> {
    collector: Collector,
    retry_policy: RetryPolicy,
    /// This is told of retries, and of what the collector rejects.
    warn: &'a dyn Fn(&str),
    sandbox: Option<SandboxId>,
    /// Each record's number and JSON.
    batch: Vec<(u64, String)>,
    batch_bytes: usize,
    /// The limit on `batch_bytes`, which shrinks when the collector finds a batch too large.
    most_bytes: usize,
    /// The number of the first record to send. Earlier records are skipped.
    pub from: u64,
    pub delivery: Delivery,
}

impl<'a> Exporter<'a> {
    /// Makes an exporter that sends every record from the first.
    pub fn new(collector: Collector, retry_policy: RetryPolicy, warn: &'a dyn Fn(&str)) -> Self {
        Self {
            collector,
            retry_policy,
            warn,
            sandbox: None,
            batch: Vec::new(),
            batch_bytes: 0,
            most_bytes: BATCH_BYTES,
            from: 0,
            delivery: Delivery::default(),
        }
    }

    /// Sends some records, and adds what is rejected to `total`. If the collector refuses the
    /// request for its size or its data, each half is sent alone, so only a bad record is lost.
    fn send(&mut self, records: &[(u64, String)], total: &mut Receipt) -> Result<()> {
        let body = encoding::request(self.sandbox, records.iter().map(|(_, json)| json.as_str()));
        let receipt = match self.post_with_retries(&body) {
            Ok(receipt) => receipt,
            Err(Failure { kind: kind @ (FailureKind::TooLarge | FailureKind::BadData), error }) => {
                if records.len() == 1 {
                    Receipt { rejected: 1, message: error.to_string() }
                } else {
                    if kind == FailureKind::TooLarge {
                        self.most_bytes = self.most_bytes.min(body.len() / 2);
                    }
                    drop(body);
                    let (first, second) = records.split_at(records.len() / 2);
                    self.send(first, total)?;
                    return self.send(second, total);
                }
            }
            Err(Failure { error, .. }) => {
                return Err(error.context(Undelivered { resume_from: records[0].0 }));
            }
        };
        let rejected = receipt.rejected.min(records.len() as u64);
        self.delivery.accepted += records.len() as u64 - rejected;
        self.delivery.rejected += rejected;
        total.rejected += rejected;
        if !receipt.message.is_empty() {
            total.message = receipt.message;
        }
        Ok(())
    }

    fn post_with_retries(&mut self, body: &str) -> Result<Receipt, Failure> {
        let mut backoff = FIRST_WAIT;
        let mut retry_policy = self.retry_policy;
        loop {
            let failure = match self.collector.post(body) {
                Ok(receipt) => return Ok(receipt),
                Err(failure) => failure,
            };
            let asked = match (failure.kind, &mut retry_policy) {
                (FailureKind::Transient(asked), RetryPolicy::Retries(left @ 1..)) => {
                    *left -= 1;
                    asked
                }
                (FailureKind::Transient(asked), RetryPolicy::Endless) => asked,
                (FailureKind::Unreachable, RetryPolicy::Endless) => None,
                _ => return Err(failure),
            };
            // The jitter keeps many senders from all coming back at once.
            let jitter = (RandomState::new().hash_one(()) % 256) as f64 / 1024.0;
            let wait = backoff.mul_f64(1.0 + jitter).max(asked.unwrap_or_default());
            (self.warn)(&format!("{}; trying again in {:.1} s", failure.error, wait.as_secs_f64()));
            thread::sleep(wait);
            backoff = LONGEST_BACKOFF.min(backoff * 2);
        }
    }
}

impl Visitor for Exporter<'_> {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        if entry.record.seq < self.from {
            return Ok(());
        }
        let json = encoding::log_record(entry).to_string();
        let is_full =
            self.batch.len() == BATCH_RECORDS || self.batch_bytes + json.len() > self.most_bytes;
        if is_full || self.sandbox != entry.sandbox {
            self.caught_up()?;
        }
        self.sandbox = entry.sandbox;
        self.batch_bytes += json.len();
        self.batch.push((entry.record.seq, json));
        Ok(())
    }

    fn caught_up(&mut self) -> Result<()> {
        let batch = mem::take(&mut self.batch);
        self.batch_bytes = 0;
        let (Some((first, _)), Some((last, _))) = (batch.first(), batch.last()) else {
            return Ok(());
        };
        let mut total = Receipt::default();
        let sent = self.send(&batch, &mut total);
        let Receipt { rejected, message } = total;
        if rejected > 0 || !message.is_empty() {
            (self.warn)(&format!(
                "the collector rejected {rejected} of records {first} to {last}: {message}"
            ));
        }
        sent
    }
}
