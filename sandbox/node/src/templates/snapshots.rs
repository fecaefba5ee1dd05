//! Saves a running sandbox as a snapshot, for new ones to start from. Each save is a build of
//! its snapshot, and takes one tag.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use bellglass_audit::Timestamp;
use bellglass_core::{SaveMode, report};
use tokio::task::spawn_blocking;

use super::details::{self, TemplateDetails};
use super::names::{TaggedName, parse_tags};
use super::{catalog, files, tags};
use crate::database::Project;
use crate::database::builds::{BuildFiles, BuildRecord, SandboxDefaults, Saved};
use crate::database::tags::DEFAULT_TAG;
use crate::database::templates::TemplateRecord;
use crate::disk::Asker;
use crate::error::{ServiceError, ServiceResult};
use crate::handle::SandboxHandle;
use crate::node::Node;
use crate::record::SandboxRecord;
use crate::running::OwnedGuest;
use crate::util::random_hex;
use crate::{bases, template_paths};

/// The save that one tag of a snapshot points at.
pub struct TaggedSnapshot {
    /// The snapshot's id, which all its tags share.
    pub id: String,
    /// The snapshot's name, if it has one.
    pub name: Option<String>,
    /// The tag.
    pub tag: String,
    /// The id of the sandbox that was saved.
    pub sandbox: String,
    /// When it was saved.
    pub saved_at: Timestamp,
}

/// A snapshot's folder, which no record names yet.
struct Written {
    /// The id that the snapshot gets, unless it replaces another.
    id: String,
    version: String,
    folder: PathBuf,
}

/// Writes a snapshot, records it, and deletes any earlier save that only its tag pointed at.
pub async fn take(
    node: Arc<Node>,
    project: Project,
    sandbox: Arc<SandboxHandle>,
    name: Option<String>,
    mode: SaveMode,
) -> ServiceResult<TaggedSnapshot> {
    let _not_draining = node.shutdown_guard()?;
    let job = {
        let node = node.clone();
        let project = project.clone();
        let name = name.clone();
        move |guest| write(node, project, guest, name, mode)
    };
    let Written { id, version, folder } = sandbox.owner.run(job).await?;

    let SandboxRecord {
        cpus, memory_mib, disk_mib, user, workdir, workdir_is_home_of, env, ..
    } = SandboxRecord::clone(&sandbox.record());
    let defaults =
        SandboxDefaults { cpus, memory_mib, disk_mib, user, workdir, workdir_is_home_of, env };
    let saved = Saved { version, sandbox: sandbox.id.clone(), defaults };
    // Its name, or the last place under the cap, may have been taken meanwhile.
    let recorded = node.blocking(move |node| {
        let (mut record, tag) = claim(node, &project, name.as_deref())?;
        if node.database.project_of_template(&record.id)?.is_none() {
            record.id = id;
        }
        record.builds += 1;
        let mut build = BuildRecord::new(&record.id, Timestamp::now())?;
        build.wanted_tags = vec![tag.clone()];
        let (sandbox, saved_at) = (saved.sandbox.clone(), build.created_at());
        let build = build.with_files(BuildFiles::Snapshot(saved));
        let deleted = node.database.publish_with_template(&record, &build)?;
        let snapshot = TaggedSnapshot { id: record.id, name: record.name, tag, sandbox, saved_at };
        Ok((snapshot, record.project, deleted))
    });
    let (snapshot, project, deleted) = match recorded.await {
        Ok(recorded) => recorded,
        Err(error) => {
            spawn_blocking(|| fs::remove_dir_all(folder));
            return Err(error);
        }
    };
    node.database.sync().await?;
    let _ = files::clean_up(&node, &project, deleted).await.inspect_err(report::error);
    tracing::info!(event = "saved", sandbox = sandbox.id, project, snapshot = snapshot.id);
    Ok(snapshot)
}

/// Returns the record of the snapshot that `NAME[:TAG]` names, which may be new, and the tag.
fn claim(
    node: &Node,
    project: &Project,
    name: Option<&str>,
) -> ServiceResult<(TemplateRecord, String)> {
    let wanted = name.map(TaggedName::split);
    let tag = wanted.as_ref().map_or(DEFAULT_TAG, TaggedName::tag_or_default).to_owned();
    let record = catalog::claim(node, project, wanted.map(|wanted| wanted.name), true)?;
    tags::check_room(node, &record, &parse_tags([tag.clone()])?)?;
    Ok((record, tag))
}

/// Lists each tag of a project's snapshots, or only those that `NAME[:TAG]` matches. It blocks.
pub fn list(
    node: &Node,
    project: &Project,
    name: Option<&str>,
) -> ServiceResult<Vec<TaggedSnapshot>> {
    let wanted = name.map(TaggedName::split);
    let mut snapshots = Vec::new();
    for details in details::all(node, project, true)? {
        let TemplateDetails { template: TemplateRecord { id, name, .. }, tags, .. } = &details;
        for tag in tags {
            let is_wanted = wanted.as_ref().is_none_or(|wanted| {
                (wanted.name == id || Some(wanted.name) == name.as_deref())
                    && wanted.tag.as_ref().is_none_or(|wanted| *wanted == tag.name)
            });
            if is_wanted
                && let Some(build) = details.tagged(&tag.name)
                && let Some(BuildFiles::Snapshot(saved)) = &build.files
            {
                snapshots.push(TaggedSnapshot {
                    id: id.clone(),
                    name: name.clone(),
                    tag: tag.name.clone(),
                    sandbox: saved.sandbox.clone(),
                    saved_at: build.created_at(),
                });
            }
        }
    }
    Ok(snapshots)
}

/// Saves the guest into a new folder. It runs as a job of the sandbox's owner.
async fn write(
    node: Arc<Node>,
    project: Project,
    guest: Arc<OwnedGuest>,
    name: Option<String>,
    mode: SaveMode,
) -> ServiceResult<Written> {
    guest.live.refuse_if_frozen()?;
    if guest.live.context().has_held_value() {
        return Err(ServiceError::conflict(
            "the sandbox has held a secret's real value, and cannot be saved",
        ));
    }
    let asker = project.clone();
    let claim_name = node.blocking(move |node| {
        let (record, _) = claim(node, &asker, name.as_deref())?;
        Ok((record, template_paths::snapshots(&node.installation.home)?))
    });
    let (record, snapshots) = claim_name.await?;
    let version = random_hex::<8>()?;
    let folder = snapshots.join(&version);

    let _turn = node.admission.queue(&project.name).await?;
    let store = bases::store_for(&guest.sandbox, &project.name);
    let live = guest.live.clone();
    let claim_space = node.blocking(move |node| {
        node.disk
            .claim(Asker::Client(&project), live.room_to_save(node.options.backend.profile(), mode))
    });
    let _space = claim_space.await?;
    let saved =
        guest.sandbox.save(&folder, store, record.name.as_ref().unwrap_or(&record.id), mode).await;
    saved.map_err(|error| ServiceError::not_saved(&error))?;
    Ok(Written { id: record.id, version, folder })
}
