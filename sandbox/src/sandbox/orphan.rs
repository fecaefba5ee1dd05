//! A sandbox whose daemon was killed. Its guest has run on, with nothing at the far end of its NIC.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use bellglass_audit::SandboxId;
use bellglass_egress::Bindings;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{Makeup, Sandbox};
use crate::host::AnyVm;
use crate::oversight::{Origin, Oversight, Remains};
use crate::snapshot::Traits;
use crate::{Home, Installation, Policy, vm};

/// As things were when its guest started. The log has what happened since. A later field needs a default.
#[derive(Serialize, Deserialize)]
struct Note {
    log: SandboxId,
    traits: Traits,
    jailed: bool,
    bindings: Bindings,
}

/// Dropping it ends the guest, and leaves its log open.
pub struct Orphan {
    vm: vm::Orphan,
    note: Note,
}

/// An emulated host, the real values of secrets and the meters of limits all go with the daemon, so a
/// guest that has any is not to be adopted.
pub(super) fn leave_note(vm: &AnyVm, oversight: &Oversight, makeup: &Makeup) -> Result<()> {
    let Makeup { traits, jailed, .. } = makeup;
    match vm {
        AnyVm::Native(vm) if !oversight.has_held_value() && !traits.limits.can_slow() => vm
            .leave_note(|| Note {
                log: oversight.log.id(),
                traits: traits.clone(),
                jailed: *jailed,
                bindings: oversight.egress.bindings(),
            }),
        _ => Ok(()),
    }
}

impl Orphan {
    /// Each by its log. Every other VM that the last daemon left is ended.
    pub fn all(home: &Home) -> Result<HashMap<SandboxId, Self>> {
        let all = vm::Orphan::all::<Note>(home)?.into_iter();
        Ok(all.map(|(vm, note)| (note.log, Self { vm, note })).collect())
    }

    /// As with a resume, the policy is today's.
    pub async fn adopt(self, installation: &Installation, policy: Arc<Policy>) -> Result<Sandbox> {
        let Self { vm, note: Note { log, traits, jailed, bindings } } = self;
        let (store, terms) = (installation.home.audit_logs()?, policy.clone());
        let remains =
            spawn_blocking(move || Remains::gather(&store, log, &terms, bindings)).await??;
        let makeup = Makeup { installation: installation.clone(), traits, jailed };
        let overseer = makeup.overseer(policy, Origin::Orphan(&remains))?;
        let vm = vm.adopt(&makeup.traits).await.map(|vm| AnyVm::Native(vm.into()));
        Sandbox::take_charge(overseer, vm, makeup).await
    }
}
