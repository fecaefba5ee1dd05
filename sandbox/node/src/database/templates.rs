//! Projects' own templates and snapshots, and the builds of those templates.

use std::collections::BTreeMap;

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_core::{report, versioned};
use rusqlite::{OptionalExtension, Params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Database, PLAIN};
use crate::lock;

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

/// Of one template's that are not running.
const KEPT_BUILDS: u32 = 10;

/// A template or a snapshot of a project's. They share one set of names.
#[derive(Clone, Serialize, Deserialize)]
pub struct TemplateRecord {
    pub id: String,
    pub project: String,
    pub name: Option<String>,
    pub created_at: Timestamp,
    pub snapshot: Option<Saved>,
    pub builds: u32,
    pub starts: u64,
    pub last_started_at: Option<Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Saved {
    /// Its folder's name, which is new each time that it is saved.
    pub version: String,
    pub sandbox: String,
    pub traits: SandboxDefaults,
}

/// What a new sandbox takes over from whatever it starts from.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxDefaults {
    pub cpus: u8,
    pub memory_mib: u32,
    pub disk_mib: u64,
    pub user: Option<String>,
    pub folder: Option<String>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct BuildRecord {
    pub id: String,
    pub template: String,
    pub status: Status,
    pub updated_at: Timestamp,
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Failed { message: String, step: Option<String> },
}

impl Status {
    /// As E2B has it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Failed { .. } => "error",
        }
    }
}

/// One line of a build's log. It is stored in the format of its build's record.
pub type Line = (Timestamp, String);

impl Database {
    /// By its id, or else by its name.
    pub fn holding(&self, project: &str, name: &str) -> Result<Option<TemplateRecord>> {
        let sql = "SELECT id, facts FROM templates WHERE project = ?1 AND ?2 IN (id, name) ORDER BY id = ?2";
        self.select(sql, [project, name])?.pop().transpose()
    }

    /// Those that can be read, the oldest first.
    pub fn holdings(&self, project: &str) -> Result<Vec<TemplateRecord>> {
        let sql = "SELECT id, facts FROM templates WHERE project = ? ORDER BY rowid";
        Ok(self.select(sql, [project])?.into_iter().flatten().collect())
    }

    /// Every project's templates and snapshots, each with the error that keeps it from being read.
    pub fn all_holdings(&self) -> Result<Vec<Result<TemplateRecord>>> {
        self.select("SELECT id, facts FROM templates", [])
    }

    pub fn count_holdings(&self, project: &str, is_snapshot: bool) -> Result<u32> {
        let sql = "SELECT count(*) FROM templates WHERE project = ? AND is_snapshot = ?";
        Ok(lock(&self.0).query_row(sql, (project, is_snapshot), |row| row.get(0))?)
    }

    pub fn owner_of_holding(&self, id: &str) -> Result<Option<String>> {
        let sql = "SELECT project FROM templates WHERE id = ?";
        Ok(lock(&self.0).query_row(sql, [id], |row| row.get(0)).optional()?)
    }

    pub fn put_holding(&self, holding: &TemplateRecord) -> Result<()> {
        let TemplateRecord { id, project, name, snapshot, .. } = holding;
        let sql = "INSERT INTO templates VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (id) DO UPDATE SET facts = ?5";
        // A snapshot's record has its sandbox's variables.
        let facts = match snapshot {
            Some(_) => self.seal(id, holding)?,
            None => versioned::to_json(PLAIN, holding)?,
        };
        lock(&self.0).execute(sql, (id, project, name, snapshot.is_some(), facts))?;
        Ok(())
    }

    pub fn remove_holding(&self, id: &str) -> Result<()> {
        lock(&self.0).execute("DELETE FROM templates WHERE id = ?", [id])?;
        Ok(())
    }

    /// Forgets the template's oldest, to make room.
    pub fn add_build(&self, build: &BuildRecord) -> Result<()> {
        let (connection, BuildRecord { id, template, status, .. }) = (lock(&self.0), build);
        let prune = "DELETE FROM builds WHERE id IN (SELECT id FROM builds
            WHERE template = ? AND status != 'building' ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        connection.execute(prune, (template, KEPT_BUILDS - 1))?;
        let row = (id, template, status.name(), versioned::to_json(PLAIN, build)?);
        connection.execute("INSERT INTO builds VALUES (?, ?, ?, ?)", row)?;
        Ok(())
    }

    /// Nothing happens if its template has been removed.
    pub fn advance_build(&self, build: &BuildRecord, status: Status, log: &[Line]) -> Result<()> {
        let build = BuildRecord { status, updated_at: Timestamp::now(), ..build.clone() };
        let mut connection = lock(&self.0);
        let transaction = connection.transaction()?;
        let row = (build.status.name(), versioned::to_json(PLAIN, &build)?, &build.id);
        if transaction.execute("UPDATE builds SET status = ?, facts = ? WHERE id = ?", row)? == 1 {
            let mut insert = transaction.prepare("INSERT INTO build_lines VALUES (?, ?, ?)")?;
            for (number, line) in (0u32..).zip(log) {
                insert.execute((&build.id, number, serde_json::to_string(line)?))?;
            }
        }
        Ok(transaction.commit()?)
    }

    /// The oldest come first.
    pub fn builds_of(&self, template: &str) -> Result<Vec<BuildRecord>> {
        self.select_builds("template = ?", [template])
    }

    pub fn unfinished_builds(&self) -> Result<Vec<BuildRecord>> {
        self.select_builds("status IN ('waiting', 'building')", [])
    }

    /// Only a finished build has any here.
    pub fn build_lines(&self, build: &str, offset: u32, limit: u32) -> Result<Vec<Line>> {
        let sql =
            "SELECT facts FROM build_lines WHERE build = ? AND number >= ? ORDER BY number LIMIT ?";
        let connection = lock(&self.0);
        let mut statement = connection.prepare(sql)?;
        let rows = statement.query_map((build, offset, limit), |row| row.get::<_, String>(0))?;
        rows.map(|facts| Ok(serde_json::from_str(&facts?)?)).collect()
    }

    /// The builds that meet an SQL `condition`. One that cannot be read is reported and left out.
    fn select_builds(&self, condition: &str, params: impl Params) -> Result<Vec<BuildRecord>> {
        let sql = format!("SELECT id, facts FROM builds WHERE {condition} ORDER BY rowid");
        let builds = self.select(&sql, params)?.into_iter();
        Ok(builds.filter_map(|build| build.inspect_err(report::error).ok()).collect())
    }

    /// `sql` selects an id and facts. Each row is read, or fails to be, by itself.
    fn select<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: impl Params,
    ) -> Result<Vec<Result<T>>> {
        let connection = lock(&self.0);
        let mut statement = connection.prepare(sql)?;
        let rows = statement.query_map(params, |row| <(String, String)>::try_from(row))?;
        let read = |(id, facts): (String, String)| self.read_facts(&id, &facts);
        Ok(rows.map(|row| read(row?)).collect())
    }
}
