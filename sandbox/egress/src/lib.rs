//! A sandbox's only way out. Every flow ends here, and is dialled anew if the policy allows it.
//!
//! ```text
//! frames → stack → dns                    names, each bound to an address of our own
//!                → connection → dial      the verdict, and the host's own socket
//!                             → tls       the certificates on both sides
//!                             → http      requests, secrets and model calls
//! ```

mod connection;
mod dial;
mod dns;
mod gate;
mod http;
#[cfg(feature = "fuzzing")]
pub mod internals;
mod meter;
mod model;
mod permit;
mod redact;
mod relay;
pub mod secrets;
mod sniff;
mod stack;
mod tls;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use bellglass_audit::{Event, Log};
use bellglass_policy::{Name, Policy};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::broadcast;

pub use self::dial::is_own;
pub use self::dns::addresses_of;
pub use self::dns::upstream::resolve;
use self::gate::Gate;
pub use self::redact::{Redacting, Redactor};
pub use self::secrets::{Granted, Step, Value, Vault};

// From the block for benchmarks, which no real host has. Each sandbox has the link to itself.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

/// With packets this large, the link needs no segmentation offload.
pub const MTU: u16 = 65_520;

/// The addresses that a guest has been given for names, oldest first.
pub type Bindings = Vec<(Ipv4Addr, Name)>;

/// What `bindings` became, in a guest that was then given addresses for these names in turn.
pub fn rebind(bindings: Bindings, names: &[Name]) -> Bindings {
    let mut table = dns::Names::restore(bindings);
    names.iter().for_each(|name| _ = table.bind(name, Vec::new()));
    table.bindings()
}

pub struct Options {
    pub policy: Arc<Policy>,
    pub log: Log,
    /// Where the key of the authority that guests trust is kept. It is made when first needed.
    pub authority_key: PathBuf,
    /// For both directions of all connections together.
    pub bytes_per_second: Option<u64>,
    /// What a guest that was copied from another still remembers.
    pub bindings: Bindings,
}

#[derive(Clone)]
pub struct Egress(Arc<Gate>);

impl Egress {
    /// From here on, the log is redacted.
    pub fn new(options: Options) -> Result<Self> {
        Gate::new(options).map(Arc::new).map(Self)
    }

    /// Serves the guest at the far end of `nic` until that closes or `stop` is ready. When this
    /// returns, every connection has ended and is on record.
    pub async fn serve(&self, nic: impl AsyncRead + AsyncWrite, stop: impl Future<Output = ()>) {
        stack::serve(&self.0, nic, stop).await;
    }

    /// The certificate that the guest must trust, in PEM, if any policy has had TLS inspected.
    pub fn authority(&self) -> Option<&str> {
        self.0.inspector.get().map(tls::Inspector::certificate)
    }

    /// The same, from the amendment that brought it until [`Egress::note_trusted`].
    pub fn authority_to_trust(&self) -> Option<&str> {
        self.authority().filter(|_| !self.0.is_trusted.load(Ordering::Relaxed))
    }

    pub fn note_trusted(&self) {
        self.0.is_trusted.store(true, Ordering::Relaxed);
    }

    /// The one in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy()
    }

    /// Replaces the policy, unless `keep` or the log fails, and cuts each connection that the new one
    /// would not allow as it is. Its `audit`, `redact` and `ca_files` stay as they were at the start.
    pub fn amend(
        &self,
        mut policy: Policy,
        keep: impl FnOnce(&Policy) -> Result<()>,
    ) -> Result<()> {
        let (gate, old) = (&self.0, self.policy());
        (policy.audit, policy.redact) = (old.audit, old.redact.clone());
        policy.network.ca_files.clone_from(&old.network.ca_files);
        let inspector = (policy.inspects() && gate.inspector.get().is_none())
            .then(|| tls::Inspector::new(&gate.authority_key, &policy.network.ca_files))
            .transpose()?;
        keep(&policy)?;
        // Nothing can fail after this, so the log never shows a policy that did not apply.
        gate.log.write(Event::PolicyChanged { policy: policy.summary() })?;
        if let Some(inspector) = inspector {
            gate.inspector.get_or_init(|| inspector);
        }
        gate.policies.send_replace(Arc::new(policy));
        Ok(())
    }

    pub fn vault(&self) -> &Vault {
        &self.0.vault
    }

    /// A line for each denial from now on, and for each failure that the user can mend. The words
    /// are redacted, but may hold a guest's text.
    pub fn denials(&self) -> broadcast::Receiver<String> {
        self.0.denials.subscribe()
    }

    pub fn bindings(&self) -> Bindings {
        lock(&self.0.names).bindings()
    }

    /// The payload bytes that all of its connections have carried so far, in both directions.
    pub fn bytes_transferred(&self) -> u64 {
        self.0.bytes_transferred.load(Ordering::Relaxed)
    }

    /// Whether the limit on its rate has held the guest back.
    pub fn has_been_slowed(&self) -> bool {
        self.0.rate.as_ref().is_some_and(|rate| rate.has_slowed_it())
    }
}

/// Nothing here is left half-changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn random<const LEN: usize>() -> [u8; LEN] {
    bellglass_audit::random().expect("Linux has had getrandom since 3.17")
}

fn micros(duration: std::time::Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

#[cfg(any(test, feature = "fuzzing"))]
mod testing;
#[cfg(test)]
mod tests;
