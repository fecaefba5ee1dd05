//! A sandbox whose daemon was killed. Its guest has run on, with nothing at the far end of its NIC.

use std::sync::Arc;

use anyhow::Result;
use bellglass_audit::SandboxId;
use bellglass_egress::Bindings;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Makeup, Sandbox};
use crate::host::AnyVm;
use crate::oversight::{Origin, Remains};
use crate::snapshot::Traits;
use crate::vm::{self, LeftJail};
use crate::{Installation, Policy};

/// The sandbox as it was when its guest started. The log has what happened since.
#[derive(Serialize, Deserialize)]
struct Note {
    log: SandboxId,
    traits: Traits,
    jailed: bool,
    bindings: Bindings,
}

/// Dropping it, or failing to adopt it, leaves the guest running and its log open.
pub struct Orphan {
    pub jail: Arc<LeftJail>,
    note: vm::Note<Note>,
}

impl Sandbox {
    /// Lets the next daemon adopt this sandbox, unless it is on an emulated host, which ends with
    /// this process.
    pub(crate) fn allow_adoption(&self) -> Result<()> {
        let AnyVm::Native(vm) = &self.vm else { return Ok(()) };
        vm.leave_note(Note {
            log: self.id(),
            traits: self.makeup.traits.clone(),
            jailed: self.makeup.jailed,
            bindings: self.first_bindings.clone(),
        })
    }
}

impl Orphan {
    /// The sandbox in `jail`, unless its daemon never called [`Sandbox::allow_adoption`].
    pub fn of(jail: &Arc<LeftJail>) -> Result<Option<Self>> {
        Ok(jail.note()?.map(|note| Self { jail: jail.clone(), note }))
    }

    pub fn log(&self) -> SandboxId {
        self.note.owners.log
    }

    /// As with a resume, the policy is today's.
    pub async fn adopt(&self, installation: &Installation, policy: Arc<Policy>) -> Result<Sandbox> {
        let Note { log, ref traits, jailed, ref bindings } = self.note.owners;
        // The guest comes first, so that attempts on one that does not answer add nothing to its log.
        let vm = self.jail.adopt(&self.note, traits).await?;
        let (home, terms, bindings) = (installation.home.clone(), policy.clone(), bindings.clone());
        let gather = move || Remains::gather(&home.audit_logs()?, log, &terms, bindings);
        let remains = spawn_blocking(gather).await??;
        let makeup = Makeup { installation: installation.clone(), traits: traits.clone(), jailed };
        let overseer = makeup.overseer(policy, Origin::Orphan(&remains))?;
        Sandbox::oversee(overseer, Ok(AnyVm::Native(vm.into())), makeup).await
    }
}
