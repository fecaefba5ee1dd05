//! What a name means to a project, and where the files of its own templates and snapshots are.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use bellglass_audit::Timestamp;
use bellglass_core::limits::DEFAULT_DISK_SIZE;
use bellglass_core::{Home, ProcessDefaults, report};
use bellglass_setup::Installation;
use bellglass_storage::snapshot::paused::PARTIAL;
use bellglass_storage::template::{self, Name, Template};
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::page;
use crate::body::{Request, json_reply, no_content, query};
use crate::control::describe::ENVD_VERSION;
use crate::database::templates::{SandboxDefaults, Saved, TemplateRecord};
use crate::database::{Database, Project};
use crate::error::{ApiError, ApiResult};
use crate::node::Node;
use crate::{quarantine, token};

/// Of templates, and again of snapshots.
const MAX_HOLDINGS: u32 = 50;

/// With its id, this is the name of a project's template in the store.
const STORED: &str = "project.";
const ID_LEN: usize = 10;

/// The only tag, which E2B gives whatever has no other.
const USUAL_TAG: &str = ":default";

pub enum Found {
    Template(Template),
    /// The folder is not removed while the lock is held.
    Snapshot {
        traits: SandboxDefaults,
        folder: PathBuf,
        lock: File,
    },
}

/// The project's own by that name or id, or else the operator's. A tenant cannot name an image here.
pub fn find(node: &Node, project: &Project, name: &str) -> ApiResult<Found> {
    let (home, name) = (&node.installation.home, untagged(name));
    let own = match node.database.holding(&project.name, name)? {
        Some(TemplateRecord { snapshot: Some(saved), .. }) => {
            let folder = snapshots(home)?.join(&saved.version);
            let lock = File::open(&folder).and_then(|it| Ok(it.try_lock_shared().map(|()| it)?));
            let lock = lock.with_context(|| format!("cannot open {}", folder.display()))?;
            return Ok(Found::Snapshot { traits: saved.traits, folder, lock });
        }
        Some(holding) => Template::find(home, &stored_name(&holding.id))?,
        None => None,
    };
    let shared = name.parse().ok().filter(|name| id_in(name).is_none());
    let template = match (own, shared) {
        (None, Some(name)) => Template::find(home, &name)?,
        (own, _) => own,
    };
    template.map(Found::Template).ok_or_else(|| missing(name))
}

/// Code that was written for E2B expects `base` to start as `user`, at home.
pub fn usual_process(template: &Template) -> ProcessDefaults {
    let mut process = template.settings.process.clone();
    if template.name().as_str() == "base" {
        process.user.get_or_insert_with(|| "user".into());
        process.workdir.get_or_insert_with(|| "/home/user".into());
    }
    process
}

/// Counts a sandbox that has started from `name`, if that is the project's own.
pub fn note_start(node: &Node, project: &Project, name: &str) {
    let note = || {
        let Some(old) = node.database.holding(&project.name, untagged(name))? else {
            return Ok(());
        };
        let (starts, last_started_at) = (old.starts + 1, Some(Timestamp::now()));
        node.database.put_holding(&TemplateRecord { starts, last_started_at, ..old })
    };
    let _ = note().inspect_err(report::error);
}

pub fn own(node: &Node, project: &Project, name: &str) -> ApiResult<TemplateRecord> {
    node.database.holding(&project.name, untagged(name))?.ok_or_else(|| missing(name))
}

/// What the project has by that name, or else a new one that is not yet in the database.
pub fn claim(
    node: &Node,
    project: &Project,
    name: Option<&str>,
    is_snapshot: bool,
) -> ApiResult<TemplateRecord> {
    let (name, kinds) = (name.map(untagged), ["template", "snapshot"]);
    let (kind, other) = (kinds[usize::from(is_snapshot)], kinds[usize::from(!is_snapshot)]);
    if let Some(name) = name {
        if name.contains(':') {
            return Err(ApiError::unsupported(format!("a {kind}'s tags")));
        }
        name.parse::<Name>().map_err(ApiError::invalid)?;
        match node.database.holding(&project.name, name)? {
            Some(old) if old.snapshot.is_some() == is_snapshot => return Ok(old),
            Some(_) => {
                let taken =
                    format!("{name} is the name of a {other}; delete that, or choose another");
                return Err(ApiError::new(StatusCode::CONFLICT, taken));
            }
            None => {}
        }
    }
    if node.database.count_holdings(&project.name, is_snapshot)? >= MAX_HOLDINGS {
        return Err(ApiError::over_cap(format!(
            "that would pass the project's cap of {MAX_HOLDINGS} {kind}s; delete one"
        )));
    }
    Ok(TemplateRecord {
        id: token::<ID_LEN>()?,
        project: project.name.clone(),
        name: name.map(str::to_owned),
        created_at: Timestamp::now(),
        snapshot: None,
        builds: 0,
        starts: 0,
        last_started_at: None,
    })
}

pub fn exists(node: &Node, project: &Project, name: &str) -> ApiResult {
    let id = match find(node, project, name)? {
        Found::Template(it) if id_in(it.name()).is_none() => {
            json!({ "templateID": it.name(), "public": true })
        }
        _ => json!({ "templateID": own(node, project, name)?.id, "public": false }),
    };
    Ok(json_reply(StatusCode::OK, &id))
}

pub fn list(node: &Node, project: &Project, request: &Request) -> ApiResult {
    let all = node.database.holdings(&project.name)?.into_iter();
    page(all.filter(|it| it.snapshot.is_none()), query(request), |it| describe(node, it))
}

/// One that has never been built has no shape.
fn describe(node: &Node, holding: &TemplateRecord) -> Result<Value> {
    let latest = node.database.builds_of(&holding.id)?.pop();
    let settings = Template::find(&node.installation.home, &stored_name(&holding.id))?;
    let (cpus, memory_mib, disk) = settings.map_or((0, 0, 0), |Template { settings, .. }| {
        (settings.cpus, settings.memory_mib, settings.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0)
    });
    Ok(json!({
        "templateID": holding.id,
        "names": holding.name.as_slice(),
        "aliases": holding.name.as_slice(),
        "public": false,
        "buildID": latest.as_ref().map_or("", |build| &build.id),
        "buildStatus": latest.as_ref().map_or("waiting", |build| build.status.name()),
        "buildCount": holding.builds,
        "cpuCount": cpus,
        "memoryMB": memory_mib,
        "diskSizeMB": disk >> 20,
        "envdVersion": ENVD_VERSION,
        "createdAt": holding.created_at,
        "createdBy": null,
        "updatedAt": latest.as_ref().map_or(holding.created_at, |build| build.updated_at),
        "spawnCount": holding.starts,
        "lastSpawnedAt": holding.last_started_at,
    }))
}

/// Sandboxes that run from it carry on. Its builds notice, and stop.
pub async fn delete(node: &Node, project: &Project, name: &str) -> ApiResult {
    let holding = match own(node, project, name) {
        Err(_) if find(node, project, name).is_ok() => {
            let refusal = format!("the template {name} is the operator's");
            return Err(ApiError::new(StatusCode::FORBIDDEN, refusal));
        }
        holding => holding?,
    };
    node.database.remove_holding(&holding.id)?;
    node.database.sync().await?;
    node.templates.uploads.discard(&holding);
    report::event("template_removed", json!({ "template": holding.id, "project": project.name }));
    let home = node.installation.home.clone();
    spawn_blocking(move || discard(&home, &holding)).await.context("the removal failed")??;
    node.measure_templates(&project.name).await?;
    Ok(no_content())
}

/// Removes a project that has no sandboxes, and its templates and snapshots. Blocks.
pub fn remove_project(home: &Home, database: &Database, name: &str) -> Result<()> {
    let holdings = database.holdings(name)?;
    database.remove_project(name)?;
    holdings.iter().try_for_each(|holding| discard(home, holding))
}

/// Removes its files, once no sandbox is just starting from them. Blocks.
pub fn discard(home: &Home, holding: &TemplateRecord) -> Result<()> {
    if let Some(Saved { version, .. }) = &holding.snapshot {
        let folder = snapshots(home)?.join(version);
        let lock = File::open(&folder)?;
        lock.lock()?;
        return Ok(fs::remove_dir_all(folder)?);
    }
    let name = stored_name(&holding.id);
    let is_stored = || home.templates().join(name.as_str()).is_symlink();
    // It may never have been built, or its build may be removing it too.
    template::remove(home, &name).or_else(|error| if is_stored() { Err(error) } else { Ok(()) })
}

/// Sets aside the snapshots that the database does not name, and reports such templates. The database
/// may be an older backup, so only an unfinished snapshot is deleted. Nothing may be under way.
pub fn sweep(installation: &Installation, database: &Database) -> Result<()> {
    let (home, mut kept) = (&installation.home, HashSet::new());
    let mut has_unreadable = false;
    for holding in database.all_holdings()? {
        match holding {
            Ok(it) => _ = kept.insert(it.snapshot.map_or(it.id, |saved| saved.version)),
            Err(error) => {
                quarantine::report_left("a template or a snapshot", &error);
                has_unreadable = true;
            }
        }
    }
    let unrecorded = anyhow!("the database has no record of it");
    for entry in fs::read_dir(snapshots(home)?)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(PARTIAL) {
            fs::remove_dir_all(entry.path())?;
        } else if !kept.contains(&name) && !has_unreadable {
            quarantine::set_aside(home, &entry.path(), &unrecorded);
        }
    }
    for summary in template::list(installation)? {
        if id_in(&summary.name).is_some_and(|id| !kept.contains(id)) && !has_unreadable {
            let why = anyhow!("{unrecorded}; `bellglass template rm` removes it");
            quarantine::report_left(&format!("the template {}", summary.name), &why);
        }
    }
    Ok(())
}

/// The folder with the files of a snapshot, or of a template's present generation.
pub fn folder_of(home: &Home, holding: &TemplateRecord) -> Result<PathBuf> {
    Ok(match &holding.snapshot {
        Some(saved) => snapshots(home)?.join(&saved.version),
        None => home.templates().join(stored_name(&holding.id).as_str()),
    })
}

/// Whether a name in the store of templates is that of a project's template.
pub fn is_projects(stored: &str) -> bool {
    stored.parse().is_ok_and(|name| id_in(&name).is_some())
}

pub fn snapshots(home: &Home) -> Result<PathBuf> {
    let folder = home.daemon().join("snapshots");
    home.make_folder(&folder)?;
    Ok(folder)
}

pub fn stored_name(id: &str) -> Name {
    format!("{STORED}{id}").parse().expect("an id is letters and digits")
}

fn id_in(stored: &Name) -> Option<&str> {
    let is_id = |id: &&str| id.len() == 2 * ID_LEN && id.bytes().all(|it| it.is_ascii_hexdigit());
    stored.as_str().strip_prefix(STORED).filter(is_id)
}

pub fn untagged(name: &str) -> &str {
    name.strip_suffix(USUAL_TAG).unwrap_or(name)
}

fn missing(name: &str) -> ApiError {
    ApiError::not_found(format!("there is no template named {name:?}"))
}
