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
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::announce::{self, Notice};
use crate::handle::SandboxHandle;
use crate::mounts::limit_volumes;
use crate::node::Node;
use crate::registry::Registry;
use crate::running::RunningSandbox;

/// The fastest writing that is expected, in bytes a second. The next check comes before this rate
/// could fill the room that is left.
const FASTEST_WRITING: f64 = 4e9;
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);
const LONGEST_PERIOD: Duration = Duration::from_secs(1);

/// How much a sandbox may grow after its project has run out of room. A frozen one is thawed when
/// the project has this much room again.
const ALLOWANCE: u64 = 16 << 20;

/// How many bytes each running sandbox took when its project ran out of room, by its id. It stays
/// through a pause, so that pausing earns no new allowance.
type Baselines = HashMap<String, u64>;

/// Measures the disks for as long as the daemon runs, more often as room gets scarce.
pub async fn monitor_disk(node: &Arc<Node>, registry: &Arc<Registry>) -> Infallible {
    let mut baselines = Baselines::new();
    loop {
        let node = node.clone();
        let registry = registry.clone();
        let checked = spawn_blocking(move || {
            let period = check(&node, &registry, &mut baselines).inspect_err(report::error);
            (period.ok(), baselines)
        });
        let period;
        (period, baselines) = checked.await.unwrap_or_default();
        sleep(period.unwrap_or(LONGEST_PERIOD)).await;
    }
}

/// Measures every running sandbox once, and says how soon that must be done again.
fn check(node: &Node, registry: &Registry, baselines: &mut Baselines) -> Result<Duration> {
    let projects = registry.of_active_projects();
    let mut running = 0;
    for sandbox in projects.values().flatten() {
        if let Some(live) = sandbox.owner.live() {
            measure(sandbox, &live);
            running += 1;
        }
    }
    baselines.retain(|id, _| registry.find(id).is_some());
    let free = node.disk.free()?;
    // The allowances together stay well within the free space, and are nothing on a full disk.
    let allowance = ALLOWANCE.min(free / (4 * running.max(1)));

    let mut least_room = i128::from(free) - i128::from(node.disk.reserve);
    for (name, sandboxes) in projects {
        let Some(project) = node.database.project(&name)? else { continue };
        let room = node.disk.room(&project, free);
        limit_volumes(node, &name, room);
        let room = room.bytes();
        least_room = least_room.min(room);
        for sandbox in sandboxes {
            let Some(live) = sandbox.owner.live() else { continue };
            let bytes = sandbox.disk_use.load(Ordering::Relaxed);
            if room < 0 {
                let baseline = *baselines.entry(sandbox.id.clone()).or_insert(bytes);
                if bytes.saturating_sub(baseline) >= allowance {
                    freeze(&sandbox, &live);
                }
            } else if room >= ALLOWANCE.into() {
                baselines.remove(&sandbox.id);
                thaw(&sandbox, &live);
            }
        }
    }
    let period = Duration::try_from_secs_f64(least_room as f64 / FASTEST_WRITING);
    Ok(period.unwrap_or_default().clamp(SHORTEST_PERIOD, LONGEST_PERIOD))
}

/// Notes a running sandbox's size. A pause notes its folder's size once the guest is saved, and that
/// must stand, since nothing measures a paused sandbox again.
fn measure(sandbox: &SandboxHandle, live: &RunningSandbox) {
    let _ = sandbox.disk_use.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |_| {
        let bytes = live.disk_bytes() + live.context().log.len();
        let is_saved = live.freezer.is_frozen_for(FreezeReason::Saved);
        (!is_saved && !live.guest.exit_watch.has_exited()).then_some(bytes)
    });
}

fn freeze(sandbox: &SandboxHandle, live: &RunningSandbox) {
    if !live.freezer.is_frozen_for(FreezeReason::DiskSpace) {
        announce::notice(&sandbox.id, &sandbox.project, Notice::FrozenForDiskSpace);
        let frozen = live.freezer.freeze(FreezeReason::DiskSpace);
        tokio::spawn(async move { frozen.await.inspect_err(report::error) });
    }
}

fn thaw(sandbox: &SandboxHandle, live: &RunningSandbox) {
    if live.freezer.is_frozen_for(FreezeReason::DiskSpace) {
        announce::notice(&sandbox.id, &sandbox.project, Notice::ThawedForDiskSpace);
        let thawed = live.freezer.thaw(FreezeReason::DiskSpace);
        tokio::spawn(async move { thawed.await.inspect_err(report::error) });
    }
}
