//! The daemon's work that no request asks for, and that follows changes made by other processes.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use bellglass_core::report;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::database::Database;
use super::node::Node;
use super::{disk, grants};

/// How often revoked keys and changed policies are looked for, and the database is synced.
const QUICK_PERIOD: Duration = Duration::from_secs(1);

/// How often projects' templates, snapshots and ended logs are measured.
const SLOW_PERIOD: Duration = Duration::from_secs(30);

/// `database` is a second connection, for slow queries.
pub async fn run(node: &Node, database: Database) -> Infallible {
    let quick = async || {
        node.apply_revocations()?;
        grants::review_running(node).await?;
        node.database.sync().await
    };
    let slow = async || {
        node.measure_all(&database).await?;
        let database = node.database.clone();
        spawn_blocking(move || database.forget_old_creations()).await?
    };
    tokio::select! {
        never = disk::monitor::run(node) => never,
        never = repeat(QUICK_PERIOD, quick) => never,
        never = repeat(SLOW_PERIOD, slow) => never,
    }
}

/// A job that keeps failing is reported once.
async fn repeat(period: Duration, job: impl AsyncFn() -> Result<()>) -> Infallible {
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
