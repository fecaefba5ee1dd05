//! What a policy says about a sandbox's log, kept with the sandbox's record.
//!
//! A sandbox that comes back while its policy cannot be read gets no network and no secrets. With
//! these settings, its log is still redacted and holds no more than the operator chose.

use bellglass_policy::Policy;
use serde::{Deserialize, Serialize};

/// The parts of a policy that are about redaction and the audit log.
#[derive(Clone, Serialize, Deserialize)]
pub struct LogSettings {
    redact: Vec<String>,
    file_threshold: u64,
    hash_limit: u64,
    output_cap: u64,
    max_bytes: u64,
    bytes_per_second: u64,
    keep_days: Option<u32>,
    sync: bool,
}

impl LogSettings {
    /// Copies these settings out of a policy.
    pub fn of(Policy { redact, audit, .. }: &Policy) -> Self {
        Self {
            redact: redact.clone(),
            file_threshold: audit.file_threshold,
            hash_limit: audit.hash_limit,
            output_cap: audit.output_cap,
            max_bytes: audit.limits.max_bytes,
            bytes_per_second: audit.limits.bytes_per_second,
            keep_days: audit.limits.keep_days,
            sync: audit.limits.sync,
        }
    }

    /// Puts these settings into a policy.
    pub fn apply_to(&self, Policy { redact, audit, .. }: &mut Policy) {
        redact.clone_from(&self.redact);
        audit.file_threshold = self.file_threshold;
        audit.hash_limit = self.hash_limit;
        audit.output_cap = self.output_cap;
        audit.limits.max_bytes = self.max_bytes;
        audit.limits.bytes_per_second = self.bytes_per_second;
        audit.limits.keep_days = self.keep_days;
        audit.limits.sync = self.sync;
    }
}
