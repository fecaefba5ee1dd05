//! A sandbox's only way out. Every flow ends here, and is dialled anew if the policy allows it.
//!
//! ```text
//! frames → stack → dns                    names, each bound to an address of our own
//!                → connection → dial      the verdict, and the host's own socket
//!                             → tls       the certificates on both sides
//!                             → http      requests, secrets and model calls
//! ```

mod budget;
mod connection;
mod dial;
mod dispatch;
mod dns;
mod http;
#[cfg(feature = "fuzzing")]
pub mod internals;
mod link;
mod meter;
mod proxy;
mod relay;
mod resolver;
mod sniff;
mod stack;
mod state;
mod stop;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod tls;
mod util;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use bellglass_audit::Event;
use bellglass_policy::Policy;
use bellglass_secrets::Vault;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::broadcast;

pub use self::dial::is_own;
pub use self::dns::names::{Bindings, rebind};
pub use self::dns::upstream::resolve;
pub use self::link::{GATEWAY, GUEST, MTU};
pub use self::resolver::addresses_of;
use self::state::Gate;
pub use self::state::Options;
use self::util::lock;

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
        dispatch::serve(&self.0, nic, stop).await;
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
