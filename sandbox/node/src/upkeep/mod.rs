//! The daemon's work that no request asks for, and that follows changes made by other processes.

mod disk_monitor;
mod mount_review;
mod policy_review;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bellglass_core::report;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub use self::disk_monitor::monitor_disk;
pub use self::mount_review::review_mounts;
pub use self::policy_review::review_policies;
use crate::bases;
use crate::database::Database;
use crate::node::Node;
use crate::templates::files;

/// How often revoked keys and changed policies are looked for, and the database is synced.
pub const QUICK_PERIOD: Duration = Duration::from_secs(1);

/// How often projects' templates, snapshots and ended logs are measured.
pub const SLOW_PERIOD: Duration = Duration::from_secs(30);

/// Runs a job again and again. One that keeps failing is reported once.
pub async fn repeat(period: Duration, job: impl AsyncFn() -> Result<()>) -> Infallible {
    let mut is_failing = false;
    loop {
        let outcome = job().await;
        if let Err(error) = &outcome
            && !is_failing
        {
            report::error(error);
        }
        is_failing = outcome.is_err();
        sleep(period).await;
    }
}

/// Measures all that every project has stored, forgets expired idempotency keys, and removes the
/// bases that no saved sandbox needs.
///
/// `database` is a connection of its own, since a project may have so many logs that reading their
/// names would hold up requests.
pub async fn measure_and_prune(node: &Arc<Node>, database: &Database) -> Result<()> {
    let node = node.clone();
    let database = database.clone();
    let work = move || {
        let collected = bases::collect(&node);
        for project in database.projects()? {
            files::measure(&node, &project.name)?;
            let store = node.installation.home.audit_logs()?;
            let logs = database.past_logs(&project.name, u32::MAX)?;
            let ids = logs.into_iter().filter_map(|(_, log)| log.parse().ok());
            node.disk.set_ended_logs(&project.name, ids.map(|log| store.size_on_disk(log)).sum());
        }
        node.database.forget_old_creations().and(collected)
    };
    spawn_blocking(work).await?
}
