//! Running sandboxes, saved for new ones to start from.

use std::fs;
use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::{catalog, page};
use crate::serve::body::{Request, json_reply, query, read_json};
use crate::serve::control::Others;
use crate::serve::database::Project;
use crate::serve::database::templates::{Holding, Saved, Traits};
use crate::serve::disk::Asker;
use crate::serve::entry::{Entry, Facts, Life};
use crate::serve::fleet::{Fleet, not_running};
use crate::serve::problem::{Outcome, Problem};
use crate::serve::{report, token};

#[derive(Deserialize)]
struct Wish {
    name: Option<String>,
    #[serde(flatten)]
    others: Others,
}

/// One with the name of an earlier one takes its place, and keeps its id.
pub async fn snapshot(
    fleet: Arc<Fleet>,
    project: Project,
    entry: Arc<Entry>,
    request: Request,
) -> Outcome {
    let wish: Wish = read_json(request).await?;
    wish.others.refuse(&json!({ "memory": true }))?;
    let claim = || catalog::claim(&fleet, &project, wish.name.as_deref(), true);

    let (_open, life) = (fleet.stay_open()?, entry.life.lock().await);
    let (Life::Running { sandbox, .. }, Some(live)) = (&*life, entry.live()) else {
        return Err(not_running(&life));
    };
    live.refuse_if_frozen()?;
    if sandbox.oversight().has_held_value() {
        let refusal = "the sandbox has held a secret's real value, and cannot be saved";
        return Err(Problem::new(StatusCode::CONFLICT, refusal));
    }
    let (first, version) = (claim()?, token::<8>()?);
    let folder = catalog::snapshots(&fleet.installation.home)?.join(&version);
    let turn = fleet.admission.queue(&project.name).await?;
    let space = fleet.claim_disk(Asker::Client(&project), fleet.room_to_save(&entry, &live))?;
    let saved = sandbox.save(&folder, first.name.as_ref().unwrap_or(&first.id)).await;
    saved.map_err(|error| Problem::internal(&error))?;
    drop((turn, space, life));

    let Facts { cpus, memory_mib, disk_mib, user, folder: workdir, env, .. } =
        Facts::clone(&entry.facts());
    let traits = Traits { cpus, memory_mib, disk_mib, user, folder: workdir, env };
    let saved = Saved { version, sandbox: entry.id.clone(), traits };
    // Its name, or the last place under the cap, may have been taken meanwhile.
    let recorded = claim().and_then(|now| {
        let id = if now.snapshot.is_some() { now.id.clone() } else { first.id };
        let new = Holding { id, snapshot: Some(saved), ..now.clone() };
        fleet.database.put_holding(&new)?;
        Ok((now, new))
    });
    let (old, new) =
        recorded.inspect_err(|_| drop(spawn_blocking(|| fs::remove_dir_all(folder))))?;
    fleet.database.sync().await?;
    if old.snapshot.is_some() {
        let home = fleet.installation.home.clone();
        spawn_blocking(move || catalog::discard(&home, &old).inspect_err(report::error));
    }
    let _ = fleet.measure_templates(&project.name).await.inspect_err(report::error);
    report::event(
        "saved",
        json!({ "sandbox": entry.id, "project": project.name, "snapshot": new.id }),
    );
    Ok(json_reply(StatusCode::CREATED, &describe(&new)))
}

pub fn list(fleet: &Fleet, project: &Project, request: &Request) -> Outcome {
    let mut query = query(request);
    let (sandbox, name) = (query.remove("sandboxID"), query.remove("name"));
    let name = name.as_deref().map(catalog::untagged);
    let is_wanted = |it: &Holding| {
        let is_of = |saved: &Saved| sandbox.as_ref().is_none_or(|id| *id == saved.sandbox);
        it.snapshot.as_ref().is_some_and(is_of)
            && name.is_none_or(|name| name == it.id || Some(name) == it.name.as_deref())
    };
    let all = fleet.database.holdings(&project.name)?.into_iter();
    page(all.filter(is_wanted), query, |it| Ok(describe(it)))
}

fn describe(holding: &Holding) -> Value {
    json!({ "snapshotID": holding.id, "names": holding.name.as_slice() })
}
