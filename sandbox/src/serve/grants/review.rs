//! Brings running sandboxes under their project's policy when the operator changes it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{PolicyCache, on_return};
use crate::serve::database::Project;
use crate::serve::entry::Entry;
use crate::serve::fleet::{Fleet, announce};
use crate::serve::live::Live;
use crate::serve::{lock, report};

/// An editor may empty a file before it writes it, so a change counts only once it is this old.
const SETTLING: Duration = Duration::from_millis(500);

/// Amends each running sandbox whose policy has changed. While a project's policy cannot be read,
/// its sandboxes keep the one that they have, and this returns that error.
pub async fn review_running(fleet: &Fleet) -> Result<()> {
    let mut projects: HashMap<String, Vec<Arc<Entry>>> = HashMap::new();
    for entry in fleet.all().into_iter().filter(|entry| entry.live().is_some()) {
        projects.entry(entry.project.clone()).or_default().push(entry);
    }
    let mut outcome = Ok(());
    for (name, entries) in projects {
        outcome = outcome.and(review_project(fleet, &name, &entries).await);
    }
    outcome
}

async fn review_project(fleet: &Fleet, name: &str, entries: &[Arc<Entry>]) -> Result<()> {
    let Some(project) = fleet.database.project(name)? else { return Ok(()) };
    fleet.policies.refresh(&project).await;
    let mut outcome = Ok(());
    for entry in entries {
        // A sandbox in the middle of a pause, a fork or an update is looked at next time.
        let (Ok(life), Some(live)) = (entry.life.try_lock(), entry.live()) else { continue };
        let file = fleet.policies.get(&project)?;
        if lock(&live.reviewed_policy).ptr_eq(&Arc::downgrade(&file))
            || !PolicyCache::has_settled(&project, SETTLING)
        {
            continue;
        }
        let amended = amend(fleet, &project, entry, &live);
        if amended.is_ok() {
            *lock(&live.reviewed_policy) = Arc::downgrade(&file);
        }
        outcome = outcome.and(amended.with_context(|| format!("cannot amend {}", entry.id)));
        drop(life);
        tokio::task::yield_now().await;
    }
    outcome
}

fn amend(fleet: &Fleet, project: &Project, entry: &Entry, live: &Arc<Live>) -> Result<()> {
    let narrowing = lock(&entry.facts).narrowing.clone();
    let policy = on_return(fleet, project, &narrowing)?;
    let mut in_force = (*live.oversight().policy()).clone();
    // These four are not compared: an amendment changes none of them but the keyring, which is the
    // project's in either policy.
    in_force.keyring = policy.keyring.clone();
    in_force.audit = policy.audit;
    in_force.redact.clone_from(&policy.redact);
    in_force.network.ca_files.clone_from(&policy.network.ca_files);
    if policy == in_force {
        return Ok(());
    }
    live.oversight().amend(policy, || Ok(()))?;
    announce("policy_changed", entry, "policy file");
    let live = live.clone();
    tokio::spawn(async move {
        tokio::select! {
            () = live.ended() => {}
            settled = live.oversight().settle(&live.guest) => drop(settled.inspect_err(report::error)),
        }
    });
    Ok(())
}
