//! Keeps the files of projects' templates and snapshots in line with their records.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use bellglass_build::CacheOwner;
use bellglass_core::Home;
use bellglass_policy::Size;
use bellglass_setup::Installation;
use bellglass_storage::snapshot::bases;
use bellglass_storage::snapshot::paused::PARTIAL;
use bellglass_storage::template::{self, Name};
use tokio::task::spawn_blocking;

use crate::database::Database;
use crate::database::builds::{BuildFiles, BuildRecord};
use crate::node::Node;
use crate::template_paths::{is_projects, snapshots};
use crate::{disk, quarantine};

/// Removes the files of builds whose records have been deleted, and measures what their project has
/// left. What the caller has written to the database is on the disk when this returns.
pub async fn clean_up(node: &Arc<Node>, project: &str, deleted: Vec<BuildRecord>) -> Result<()> {
    node.database.sync().await?;
    let node = node.clone();
    let project = project.to_owned();
    let work = move || {
        let discarded = discard(&node.installation.home, &node.database, &deleted);
        discarded.and(measure(&node, &project))
    };
    spawn_blocking(work).await?
}

/// Measures how much of the disk a project's templates, snapshots and step cache take. It may block
/// for long.
pub fn measure(node: &Node, project: &str) -> Result<()> {
    // This drops only what has been idle for too long. Each build holds the cache to its size.
    CacheOwner::project(project, Size(u64::MAX)).trim(&node.installation.home);
    let mut bytes = disk::size_of_folder(&node.installation.home.step_cache(Some(project)));
    let bases = bases::folder_of(&node.installation.home, project);
    bytes += bases.map_or(0, |folder| disk::size_of_folder(&folder));
    for template in node.database.templates(project)? {
        for files in node.database.builds_of(&template.id)?.iter().flat_map(|build| &build.files) {
            bytes += disk::size_of_folder(&path_of(&node.installation.home, files)?);
        }
    }
    node.disk.set_templates(project, bytes);
    Ok(())
}

/// Removes a project that has no sandboxes, with its templates, snapshots and step cache. It blocks.
pub fn remove_project(home: &Home, database: &Database, name: &str) -> Result<()> {
    database.upgrade_untagged_records()?;
    let mut builds = Vec::new();
    for template in database.templates(name)? {
        builds.extend(database.builds_of(&template.id)?);
    }
    database.remove_project(name)?;
    let step_cache = home.step_cache(Some(name));
    if step_cache.exists() {
        fs::remove_dir_all(step_cache)?;
    }
    discard(home, database, &builds)
}

/// Returns whether the store has a template of this name. It blocks.
pub fn is_stored(home: &Home, name: &Name) -> bool {
    home.templates().join(name.as_str()).is_symlink()
}

/// Removes a template from the store, if it is there. It blocks.
pub fn remove_stored(home: &Home, name: &Name) -> Result<()> {
    match template::remove(home, name) {
        Err(error) if is_stored(home, name) => Err(error),
        _ => Ok(()),
    }
}

/// Removes the files of `builds`, once no sandbox is just starting from them. It blocks.
///
/// Their records' deletion is synced first, so that no power cut brings back a record without its
/// files. One failure does not keep the other builds' files, since no record names them any longer.
pub fn discard(home: &Home, database: &Database, builds: &[BuildRecord]) -> Result<()> {
    if !builds.is_empty() {
        database.sync_now()?;
    }
    let mut outcome = Ok(());
    for files in builds.iter().flat_map(|build| &build.files) {
        outcome = outcome.and(remove_files(home, files));
    }
    outcome
}

fn remove_files(home: &Home, files: &BuildFiles) -> Result<()> {
    if let BuildFiles::Template(name) = files {
        return remove_stored(home, name);
    }
    let folder = path_of(home, files)?;
    let lock = File::open(&folder)?;
    lock.lock()?;
    Ok(fs::remove_dir_all(folder)?)
}

/// Sets aside the snapshots that the database does not name, and reports such templates. The database
/// may be an older backup, so only an unfinished snapshot is deleted. Nothing may be under way.
pub fn sweep(installation: &Installation, database: &Database) -> Result<()> {
    let home = &installation.home;
    let mut recorded = HashSet::new();
    let mut unreadable = Vec::new();
    for template in database.all_templates()? {
        match template {
            Ok(template) => {
                // A snapshot whose upgrade has failed still has its files in its own record.
                let saved = template.untagged_snapshot.map(BuildFiles::Snapshot);
                recorded.extend(saved.map(|files| path_of(home, &files)).transpose()?);
            }
            Err(error) => unreadable.push(error),
        }
    }
    for build in database.all_builds_with_files()? {
        match build {
            Ok(build) => recorded.extend(build.files.map(|it| path_of(home, &it)).transpose()?),
            Err(error) => unreadable.push(error),
        }
    }
    for error in &unreadable {
        quarantine::report_left("a template or a snapshot", error);
    }
    let is_stray = |path: &PathBuf| unreadable.is_empty() && !recorded.contains(path);

    let unrecorded = anyhow!("the database has no record of it");
    for entry in fs::read_dir(snapshots(home)?)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(PARTIAL.as_bytes()) {
            fs::remove_dir_all(entry.path())?;
        } else if is_stray(&entry.path()) {
            quarantine::set_aside(home, &entry.path(), &unrecorded);
        }
    }
    for summary in template::list(installation)? {
        let name = summary.name.as_str();
        if is_projects(name) && is_stray(&home.templates().join(name)) {
            let why = anyhow!("{unrecorded}; `bellglass template rm` removes it");
            quarantine::report_left(&format!("the template {name}"), &why);
        }
    }
    Ok(())
}

/// Returns the folder of a snapshot, or the link to a template's.
pub fn path_of(home: &Home, files: &BuildFiles) -> Result<PathBuf> {
    Ok(match files {
        BuildFiles::Snapshot(saved) => snapshots(home)?.join(&saved.version),
        BuildFiles::Template(name) => home.templates().join(name.as_str()),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use bellglass_audit::Timestamp;

    use super::*;

    #[test]
    fn no_file_is_deleted_until_the_database_is_synced() {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let database = Database::open(&home).unwrap();
        let name: Name = "app".parse().unwrap();
        home.make_folder(&home.templates()).unwrap();
        symlink("../generations/1", home.templates().join("app")).unwrap();
        let files = BuildFiles::Template(name.clone());
        let builds = [BuildRecord::new("id", Timestamp::now()).unwrap().with_files(files)];

        let [log, away] = ["state.sqlite-wal", "away"].map(|name| home.daemon().join(name));
        fs::rename(&log, &away).unwrap();
        assert!(discard(&home, &database, &builds).is_err() && is_stored(&home, &name));
        fs::rename(&away, &log).unwrap();
        assert!(discard(&home, &database, &builds).is_ok() && !is_stored(&home, &name));
    }
}
