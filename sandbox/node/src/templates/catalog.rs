//! Works out what a name means to a project, and keeps the files of its own templates and snapshots
//! in line with their records. All of it blocks.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use bellglass_audit::Timestamp;
use bellglass_core::limits::{CPUS, MEMORY_MIB};
use bellglass_core::{Home, ProcessDefaults};
use bellglass_setup::Installation;
use bellglass_storage::snapshot::paused::PARTIAL;
use bellglass_storage::template::{self, Name, Settings, Template};

use crate::database::templates::{BuildRecord, SandboxDefaults, Saved, TemplateRecord};
use crate::database::{Database, Project};
use crate::error::{ServiceError, ServiceResult};
use crate::node::Node;
use crate::template_paths::{ID_LEN, id_in, snapshots, stored_name, untagged};
use crate::util::random_hex;
use crate::{disk, quarantine};

/// How many templates a project may have, and again how many snapshots.
const MAX_TEMPLATES: u32 = 50;

/// One of a project's templates, with what its builds have made of it.
pub struct TemplateSummary {
    /// Its record.
    pub template: TemplateRecord,
    /// Its latest build.
    pub latest_build: Option<BuildRecord>,
    /// Its settings, once a build has succeeded.
    pub settings: Option<Settings>,
}

/// What a name stands for.
pub enum Found {
    Template(Template),
    /// The folder is not removed while the lock is held.
    Snapshot {
        defaults: SandboxDefaults,
        folder: PathBuf,
        lock: File,
    },
}

/// Finds the project's own template or snapshot by its name or id, or else the operator's template.
/// A tenant cannot name an image here.
pub fn find(node: &Node, project: &Project, name: &str) -> ServiceResult<Found> {
    let (home, name) = (&node.installation.home, untagged(name));
    let own = match node.database.template(&project.name, name)? {
        Some(TemplateRecord { snapshot: Some(saved), .. }) => {
            let folder = snapshots(home)?.join(&saved.version);
            let lock = File::open(&folder).and_then(|it| Ok(it.try_lock_shared().map(|()| it)?));
            let lock = lock.with_context(|| format!("cannot open {}", folder.display()))?;
            return Ok(Found::Snapshot { defaults: saved.defaults, folder, lock });
        }
        Some(record) => Template::find(home, &stored_name(&record.id))?,
        None => None,
    };
    let shared = name.parse().ok().filter(|name| id_in(name).is_none());
    let template = match (own, shared) {
        (None, Some(name)) => Template::find(home, &name)?,
        (own, _) => own,
    };
    template.map(Found::Template).ok_or_else(|| missing(name))
}

/// Returns whom a template's commands run as, and where. Code that was written for E2B expects
/// `base` to start as `user`, at home.
pub fn usual_process(template: &Template) -> ProcessDefaults {
    let mut process = template.settings.process.clone();
    if template.name().as_str() == "base" {
        process.user.get_or_insert_with(|| "user".into());
        process.workdir.get_or_insert_with(|| "/home/user".into());
    }
    process
}

/// Counts a sandbox that has started from `name`, if that is the project's own.
pub fn note_start(node: &Node, project: &Project, name: &str) -> Result<()> {
    let Some(mut template) = node.database.template(&project.name, untagged(name))? else {
        return Ok(());
    };
    template.starts += 1;
    template.last_started_at = Some(Timestamp::now());
    node.database.put_template(&template)
}

/// Returns the project's own template or snapshot with this name or id.
pub fn own(node: &Node, project: &Project, name: &str) -> Result<Option<TemplateRecord>> {
    node.database.template(&project.name, untagged(name))
}

/// Refuses vCPUs or memory that no sandbox of the project's can have.
pub fn check_shape(
    project: &Project,
    cpus: Option<u8>,
    memory_mib: Option<u32>,
) -> ServiceResult<()> {
    let (least, most) = (*MEMORY_MIB.start(), project.max_memory_mib.min(*MEMORY_MIB.end()));
    if cpus.is_none_or(|it| CPUS.contains(&it))
        && memory_mib.is_none_or(|it| (least..=most).contains(&it))
    {
        return Ok(());
    }
    Err(ServiceError::invalid(format!(
        "cpuCount must be from 1 to {}, and memoryMB from {least} to {most}",
        CPUS.end()
    )))
}

/// Returns the project's record with that name, or else a new one that is not yet in the database.
pub fn claim(
    node: &Node,
    project: &Project,
    name: Option<&str>,
    is_snapshot: bool,
) -> ServiceResult<TemplateRecord> {
    let name = name.map(untagged);
    let (kind, other) =
        if is_snapshot { ("snapshot", "template") } else { ("template", "snapshot") };
    if let Some(name) = name {
        if name.contains(':') {
            return Err(ServiceError::unsupported(format!("a {kind}'s tags")));
        }
        name.parse::<Name>().map_err(ServiceError::invalid)?;
        match node.database.template(&project.name, name)? {
            Some(old) if old.snapshot.is_some() == is_snapshot => return Ok(old),
            Some(_) => {
                let taken =
                    format!("{name} is the name of a {other}; delete that, or choose another");
                return Err(ServiceError::conflict(taken));
            }
            None => {}
        }
    }
    if node.database.count_templates(&project.name, is_snapshot)? >= MAX_TEMPLATES {
        return Err(ServiceError::over_cap(format!(
            "that would pass the project's cap of {MAX_TEMPLATES} {kind}s; delete one"
        )));
    }
    Ok(TemplateRecord {
        id: random_hex::<ID_LEN>()?,
        project: project.name.clone(),
        name: name.map(str::to_owned),
        created_at: Timestamp::now(),
        snapshot: None,
        builds: 0,
        starts: 0,
        last_started_at: None,
    })
}

/// Returns the id of what a name means to a project, and whether that is the operator's.
pub fn resolve(node: &Node, project: &Project, name: &str) -> ServiceResult<(String, bool)> {
    match find(node, project, name)? {
        Found::Template(template) if id_in(template.name()).is_none() => {
            Ok((template.name().to_string(), true))
        }
        _ => Ok((own(node, project, name)?.ok_or_else(|| missing(name))?.id, false)),
    }
}

/// Lists a project's templates, without its snapshots.
pub fn summaries(node: &Node, project: &Project) -> Result<Vec<TemplateSummary>> {
    let mut summaries = Vec::new();
    for template in node.database.templates(&project.name)? {
        if template.snapshot.is_none() {
            let latest_build = node.database.builds_of(&template.id)?.pop();
            let stored = Template::find(&node.installation.home, &stored_name(&template.id))?;
            summaries.push(TemplateSummary {
                template,
                latest_build,
                settings: stored.map(|stored| stored.settings),
            });
        }
    }
    Ok(summaries)
}

/// Deletes the record of a project's template or snapshot, and returns it for [`discard`].
pub fn remove_record(node: &Node, project: &Project, name: &str) -> ServiceResult<TemplateRecord> {
    match own(node, project, name)? {
        Some(template) => {
            node.database.remove_template(&template.id)?;
            Ok(template)
        }
        None if find(node, project, name).is_ok() => {
            Err(ServiceError::Forbidden(format!("the template {name} is the operator's")))
        }
        None => Err(missing(name)),
    }
}

/// Measures how much of the disk a project's templates and snapshots take. It may take long.
pub fn measure(node: &Node, project: &str) -> Result<()> {
    let mut bytes = 0;
    for template in node.database.templates(project)? {
        bytes += disk::size_of_folder(&folder_of(&node.installation.home, &template)?);
    }
    node.disk.set_templates(project, bytes);
    Ok(())
}

/// Removes a project that has no sandboxes, and its templates and snapshots. Blocks.
pub fn remove_project(home: &Home, database: &Database, name: &str) -> Result<()> {
    let records = database.templates(name)?;
    database.remove_project(name)?;
    records.iter().try_for_each(|record| discard(home, record))
}

/// Removes its files, once no sandbox is just starting from them. Blocks.
pub fn discard(home: &Home, record: &TemplateRecord) -> Result<()> {
    if let Some(Saved { version, .. }) = &record.snapshot {
        let folder = snapshots(home)?.join(version);
        let lock = File::open(&folder)?;
        lock.lock()?;
        return Ok(fs::remove_dir_all(folder)?);
    }
    let name = stored_name(&record.id);
    let is_stored = || home.templates().join(name.as_str()).is_symlink();
    // It may never have been built, or its build may be removing it too.
    template::remove(home, &name).or_else(|error| if is_stored() { Err(error) } else { Ok(()) })
}

/// Sets aside the snapshots that the database does not name, and reports such templates. The database
/// may be an older backup, so only an unfinished snapshot is deleted. Nothing may be under way.
pub fn sweep(installation: &Installation, database: &Database) -> Result<()> {
    let (home, mut kept) = (&installation.home, HashSet::new());
    let mut has_unreadable = false;
    for record in database.all_templates()? {
        match record {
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

/// Returns the folder with the files of a snapshot, or of a template's present generation.
fn folder_of(home: &Home, record: &TemplateRecord) -> Result<PathBuf> {
    Ok(match &record.snapshot {
        Some(saved) => snapshots(home)?.join(&saved.version),
        None => home.templates().join(stored_name(&record.id).as_str()),
    })
}

/// Returns the refusal of a name that means nothing to a project.
pub fn missing(name: &str) -> ServiceError {
    ServiceError::not_found(format!("there is no template named {name:?}"))
}
