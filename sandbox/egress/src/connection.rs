//! The facts about an allowed connection, which `proxy` establishes and `http` consults.

use std::sync::Arc;

use bellglass_policy::{Host, Proxy, Target, Verdict};

use crate::state::EgressState;
use crate::stop::StopReason;

/// A TCP connection of the guest's that the policy allows.
pub struct Connection {
    pub state: Arc<EgressState>,
    /// The number of its `net.dial` record.
    pub id: u64,
    pub target: Target,
    /// The policy's decision on `target` when the connection was opened.
    pub verdict: Verdict,
    /// The operator's upstream proxy, if the host's socket leads to that and not through a tunnel
    /// to the target. Requests then carry whole URLs.
    pub plain_proxy: Option<Proxy>,
}

impl Connection {
    /// Returns whether the guest may call the server `claimed`, in a TLS hello or a request. A
    /// server that was dialled by its address may go by any allowed name, unless the address or the
    /// name has rules of its own for requests.
    pub fn agrees_with(&self, claimed: &Host) -> bool {
        let by_name = Target { host: claimed.clone(), port: self.target.port };
        *claimed == self.target.host
            || (self.target.host.name().is_none()
                && !self.verdict.must_inspect
                && self
                    .state
                    .policy()
                    .check_target(&by_name)
                    .is_ok_and(|verdict| !verdict.must_inspect))
    }

    /// Returns a check that fails if a placeholder is about to leak. The caller must give it all
    /// that the guest sends, in order.
    pub fn leak_check(&self, is_tls: bool) -> impl FnMut(&[u8]) -> Result<(), StopReason> + use<> {
        let vault = self.state.vault.clone();
        let target = self.target.clone();
        let mut tail = Vec::new();
        move |bytes| {
            let bound = is_tls.then_some(&target);
            Ok(vault.check_stream_for_leaks(&mut tail, bytes, bound, &target)?)
        }
    }
}
