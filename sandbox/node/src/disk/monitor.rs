//! Watches running guests' disks and logs grow, and freezes those that grow without room.
//!
//! Freezing is the only way to stop a guest's writes that loses nothing: a failed write would damage
//! its file system. A guest that writes little is left running, even in a project without room.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use bellglass_core::report;
use bellglass_machine::FreezeReason;
use tokio::time::sleep;

use crate::handle::SandboxHandle;
use crate::node::{Node, announce};
use crate::running::RunningSandbox;

/// The disks are measured before guests that wrote this many bytes a second could use up their room.
const FASTEST_WRITING: f64 = 4e9;
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);

/// How much a sandbox may grow after its project has run out of room. A frozen one is thawed when
/// the project has this much room again.
const ALLOWANCE: u64 = 16 << 20;

/// How many bytes each running sandbox took when its project ran out of room, by its id. It stays
/// through a pause, so that pausing earns no new allowance.
type Baselines = HashMap<String, u64>;

pub async fn run(node: &Node) -> Infallible {
    let mut baselines = Baselines::new();
    loop {
        let period = check(node, &mut baselines).inspect_err(report::error);
        sleep(period.unwrap_or(LONGEST_PERIOD)).await;
    }
}

/// Measures every running sandbox once, and says how soon that must be done again.
fn check(node: &Node, baselines: &mut Baselines) -> Result<Duration> {
    let mut projects: HashMap<String, Vec<Arc<SandboxHandle>>> = HashMap::new();
    let mut running = 0;
    for entry in node.all() {
        if let Some(live) = entry.live() {
            let bytes = live.disk_bytes() + live.context().log.len();
            entry.disk_use.store(bytes, Ordering::Relaxed);
            running += 1;
        }
        projects.entry(entry.project.clone()).or_default().push(entry);
    }
    baselines.retain(|id, _| node.find(id).is_some());
    let free = node.disk.free()?;
    // The allowances together stay well within the free space, and are nothing on a full disk.
    let allowance = ALLOWANCE.min(free / (4 * running.max(1)));

    let mut least_room = i128::from(free) - i128::from(node.disk.reserve);
    for (name, entries) in projects {
        if entries.iter().all(|entry| entry.live().is_none()) {
            continue;
        }
        let Some(project) = node.database.project(&name)? else { continue };
        let sandboxes = entries.iter().map(|entry| entry.disk_use.load(Ordering::Relaxed)).sum();
        let room = node.disk.room(&project, sandboxes, free).bytes();
        least_room = least_room.min(room);
        for entry in entries {
            let Some(live) = entry.live() else { continue };
            let bytes = entry.disk_use.load(Ordering::Relaxed);
            if room < 0 {
                let baseline = *baselines.entry(entry.id.clone()).or_insert(bytes);
                if bytes.saturating_sub(baseline) >= allowance {
                    freeze(&entry, &live);
                }
            } else if room >= ALLOWANCE.into() {
                baselines.remove(&entry.id);
                thaw(&entry, &live);
            }
        }
    }
    let period = Duration::try_from_secs_f64(least_room as f64 / FASTEST_WRITING);
    Ok(period.unwrap_or_default().clamp(SHORTEST_PERIOD, LONGEST_PERIOD))
}

fn freeze(entry: &SandboxHandle, live: &RunningSandbox) {
    if !live.freezer.is_frozen_for(FreezeReason::DiskSpace) {
        announce("frozen", entry, "disk space");
        let frozen = live.freezer.freeze(FreezeReason::DiskSpace);
        tokio::spawn(async move { frozen.await.inspect_err(report::error) });
    }
}

fn thaw(entry: &SandboxHandle, live: &RunningSandbox) {
    if live.freezer.is_frozen_for(FreezeReason::DiskSpace) {
        announce("thawed", entry, "disk space");
        let thawed = live.freezer.thaw(FreezeReason::DiskSpace);
        tokio::spawn(async move { thawed.await.inspect_err(report::error) });
    }
}
