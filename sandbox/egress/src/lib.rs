//! A sandbox's only way to the network.
//!
//! The guest's packets end in a TCP/IP stack in this crate. If the policy allows a connection, the
//! host makes one of its own, and a proxy carries the bytes between the two. Each lookup,
//! connection and request is in the audit log before it leaves the host.
//!
//! ```text
//! frames → dispatch → stack                 ends the guest's TCP and UDP
//!                   → resolver → dns        gives each allowed name a synthetic address
//!                   → proxy → dial, meter   checks the policy, and opens the host's socket
//!                           → sniff         tells the protocol from its first bytes
//!                           → tls           verifies the server, and stands in for it
//!                           → http          checks requests, adds secrets, scrubs replies
//!                           → relay         copies any other protocol
//! ```
//!
//! Start reading at [`Egress`]. The values of secrets are kept by `bellglass_secrets`, and replies
//! of model APIs are read by `bellglass_model_calls`.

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
use self::state::EgressState;
pub use self::state::Options;
use self::util::lock;

/// A shared handle to one sandbox's network: its policy, its secrets and its counters.
#[derive(Clone)]
pub struct Egress(Arc<EgressState>);

impl Egress {
    /// Makes the egress for one sandbox. From here on, its log is redacted.
    pub fn new(options: Options) -> Result<Self> {
        EgressState::new(options).map(Arc::new).map(Self)
    }

    /// Serves the guest at the far end of `nic` until that closes or `stop` is ready. When this
    /// returns, every connection has ended and is on record.
    pub async fn serve(&self, nic: impl AsyncRead + AsyncWrite, stop: impl Future<Output = ()>) {
        dispatch::serve(&self.0, nic, stop).await;
    }

    /// Returns the CA certificate that the guest must trust, in PEM, if any policy so far has had
    /// TLS inspected.
    pub fn authority(&self) -> Option<&str> {
        self.0.inspector.get().map(tls::Inspector::certificate)
    }

    /// Returns the CA certificate if the guest has yet to be given it. That is so from the call of
    /// [`Egress::amend`] that turned inspection on until [`Egress::note_trusted`].
    pub fn authority_to_trust(&self) -> Option<&str> {
        self.authority().filter(|_| !self.0.is_trusted.load(Ordering::Relaxed))
    }

    /// Notes that the guest has been given the CA certificate.
    pub fn note_trusted(&self) {
        self.0.is_trusted.store(true, Ordering::Relaxed);
    }

    /// Returns the policy that is in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.0.policy()
    }

    /// Replaces the policy, and cuts each connection that the new one would not allow as it is. The
    /// settings `audit`, `redact` and `ca_files` stay as they were at the start.
    ///
    /// `persist` lets the caller store the new policy first. If that or the log fails, the old
    /// policy stays in force.
    pub fn amend(
        &self,
        mut policy: Policy,
        persist: impl FnOnce(&Policy) -> Result<()>,
    ) -> Result<()> {
        let state = &self.0;
        let old = self.policy();
        policy.audit = old.audit;
        policy.redact = old.redact.clone();
        policy.network.ca_files.clone_from(&old.network.ca_files);
        let inspector = if policy.inspects() && state.inspector.get().is_none() {
            Some(tls::Inspector::new(&state.authority_key, &policy.network.ca_files)?)
        } else {
            None
        };
        persist(&policy)?;
        // Nothing can fail after this, so the log never shows a policy that did not apply.
        state.log.write(Event::PolicyChanged { policy: policy.summary() })?;
        if let Some(inspector) = inspector {
            state.inspector.get_or_init(|| inspector);
        }
        state.policies.send_replace(Arc::new(policy));
        Ok(())
    }

    /// Returns the sandbox's secrets.
    pub fn vault(&self) -> &Vault {
        &self.0.vault
    }

    /// Subscribes to a line for each denial from now on, and for each failure that the user can
    /// mend. The lines are redacted, but may hold a guest's text.
    pub fn denials(&self) -> broadcast::Receiver<String> {
        self.0.denials.subscribe()
    }

    /// Returns the addresses that the guest has been given for names, which a copy of the guest
    /// needs too.
    pub fn bindings(&self) -> Bindings {
        lock(&self.0.names).bindings()
    }

    /// Returns the payload bytes that all of the sandbox's connections have carried so far, in both
    /// directions.
    pub fn bytes_transferred(&self) -> u64 {
        self.0.bytes_transferred.load(Ordering::Relaxed)
    }

    /// Returns whether the limit on bytes per second has ever held the guest back.
    pub fn has_been_slowed(&self) -> bool {
        self.0.rate.as_ref().is_some_and(|rate| rate.has_throttled())
    }
}
