//! What a connection was allowed on, which is checked again whenever the policy is replaced.

use std::future::pending;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use bellglass_policy::{Host, Policy, Target, Verdict};
use tokio::sync::watch;

use crate::resolver;
use crate::stop::Stop;

pub struct Permit {
    pub target: Target,
    pub addresses: Vec<IpAddr>,
    pub passage: Verdict,
    /// What its TLS hello calls the far end, which may have been dialled by its address.
    pub alias: OnceLock<Host>,
}

impl Permit {
    /// Returns once `policies` has one that would not allow the connection as it is.
    pub async fn withdrawn(&self, mut policies: watch::Receiver<Arc<Policy>>) -> Stop {
        while policies.changed().await.is_ok() {
            let policy = policies.borrow_and_update().clone();
            if let Err(stop) = self.check(&policy) {
                return stop;
            }
        }
        pending().await
    }

    fn check(&self, policy: &Policy) -> Result<(), Stop> {
        let Target { host, port } = &self.target;
        let mut asks_more = policy.check_target(&self.target)?.asks_more_than(&self.passage);
        resolver::check_all(policy, host, Some(*port), &self.addresses)?;
        if let Some(alias) = self.alias.get().filter(|alias| *alias != host) {
            let by_name = Target { host: alias.clone(), port: *port };
            asks_more |= policy.check_target(&by_name)?.must_inspect;
        }
        if asks_more {
            return Err(Stop::Failed(format!("the rules for {host} have changed; connect again")));
        }
        Ok(())
    }
}
