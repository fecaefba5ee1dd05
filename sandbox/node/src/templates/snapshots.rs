//! Running sandboxes, saved for new ones to start from.

use std::fs;
use std::sync::Arc;

use bellglass_core::report;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::{catalog, page};
use crate::body::{Request, json_reply, query, read_json};
use crate::control::UnknownFields;
use crate::database::Project;
use crate::database::templates::{SandboxDefaults, Saved, TemplateRecord};
use crate::disk::Asker;
use crate::error::{ApiError, ApiResult};
use crate::handle::{SandboxHandle, SandboxRecord, SandboxState};
use crate::node::{Node, not_running};
use crate::token;

#[derive(Deserialize)]
struct CreateSnapshotRequest {
    name: Option<String>,
    #[serde(flatten)]
    others: UnknownFields,
}

/// One with the name of an earlier one takes its place, and keeps its id.
pub async fn snapshot(
    node: Arc<Node>,
    project: Project,
    entry: Arc<SandboxHandle>,
    request: Request,
) -> ApiResult {
    let wish: CreateSnapshotRequest = read_json(request).await?;
    wish.others.refuse(&json!({ "memory": true }))?;
    let claim = || catalog::claim(&node, &project, wish.name.as_deref(), true);

    let (_open, life) = (node.shutdown_guard()?, entry.life.lock().await);
    let (SandboxState::Running { sandbox, .. }, Some(live)) = (&*life, entry.live()) else {
        return Err(not_running(&life));
    };
    live.refuse_if_frozen()?;
    if sandbox.context().has_held_value() {
        let refusal = "the sandbox has held a secret's real value, and cannot be saved";
        return Err(ApiError::new(StatusCode::CONFLICT, refusal));
    }
    let (first, version) = (claim()?, token::<8>()?);
    let folder = catalog::snapshots(&node.installation.home)?.join(&version);
    let turn = node.admission.queue(&project.name).await?;
    let space = node.claim_disk(Asker::Client(&project), node.room_to_save(&entry, &live))?;
    let saved = sandbox.save(&folder, first.name.as_ref().unwrap_or(&first.id)).await;
    saved.map_err(|error| ApiError::internal(&error))?;
    drop((turn, space, life));

    let SandboxRecord { cpus, memory_mib, disk_mib, user, folder: workdir, env, .. } =
        SandboxRecord::clone(&entry.facts());
    let traits = SandboxDefaults { cpus, memory_mib, disk_mib, user, folder: workdir, env };
    let saved = Saved { version, sandbox: entry.id.clone(), traits };
    // Its name, or the last place under the cap, may have been taken meanwhile.
    let recorded = claim().and_then(|now| {
        let id = if now.snapshot.is_some() { now.id.clone() } else { first.id };
        let new = TemplateRecord { id, snapshot: Some(saved), ..now.clone() };
        node.database.put_holding(&new)?;
        Ok((now, new))
    });
    let (old, new) =
        recorded.inspect_err(|_| drop(spawn_blocking(|| fs::remove_dir_all(folder))))?;
    node.database.sync().await?;
    if old.snapshot.is_some() {
        let home = node.installation.home.clone();
        spawn_blocking(move || catalog::discard(&home, &old).inspect_err(report::error));
    }
    let _ = node.measure_templates(&project.name).await.inspect_err(report::error);
    report::event(
        "saved",
        json!({ "sandbox": entry.id, "project": project.name, "snapshot": new.id }),
    );
    Ok(json_reply(StatusCode::CREATED, &describe(&new)))
}

pub fn list(node: &Node, project: &Project, request: &Request) -> ApiResult {
    let mut query = query(request);
    let (sandbox, name) = (query.remove("sandboxID"), query.remove("name"));
    let name = name.as_deref().map(catalog::untagged);
    let is_wanted = |it: &TemplateRecord| {
        let is_of = |saved: &Saved| sandbox.as_ref().is_none_or(|id| *id == saved.sandbox);
        it.snapshot.as_ref().is_some_and(is_of)
            && name.is_none_or(|name| name == it.id || Some(name) == it.name.as_deref())
    };
    let all = node.database.holdings(&project.name)?.into_iter();
    page(all.filter(is_wanted), query, |it| Ok(describe(it)))
}

fn describe(holding: &TemplateRecord) -> Value {
    json!({ "snapshotID": holding.id, "names": holding.name.as_slice() })
}
