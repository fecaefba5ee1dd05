//! Brings running sandboxes under their project's policy when the operator changes it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bellglass_core::report;

use super::{PolicyCache, on_return};
use crate::database::Project;
use crate::handle::SandboxHandle;
use crate::lock;
use crate::node::{Node, announce};
use crate::running::RunningSandbox;

/// An editor may empty a file before it writes it, so a change counts only once it is this old.
const SETTLING: Duration = Duration::from_millis(500);

/// Amends each running sandbox whose policy has changed. While a project's policy cannot be read,
/// its sandboxes keep the one that they have, and this returns that error.
pub async fn review_running(node: &Node) -> Result<()> {
    let mut projects: HashMap<String, Vec<Arc<SandboxHandle>>> = HashMap::new();
    for entry in node.all().into_iter().filter(|entry| entry.live().is_some()) {
        projects.entry(entry.project.clone()).or_default().push(entry);
    }
    let mut outcome = Ok(());
    for (name, entries) in projects {
        outcome = outcome.and(review_project(node, &name, &entries).await);
    }
    outcome
}

async fn review_project(node: &Node, name: &str, entries: &[Arc<SandboxHandle>]) -> Result<()> {
    let Some(project) = node.database.project(name)? else { return Ok(()) };
    node.policies.refresh(&project).await;
    let mut outcome = Ok(());
    for entry in entries {
        // A sandbox in the middle of a pause, a fork or an update is looked at next time.
        let (Ok(life), Some(live)) = (entry.life.try_lock(), entry.live()) else { continue };
        let file = node.policies.get(&project)?;
        if lock(&live.reviewed_policy).ptr_eq(&Arc::downgrade(&file))
            || !PolicyCache::has_settled(&project, SETTLING)
        {
            continue;
        }
        let amended = amend(node, &project, entry, &live);
        if amended.is_ok() {
            *lock(&live.reviewed_policy) = Arc::downgrade(&file);
        }
        outcome = outcome.and(amended.with_context(|| format!("cannot amend {}", entry.id)));
        drop(life);
        tokio::task::yield_now().await;
    }
    outcome
}

fn amend(
    node: &Node,
    project: &Project,
    entry: &SandboxHandle,
    live: &Arc<RunningSandbox>,
) -> Result<()> {
    let narrowing = lock(&entry.facts).narrowing.clone();
    let policy = on_return(node, project, &narrowing)?;
    let mut in_force = (*live.context().policy()).clone();
    // These four are not compared: an amendment changes none of them but the keyring, which is the
    // project's in either policy.
    in_force.keyring = policy.keyring.clone();
    in_force.audit = policy.audit;
    in_force.redact.clone_from(&policy.redact);
    in_force.network.ca_files.clone_from(&policy.network.ca_files);
    if policy == in_force {
        return Ok(());
    }
    live.context().update_policy(policy, || Ok(()))?;
    announce("policy_changed", entry, "policy file");
    let live = live.clone();
    tokio::spawn(async move {
        tokio::select! {
            () = live.ended() => {}
            settled = live.context().sync_guest_trust(&live.guest) => drop(settled.inspect_err(report::error)),
        }
    });
    Ok(())
}
