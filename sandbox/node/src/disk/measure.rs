//! Measures what each project has stored beside its sandboxes: templates, snapshots and ended logs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use bellglass_storage::snapshot::IMAGE;
use tokio::task::spawn_blocking;

use crate::database::Database;
use crate::node::Node;
use crate::{lock, templates};

/// How many bytes the files below `folder` take. Each link to a file counts for its part of it, so
/// an image that a template shares with paused sandboxes is counted once.
pub fn size_of_folder(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| size_of(&entry)).sum()
}

/// How many bytes a saved guest's memory and disk take, without its image.
pub fn size_of_saved_guest(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name() != IMAGE).map(|entry| size_of(&entry)).sum()
}

/// A file that has just been deleted takes nothing.
fn size_of(entry: &fs::DirEntry) -> u64 {
    match entry.metadata() {
        Ok(found) if found.is_dir() => size_of_folder(&entry.path()),
        Ok(found) => found.blocks() * 512 / found.nlink().max(1),
        Err(_) => 0,
    }
}

impl Node {
    /// Measures a project's templates and snapshots anew.
    pub async fn measure_templates(&self, project: &str) -> Result<()> {
        let (home, database) = (self.installation.home.clone(), self.database.clone());
        let name = project.to_owned();
        let measure = move || {
            let mut bytes = 0;
            for holding in database.holdings(&name)? {
                bytes += size_of_folder(&templates::folder_of(&home, &holding)?);
            }
            anyhow::Ok(bytes)
        };
        let bytes = spawn_blocking(measure).await??;
        lock(&self.disk.stored).entry(project.to_owned()).or_default().templates_and_snapshots =
            bytes;
        Ok(())
    }

    /// Measures all that every project has stored. `database` is a connection of its own, since a
    /// project may have so many logs that reading their names would hold up requests.
    pub async fn measure_all(&self, database: &Database) -> Result<()> {
        for project in self.database.projects()? {
            self.measure_templates(&project.name).await?;
            let (store, database) = (self.installation.home.audit_logs()?, database.clone());
            let name = project.name.clone();
            let measure = move || {
                let logs = database.past_logs(&name, u32::MAX)?;
                let ids = logs.into_iter().filter_map(|(_, log)| log.parse().ok());
                anyhow::Ok(ids.map(|log| store.size_on_disk(log)).sum())
            };
            let bytes = spawn_blocking(measure).await??;
            lock(&self.disk.stored).entry(project.name).or_default().ended_logs = bytes;
        }
        Ok(())
    }
}
