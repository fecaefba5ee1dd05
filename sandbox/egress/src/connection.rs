//! The facts about an allowed connection, which `proxy` establishes and `http` consults.

use std::sync::Arc;

use bellglass_policy::{Host, Proxy, Target, Verdict};

use crate::state::Gate;
use crate::stop::Stop;

/// A connection that the policy allows.
pub struct Connection {
    pub gate: Arc<Gate>,
    /// The number of its `net.dial` record.
    pub id: u64,
    pub target: Target,
    pub passage: Verdict,
    /// Set where the far end is this proxy, and not yet the target.
    pub plain_proxy: Option<Proxy>,
}

impl Connection {
    /// Whether the guest may call the far end `claimed`. One that was dialled by its address may go
    /// by any allowed name, unless either has rules of its own for requests.
    pub fn agrees_with(&self, claimed: &Host) -> bool {
        let by_name = Target { host: claimed.clone(), port: self.target.port };
        *claimed == self.target.host
            || (self.target.host.name().is_none()
                && !self.passage.must_inspect
                && self.gate.policy().check_target(&by_name).is_ok_and(|it| !it.must_inspect))
    }

    /// Is to be given all that the guest sends, in order.
    pub fn watch_for_placeholders(
        &self,
        is_tls: bool,
    ) -> impl FnMut(&[u8]) -> Result<(), Stop> + use<> {
        let (vault, target, mut seam) = (self.gate.vault.clone(), self.target.clone(), Vec::new());
        move |bytes| Ok(vault.watch_stream(&mut seam, bytes, is_tls.then_some(&target), &target)?)
    }
}
