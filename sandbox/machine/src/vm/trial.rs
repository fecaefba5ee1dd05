//! Tries clones of a template's new snapshot, and adds to it what makes later clones quicker: its
//! working set, and its list of users.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::guest_events::unrecorded;
use bellglass_core::in_place;
use bellglass_protocol::{Exec, Failure};
use bellglass_storage::snapshot::{MEMORY, PASSWD};
use bellglass_storage::working_set::WorkingSet;
use serde_json::{Value, json};

use super::{BOOT_LIMIT, Vm};

/// The SDKs run every command in bash, if the image has it.
const WARM_UP: &str = "[ ! -x /bin/bash ] || exec /bin/bash -c echo; echo";

/// Runs a command, so that clones find in memory what running one takes. An image may have no shell.
pub async fn warm_up(agent: &AgentClient) -> Result<()> {
    let exec = Exec { time_limit: Some(BOOT_LIMIT), ..Exec::new(["sh", "-c", WARM_UP]) };
    match agent.exec(exec).await {
        Err(error) if error.is::<Failure>() => Ok(()),
        execution => execution?.output(b"").await.map(drop),
    }
}

/// Learns the working set and the users of the snapshot in `folder`, and stores both there. `load`
/// starts a clone, with the given fields added to the VMM's request.
pub async fn profile<F: Future<Output = Result<Vm>>>(
    folder: &Path,
    load: impl Fn(Value) -> F,
) -> Result<()> {
    let memory = in_place(|| File::open(folder.join(MEMORY)))?;
    let try_clone =
        |prefault: Value| load(json!({ "track_dirty_pages": true, "prefault": prefault }));

    let clone = try_clone(json!([])).await?;
    let written = async {
        let written = dirty_pages(&clone).await?;
        keep_users(&clone, folder).await.map(|()| written)
    };
    let written = written.await;
    clone.stop().await;
    let written = written?;

    let mut touched = None;
    if let Some(all_data) = in_place(|| WorkingSet::spans_to_track_reads(&memory))? {
        let clone = try_clone(json!(all_data)).await?;
        let pages = dirty_pages(&clone).await;
        clone.stop().await;
        touched = Some(pages?);
    }
    let folder = folder.to_owned();
    let learn = move || WorkingSet::learn(&memory, &written, touched.as_ref())?.store(&folder);
    tokio::task::spawn_blocking(learn).await?.context("cannot store its working set")
}

/// Runs a first command in a clone that tracks dirty pages, and returns its diff. It leaves the clone
/// paused.
async fn dirty_pages(clone: &Vm) -> Result<File> {
    unrecorded(&clone.agent, warm_up(&clone.agent)).await?;
    clone.with_snapshotter(|snapshotter| snapshotter.changes()).await
}

/// Stores the guest's `/etc/passwd`, which a first command needs for its user's home.
async fn keep_users(clone: &Vm, folder: &Path) -> Result<()> {
    clone.wake().await?;
    let passwd = clone.agent.account_file("/etc/passwd").await?;
    Ok(in_place(|| fs::write(folder.join(PASSWD), passwd))?)
}
