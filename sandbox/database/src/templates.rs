//! Projects' own templates and snapshots. `builds` has what has been made of them.

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_core::versioned;
use rusqlite::{Connection, OptionalExtension, Params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::builds::{BuildRecord, Saved};
use crate::{Database, PLAIN};

/// The migration that adds the tables of templates and builds.
pub const SCHEMA: &str = "
    CREATE TABLE templates (
        id TEXT PRIMARY KEY,
        project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE,
        name TEXT,
        is_snapshot INTEGER NOT NULL,
        facts TEXT NOT NULL,
        UNIQUE (project, name)
    ) STRICT;
    CREATE TABLE builds (
        id TEXT PRIMARY KEY,
        template TEXT NOT NULL REFERENCES templates ON DELETE CASCADE,
        status TEXT NOT NULL,
        facts TEXT NOT NULL
    ) STRICT;
    CREATE INDEX builds_of_template ON builds (template);
    CREATE TABLE build_lines (
        build TEXT NOT NULL REFERENCES builds ON DELETE CASCADE,
        number INTEGER NOT NULL,
        facts TEXT NOT NULL,
        PRIMARY KEY (build, number)
    ) STRICT, WITHOUT ROWID;
";

/// A template or a snapshot of a project's. They share one set of names.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateRecord {
    /// Its id, which never changes.
    pub id: String,
    /// The name of its project.
    pub project: String,
    /// Its name, which a snapshot need not have.
    pub name: Option<String>,
    /// When it was first announced or saved.
    pub created_at: Timestamp,
    /// Whether its builds are saved sandboxes.
    #[serde(default)]
    pub is_snapshot: bool,
    /// What a snapshot held before there were tags. The upgrade moves it into a build.
    #[serde(rename = "snapshot", skip_serializing_if = "Option::is_none")]
    pub untagged_snapshot: Option<Saved>,
    /// How many builds of it have been announced.
    pub builds: u32,
    /// How many sandboxes have started from it.
    pub starts: u64,
    /// When the last of those started.
    pub last_started_at: Option<Timestamp>,
}

impl TemplateRecord {
    /// Makes the record of a template or a snapshot that has no build yet.
    pub fn new(id: String, project: &str, name: Option<&str>, is_snapshot: bool) -> Self {
        Self {
            id,
            project: project.to_owned(),
            name: name.map(str::to_owned),
            created_at: Timestamp::now(),
            is_snapshot,
            untagged_snapshot: None,
            builds: 0,
            starts: 0,
            last_started_at: None,
        }
    }
}

impl Database {
    /// Reads a project's template or snapshot, by its id or else by its name.
    pub fn template(&self, project: &str, name: &str) -> Result<Option<TemplateRecord>> {
        let sql = "SELECT id, facts FROM templates WHERE project = ?1 AND ?2 IN (id, name) ORDER BY id = ?2";
        self.select(&self.connection(), sql, [project, name])?.pop().transpose()
    }

    /// Lists a project's templates and snapshots that can be read, the oldest first.
    pub fn templates(&self, project: &str) -> Result<Vec<TemplateRecord>> {
        let sql = "SELECT id, facts FROM templates WHERE project = ? ORDER BY rowid";
        Ok(self.select(&self.connection(), sql, [project])?.into_iter().flatten().collect())
    }

    /// Lists every project's templates and snapshots, each with the error that keeps it from being
    /// read.
    pub fn all_templates(&self) -> Result<Vec<Result<TemplateRecord>>> {
        self.select(&self.connection(), "SELECT id, facts FROM templates", [])
    }

    /// Counts a project's templates, or its snapshots.
    pub fn count_templates(&self, project: &str, is_snapshot: bool) -> Result<u32> {
        let sql = "SELECT count(*) FROM templates WHERE project = ? AND is_snapshot = ?";
        Ok(self.connection().query_row(sql, (project, is_snapshot), |row| row.get(0))?)
    }

    /// Returns the project of a template or a snapshot that still exists.
    pub fn project_of_template(&self, id: &str) -> Result<Option<String>> {
        let sql = "SELECT project FROM templates WHERE id = ?";
        Ok(self.connection().query_row(sql, [id], |row| row.get(0)).optional()?)
    }

    /// Stores the record of a template or a snapshot.
    pub fn put_template(&self, template: &TemplateRecord) -> Result<()> {
        self.write_template(&self.connection(), template)
    }

    /// Deletes such a record with its tags and its builds, and returns the builds.
    pub fn remove_template(&self, id: &str) -> Result<Vec<BuildRecord>> {
        let connection = self.connection();
        let builds = self.select_builds(&connection, "template = ?", [id])?;
        connection.execute("DELETE FROM templates WHERE id = ?", [id])?;
        Ok(builds)
    }

    pub(crate) fn write_template(
        &self,
        connection: &Connection,
        template: &TemplateRecord,
    ) -> Result<()> {
        let TemplateRecord { id, project, name, is_snapshot, untagged_snapshot, .. } = template;
        let sql = "INSERT INTO templates VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (id) DO UPDATE SET facts = ?5";
        let facts = match untagged_snapshot {
            // Such a record has its sandbox's variables.
            Some(_) => self.seal(id, template)?,
            None => versioned::to_json(PLAIN, template)?,
        };
        connection.execute(sql, (id, project, name, is_snapshot, facts))?;
        Ok(())
    }

    /// Runs `sql`, which selects an id and a record. Each row is read, or fails to be, by itself.
    pub(crate) fn select<T: DeserializeOwned>(
        &self,
        connection: &Connection,
        sql: &str,
        params: impl Params,
    ) -> Result<Vec<Result<T>>> {
        let mut statement = connection.prepare_cached(sql)?;
        let rows = statement.query_map(params, |row| <(String, String)>::try_from(row))?;
        let read = |(id, facts): (String, String)| self.read_facts(&id, &facts);
        Ok(rows.map(|row| read(row?)).collect())
    }
}
