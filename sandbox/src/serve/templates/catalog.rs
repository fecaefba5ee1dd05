//! What a name means to a project, and where the files of its own templates and snapshots are.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use bellglass_audit::Timestamp;
use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::page;
use crate::limits::DEFAULT_DISK_SIZE;
use crate::serve::body::{Request, json_reply, no_content, query};
use crate::serve::control::describe::ENVD_VERSION;
use crate::serve::database::templates::{Holding, Saved, Traits};
use crate::serve::database::{Database, Project};
use crate::serve::fleet::Fleet;
use crate::serve::problem::{Outcome, Problem};
use crate::serve::{quarantine, report, token};
use crate::snapshot::paused::PARTIAL;
use crate::template::{self, Name, Process};
use crate::{Home, Installation, Template};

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
        traits: Traits,
        folder: PathBuf,
        lock: File,
    },
}

/// The project's own by that name or id, or else the operator's. A tenant cannot name an image here.
pub fn find(fleet: &Fleet, project: &Project, name: &str) -> Outcome<Found> {
    let (home, name) = (&fleet.installation.home, untagged(name));
    let own = match fleet.database.holding(&project.name, name)? {
        Some(Holding { snapshot: Some(saved), .. }) => {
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
pub fn usual_process(template: &Template) -> Process {
    let mut process = template.settings.process.clone();
    if template.name().as_str() == "base" {
        process.user.get_or_insert_with(|| "user".into());
        process.workdir.get_or_insert_with(|| "/home/user".into());
    }
    process
}

/// Counts a sandbox that has started from `name`, if that is the project's own.
pub fn note_start(fleet: &Fleet, project: &Project, name: &str) {
    let note = || {
        let Some(old) = fleet.database.holding(&project.name, untagged(name))? else {
            return Ok(());
        };
        let (starts, last_started_at) = (old.starts + 1, Some(Timestamp::now()));
        fleet.database.put_holding(&Holding { starts, last_started_at, ..old })
    };
    let _ = note().inspect_err(report::error);
}

pub fn own(fleet: &Fleet, project: &Project, name: &str) -> Outcome<Holding> {
    fleet.database.holding(&project.name, untagged(name))?.ok_or_else(|| missing(name))
}

/// What the project has by that name, or else a new one that is not yet in the database.
pub fn claim(
    fleet: &Fleet,
    project: &Project,
    name: Option<&str>,
    is_snapshot: bool,
) -> Outcome<Holding> {
    let (name, kinds) = (name.map(untagged), ["template", "snapshot"]);
    let (kind, other) = (kinds[usize::from(is_snapshot)], kinds[usize::from(!is_snapshot)]);
    if let Some(name) = name {
        if name.contains(':') {
            return Err(Problem::unsupported(format!("a {kind}'s tags")));
        }
        name.parse::<Name>().map_err(Problem::invalid)?;
        match fleet.database.holding(&project.name, name)? {
            Some(old) if old.snapshot.is_some() == is_snapshot => return Ok(old),
            Some(_) => {
                let taken =
                    format!("{name} is the name of a {other}; delete that, or choose another");
                return Err(Problem::new(StatusCode::CONFLICT, taken));
            }
            None => {}
        }
    }
    if fleet.database.count_holdings(&project.name, is_snapshot)? >= MAX_HOLDINGS {
        return Err(Problem::over_cap(format!(
            "that would pass the project's cap of {MAX_HOLDINGS} {kind}s; delete one"
        )));
    }
    Ok(Holding {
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

pub fn exists(fleet: &Fleet, project: &Project, name: &str) -> Outcome {
    let id = match find(fleet, project, name)? {
        Found::Template(it) if id_in(it.name()).is_none() => {
            json!({ "templateID": it.name(), "public": true })
        }
        _ => json!({ "templateID": own(fleet, project, name)?.id, "public": false }),
    };
    Ok(json_reply(StatusCode::OK, &id))
}

pub fn list(fleet: &Fleet, project: &Project, request: &Request) -> Outcome {
    let all = fleet.database.holdings(&project.name)?.into_iter();
    page(all.filter(|it| it.snapshot.is_none()), query(request), |it| describe(fleet, it))
}

/// One that has never been built has no shape.
fn describe(fleet: &Fleet, holding: &Holding) -> Result<Value> {
    let latest = fleet.database.builds_of(&holding.id)?.pop();
    let settings = Template::find(&fleet.installation.home, &stored_name(&holding.id))?;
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
pub async fn delete(fleet: &Fleet, project: &Project, name: &str) -> Outcome {
    let holding = match own(fleet, project, name) {
        Err(_) if find(fleet, project, name).is_ok() => {
            let refusal = format!("the template {name} is the operator's");
            return Err(Problem::new(StatusCode::FORBIDDEN, refusal));
        }
        holding => holding?,
    };
    fleet.database.remove_holding(&holding.id)?;
    fleet.database.sync().await?;
    fleet.templates.uploads.discard(&holding);
    report::event("template_removed", json!({ "template": holding.id, "project": project.name }));
    let home = fleet.installation.home.clone();
    spawn_blocking(move || discard(&home, &holding)).await.context("the removal failed")??;
    fleet.measure_templates(&project.name).await?;
    Ok(no_content())
}

/// Removes a project that has no sandboxes, and its templates and snapshots. Blocks.
pub fn remove_project(home: &Home, database: &Database, name: &str) -> Result<()> {
    let holdings = database.holdings(name)?;
    database.remove_project(name)?;
    holdings.iter().try_for_each(|holding| discard(home, holding))
}

/// Removes its files, once no sandbox is just starting from them. Blocks.
pub fn discard(home: &Home, holding: &Holding) -> Result<()> {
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
pub fn folder_of(home: &Home, holding: &Holding) -> Result<PathBuf> {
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

fn missing(name: &str) -> Problem {
    Problem::not_found(format!("there is no template named {name:?}"))
}
