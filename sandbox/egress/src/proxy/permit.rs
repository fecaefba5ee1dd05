//! Checks an open connection again whenever the policy is replaced.

use std::future::pending;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use bellglass_policy::{Host, Policy, Target, Verdict};
use tokio::sync::watch;

use crate::resolver;
use crate::stop::StopReason;

/// The facts on which a connection was allowed.
pub struct Permit {
    pub target: Target,
    pub addresses: Vec<IpAddr>,
    pub verdict: Verdict,
    /// The name that the TLS hello calls the server by. The server may have been dialled by its
    /// address.
    pub alias: OnceLock<Host>,
}

impl Permit {
    /// Returns once `policies` has a policy that would not allow the connection as it is.
    pub async fn withdrawn(&self, mut policies: watch::Receiver<Arc<Policy>>) -> StopReason {
        while policies.changed().await.is_ok() {
            let policy = policies.borrow_and_update().clone();
            if let Err(stop) = self.check(&policy) {
                return stop;
            }
        }
        pending().await
    }

    /// Fails if `policy` denies the connection, or needs it to be inspected more closely than it
    /// is.
    fn check(&self, policy: &Policy) -> Result<(), StopReason> {
        let Target { host, port } = &self.target;
        let mut asks_more = policy.check_target(&self.target)?.asks_more_than(&self.verdict);
        resolver::check_addresses(policy, host, Some(*port), &self.addresses)?;
        if let Some(alias) = self.alias.get().filter(|alias| *alias != host) {
            let by_name = Target { host: alias.clone(), port: *port };
            asks_more |= policy.check_target(&by_name)?.must_inspect;
        }
        if asks_more {
            return Err(StopReason::Failed(format!(
                "the rules for {host} have changed; connect again"
            )));
        }
        Ok(())
    }
}
