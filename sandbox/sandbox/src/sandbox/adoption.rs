//! Adopts a sandbox whose daemon was killed. Its guest has run on, with nothing at the far end of
//! its NIC.

use std::sync::Arc;

use anyhow::Result;
use bellglass_audit::SandboxId;
use bellglass_core::VmSpec;
use bellglass_egress::Bindings;

use bellglass_machine::vm::{self, OrphanedJail};
use bellglass_policy::Policy;
use bellglass_setup::Installation;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{LaunchContext, Sandbox};
use crate::recovery::RecoveredState;
use crate::supervisor::Origin;

/// The sandbox as it was when its guest started. The log has what happened since.
#[derive(Serialize, Deserialize)]
struct AdoptedState {
    log: SandboxId,
    #[serde(rename = "traits")]
    spec: VmSpec,
    jailed: bool,
    bindings: Bindings,
}

/// A sandbox that can be adopted. Dropping it, or failing to adopt it, leaves the guest running and
/// its log open.
pub struct Orphan {
    /// The jail that its VMM is in.
    pub jail: Arc<OrphanedJail>,
    note: vm::AdoptionRecord<AdoptedState>,
}

impl Sandbox {
    /// Lets the next daemon adopt this sandbox, unless it is on an emulated host, which ends with
    /// this process.
    pub fn allow_adoption(&self) -> Result<()> {
        let state = AdoptedState {
            log: self.id(),
            spec: self.launch.spec.clone(),
            jailed: self.launch.jailed,
            bindings: self.first_bindings.clone(),
        };
        self.vm.allow_adoption(serde_json::to_value(state)?)
    }
}

impl Orphan {
    /// Finds the sandbox in `jail`, unless its daemon never called [`Sandbox::allow_adoption`].
    pub fn of(jail: &Arc<OrphanedJail>) -> Result<Option<Self>> {
        Ok(jail.note()?.map(|note| Self { jail: jail.clone(), note }))
    }

    /// Returns the id of its audit log.
    pub fn log(&self) -> SandboxId {
        self.note.sandbox_state.log
    }

    /// Takes the sandbox over. As with a resume, `policy` replaces the one that it had.
    pub async fn adopt(&self, installation: &Installation, policy: Arc<Policy>) -> Result<Sandbox> {
        let AdoptedState { log, ref spec, jailed, ref bindings } = self.note.sandbox_state;
        // The guest comes first, so that attempts on one that does not answer add nothing to its log.
        let vm = self.jail.adopt(&self.note, spec).await?;
        let (home, log_policy, bindings) =
            (installation.home.clone(), policy.clone(), bindings.clone());
        let gather =
            move || RecoveredState::gather(&home.audit_logs()?, log, &log_policy, bindings);
        let recovered = spawn_blocking(gather).await??;
        let launch =
            LaunchContext { installation: installation.clone(), spec: spec.clone(), jailed };
        let supervisor = launch.supervisor(policy, Origin::Orphan(&recovered))?;
        Sandbox::attach(supervisor, Ok(Box::new(vm)), launch).await
    }
}
