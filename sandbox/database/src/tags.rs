//! The tags of projects' templates and snapshots, which say what build a name stands for.
//!
//! A tag points at one build that has files. A build that loses its last tag can still be named by
//! its id for a while, since a client may have just looked the tag up. Each change here returns the
//! builds that it has deleted, whose files the caller must then remove.

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_core::report;
use bellglass_storage::template::Template;
use rusqlite::{Connection, TransactionBehavior};

use crate::Database;
use crate::builds::{BuildFiles, BuildRecord, BuildStatus, Line};
use crate::template_paths::untagged_stored_name;
use crate::templates::TemplateRecord;

/// The migration that adds tags. A build's `last_tagged_at` is null unless it has files.
pub const SCHEMA: &str = "
    CREATE TABLE tags (
        template TEXT NOT NULL REFERENCES templates ON DELETE CASCADE,
        tag TEXT NOT NULL,
        build TEXT NOT NULL REFERENCES builds ON DELETE CASCADE,
        assigned_at INTEGER NOT NULL,
        PRIMARY KEY (template, tag)
    ) STRICT, WITHOUT ROWID;
    CREATE INDEX tags_of_build ON tags (build);
    ALTER TABLE builds ADD last_tagged_at INTEGER;
";

/// The tag that a name without one stands for.
pub const DEFAULT_TAG: &str = "default";

/// How many of a template's builds are kept once they have no tag. A snapshot keeps none, since its
/// clients are never given a build's id.
const KEPT_UNTAGGED: u32 = 3;

/// One tag of a template or a snapshot.
#[derive(Clone)]
pub struct Tag {
    /// The tag itself, such as `v1`.
    pub name: String,
    /// The id of the build that it points at.
    pub build: String,
    /// When it began to point there.
    pub assigned_at: Timestamp,
}

impl Database {
    /// Lists a template's tags, by their names.
    pub fn tags_of(&self, template: &str) -> Result<Vec<Tag>> {
        let connection = self.connection();
        let sql = "SELECT tag, build, assigned_at FROM tags WHERE template = ? ORDER BY tag";
        let mut statement = connection.prepare_cached(sql)?;
        let tags = statement.query_map([template], |row| {
            let (name, build, assigned_at) = <(String, String, i64)>::try_from(row)?;
            Ok(Tag { name, build, assigned_at: Timestamp(assigned_at.cast_unsigned()) })
        })?;
        Ok(tags.collect::<Result<_, _>>()?)
    }

    /// Reads the build that `tag` points at, or else the build with files whose id it is.
    pub fn tagged_build(&self, template: &str, tag: &str) -> Result<Option<BuildRecord>> {
        let sql = "SELECT id, facts FROM builds WHERE template = ?1 AND last_tagged_at IS NOT NULL
            AND id = coalesce((SELECT build FROM tags WHERE template = ?1 AND tag = ?2), ?2)";
        self.select(&self.connection(), sql, [template, tag])?.pop().transpose()
    }

    /// Stores a build that has made its files, with its log, and moves its wanted tags to it. If
    /// its template has been removed, the build itself is returned as deleted.
    pub fn publish_build(&self, build: &BuildRecord, log: &[Line]) -> Result<Vec<BuildRecord>> {
        let mut is_stored = false;
        let deleted = self.change_tags(&build.template, |connection| {
            is_stored = self.write_build(connection, build, log)?;
            if is_stored { point_tags(connection, build, &build.wanted_tags) } else { Ok(()) }
        })?;
        Ok(if is_stored { deleted } else { vec![build.clone()] })
    }

    /// Works like [`Database::publish_build`], and stores the template's record in the same step.
    pub fn publish_with_template(
        &self,
        template: &TemplateRecord,
        build: &BuildRecord,
    ) -> Result<Vec<BuildRecord>> {
        self.change_tags(&template.id, |connection| {
            self.write_template(connection, template)?;
            self.write_build(connection, build, &[])?;
            point_tags(connection, build, &build.wanted_tags)
        })
    }

    /// Points `tags` at a build that has files.
    pub fn assign_tags(&self, build: &BuildRecord, tags: &[String]) -> Result<Vec<BuildRecord>> {
        self.change_tags(&build.template, |connection| point_tags(connection, build, tags))
    }

    /// Removes those of `tags` that a template has.
    pub fn remove_tags(&self, template: &str, tags: &[String]) -> Result<Vec<BuildRecord>> {
        self.change_tags(template, |connection| delete_tags(connection, template, tags))
    }

    /// Removes `tags` from `build`, and deletes the build at once unless it has another.
    pub fn delete_tagged(&self, build: &BuildRecord, tags: &[String]) -> Result<Vec<BuildRecord>> {
        let mut is_deleted = false;
        let mut deleted = self.change_tags(&build.template, |connection| {
            delete_tags(connection, &build.template, tags)?;
            let sql = "DELETE FROM builds WHERE id = ?1
                AND NOT EXISTS (SELECT 1 FROM tags WHERE build = ?1)";
            is_deleted = connection.execute(sql, [&build.id])? == 1;
            Ok(())
        })?;
        deleted.extend(is_deleted.then(|| build.clone()));
        Ok(deleted)
    }

    /// Makes a `change` to a template's tags, and deletes the builds that have had no tag for longest.
    fn change_tags(
        &self,
        template: &str,
        change: impl FnOnce(&Connection) -> Result<()>,
    ) -> Result<Vec<BuildRecord>> {
        let mut connection = self.connection();
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let touch = "UPDATE builds SET last_tagged_at = ?2
            WHERE id IN (SELECT build FROM tags WHERE template = ?1)";
        transaction.execute(touch, (template, now()))?;
        change(&transaction)?;

        let surplus = "id IN (SELECT id FROM builds
            WHERE template = ?1 AND last_tagged_at IS NOT NULL
                AND id NOT IN (SELECT build FROM tags WHERE template = ?1)
            ORDER BY last_tagged_at DESC, rowid DESC LIMIT -1
            OFFSET coalesce((SELECT 0 FROM templates WHERE id = ?1 AND is_snapshot), ?2))";
        let deleted = self.select_builds(&transaction, surplus, (template, KEPT_UNTAGGED))?;
        for build in &deleted {
            if let Some(BuildFiles::Snapshot(_)) = build.files {
                transaction.execute("DELETE FROM builds WHERE id = ?", [&build.id])?;
            } else {
                // The status and the log stay, since the build's client may not have read them yet.
                self.write_build(&transaction, &BuildRecord { files: None, ..build.clone() }, &[])?;
                let unmark = "UPDATE builds SET last_tagged_at = NULL WHERE id = ?";
                transaction.execute(unmark, [&build.id])?;
            }
        }
        transaction.commit()?;
        Ok(deleted)
    }

    /// Gives the default tag to what was stored before there were tags, when a template or a
    /// snapshot had one set of files. No file changes, and a record that fails is left as it is.
    pub fn upgrade_untagged_records(&self) -> Result<()> {
        let untagged = "SELECT id, facts FROM templates WHERE id NOT IN
            (SELECT template FROM builds WHERE last_tagged_at IS NOT NULL)";
        let records = self.select(&self.connection(), untagged, [])?;
        for record in records.into_iter().flatten() {
            let _ = self.upgrade(record).inspect_err(report::error);
        }
        Ok(())
    }

    fn upgrade(&self, mut record: TemplateRecord) -> Result<()> {
        let home = &self.storage.home;
        let stored = untagged_stored_name(&record.id);
        let mut builds = self.builds_of(&record.id)?.into_iter();
        let mut build = match builds.rfind(|build| build.status == BuildStatus::Ready) {
            Some(build) => build,
            None => BuildRecord::new(&record.id, record.created_at)?,
        };
        let files = if let Some(saved) = record.untagged_snapshot.take() {
            record.is_snapshot = true;
            BuildFiles::Snapshot(saved)
        } else if home.templates().join(stored.as_str()).is_symlink() {
            if let Ok(Some(template)) = Template::find(home, &stored) {
                build.shape.cpus = Some(template.settings.cpus);
                build.shape.memory_mib = Some(template.settings.memory_mib);
                build.shape.disk_mib = template.settings.disk_size.map(|size| size.0 >> 20);
            }
            BuildFiles::Template(stored)
        } else {
            return Ok(());
        };
        build.wanted_tags = vec![DEFAULT_TAG.to_owned()];
        self.publish_with_template(&record, &build.with_files(files)).map(drop)
    }
}

/// Points `tags` at a build, and marks it as one that has files.
fn point_tags(connection: &Connection, build: &BuildRecord, tags: &[String]) -> Result<()> {
    connection.execute("UPDATE builds SET last_tagged_at = ? WHERE id = ?", (now(), &build.id))?;
    let sql = "INSERT INTO tags VALUES (?1, ?2, ?3, ?4)
        ON CONFLICT (template, tag) DO UPDATE SET build = ?3, assigned_at = ?4 WHERE build != ?3";
    for tag in tags {
        connection.execute(sql, (&build.template, tag, &build.id, now()))?;
    }
    Ok(())
}

fn delete_tags(connection: &Connection, template: &str, tags: &[String]) -> Result<()> {
    for tag in tags {
        connection.execute("DELETE FROM tags WHERE template = ? AND tag = ?", [template, tag])?;
    }
    Ok(())
}

/// Returns the time as it is stored, in nanoseconds since the Unix epoch.
fn now() -> i64 {
    Timestamp::now().0.cast_signed()
}

#[cfg(test)]
mod tests;
