//! Chooses where the bases of a sandbox are kept when it is saved, and removes those that nothing
//! needs any more.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellglass_sandbox::Sandbox;
use bellglass_storage::snapshot::paused::{self, PARTIAL};
use bellglass_storage::snapshot::{BaseStore, bases};

use crate::node::Node;
use crate::template_paths::{self, is_projects};

/// Returns the store for the bases of one of `project`'s sandboxes.
pub fn store_for(sandbox: &Sandbox, project: &str) -> BaseStore {
    if is_projects(&sandbox.spec().template) {
        BaseStore::Project(project.to_owned())
    } else {
        BaseStore::ProjectAndOperator(project.to_owned())
    }
}

/// Removes the bases that no paused sandbox, no snapshot and nothing in the quarantine names. It
/// blocks.
pub fn collect(node: &Node) -> Result<()> {
    let home = &node.installation.home;
    let quarantine = home.daemon().join("quarantine");
    // The quarantine comes last, since a folder may move there during the listing.
    let parents = [node.paused_folders(), template_paths::snapshots(home)?, quarantine.clone()];
    let bases_of = |folder: PathBuf| match paused::bases_of(&folder) {
        // A damaged manifest may be why a folder is in quarantine, and must not stop every collection.
        Err(error) if error.is::<serde_json::Error>() && folder.starts_with(&quarantine) => {
            Ok(None)
        }
        bases => bases,
    };
    let folders = parents.into_iter().flat_map(saved_folders_in);
    let needed = folders.filter_map(|folder| folder.and_then(bases_of).transpose());
    bases::collect(home, needed).context("cannot tell which bases of saved sandboxes are unused")
}

fn saved_folders_in(parent: PathBuf) -> Vec<Result<PathBuf>> {
    let entries = match fs::read_dir(&parent) {
        Ok(entries) => entries,
        Err(error) if error.kind() == ErrorKind::NotFound => return Vec::new(),
        Err(error) => return vec![Err(error.into())],
    };
    let paths = entries.map(|entry| Ok(entry?.path()));
    let is_partial = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(PARTIAL.as_bytes()))
    };
    paths.filter(|path| !path.as_ref().is_ok_and(is_partial)).collect()
}
