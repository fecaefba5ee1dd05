//! The builds of projects' templates, with their logs. Each save of a snapshot is a build too.

use std::collections::BTreeMap;

use anyhow::Result;
use bellglass_audit::{Timestamp, hex};
use bellglass_core::{report, versioned};
use bellglass_storage::template::Name;
use rusqlite::{Connection, Params};
use serde::{Deserialize, Serialize};

use crate::{Database, PLAIN};

/// How many builds of one template are kept that have ended and have no files.
const KEPT_ENDED: u32 = 20;

/// How many builds of one template are kept that wait to be started.
const KEPT_WAITING: u32 = 40;

/// One attempt to build a template, or one save of a snapshot.
#[derive(Clone, Serialize, Deserialize)]
pub struct BuildRecord {
    /// The build's id, which has the form of a UUID.
    pub id: String,
    /// The id of its template.
    pub template: String,
    /// How far it has come.
    pub status: BuildStatus,
    /// When it was announced. Version 0.1.0 did not record that.
    pub(crate) created_at: Option<Timestamp>,
    /// When its status last changed.
    pub updated_at: Timestamp,
    /// The tags that its client asked for. They move to it once it is ready.
    #[serde(default)]
    pub wanted_tags: Vec<String>,
    /// The size of its sandboxes.
    #[serde(flatten)]
    pub shape: BuildShape,
    /// What it has made, from when it is ready until that is deleted.
    pub files: Option<BuildFiles>,
}

/// The size of a build's sandboxes. Until it starts, only what its client has chosen is set.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct BuildShape {
    /// The vCPUs that a sandbox has by default.
    pub cpus: Option<u8>,
    /// The memory that a sandbox has by default.
    pub memory_mib: Option<u32>,
    /// The size of a sandbox's disk.
    pub disk_mib: Option<u64>,
    /// The most vCPUs that a create may ask for.
    pub max_cpus: Option<u8>,
    /// The most memory that a create may ask for.
    pub max_memory_mib: Option<u32>,
}

/// One save of a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct Saved {
    /// Its folder's name, which is new each time that it is saved.
    pub version: String,
    /// The id of the sandbox that was saved.
    pub sandbox: String,
    /// What new sandboxes take over from that one.
    #[serde(rename = "traits")]
    pub defaults: SandboxDefaults,
}

/// What a new sandbox takes over from whatever it starts from.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxDefaults {
    /// How many vCPUs it has.
    pub cpus: u8,
    /// How much memory it has.
    pub memory_mib: u32,
    /// The size of its private disk.
    pub disk_mib: u64,
    /// Whom its commands run as.
    pub user: Option<String>,
    /// Where its commands start.
    #[serde(rename = "folder")]
    pub workdir: Option<String>,
    /// The user whose home `workdir` is, if the template chose no folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workdir_is_home_of: Option<String>,
    /// The variables that its commands get.
    pub env: BTreeMap<String, String>,
}

/// The files that sandboxes start from.
#[derive(Clone, Serialize, Deserialize)]
pub enum BuildFiles {
    /// The template of this name in the store.
    Template(Name),
    /// A saved sandbox.
    Snapshot(Saved),
}

/// How far a build has come.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum BuildStatus {
    /// It has been announced, and not started.
    Waiting,
    /// It is under way.
    Building,
    /// It has succeeded.
    Ready,
    /// It has failed, for this reason, and at this step if one is to blame.
    Failed { message: String, step: Option<String> },
}

impl BuildStatus {
    /// Every value that [`BuildStatus::name`] returns.
    pub const NAMES: [&str; 4] = ["waiting", "building", "ready", "error"];

    /// Returns whether the build has succeeded or failed.
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Ready | Self::Failed { .. })
    }

    /// Returns the status as it is stored, which is also E2B's word for it.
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

/// Spells 16 bytes as a build's id. E2B's SDKs take that for a UUID.
pub fn build_id(bytes: [u8; 16]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex(&bytes[group])).join("-")
}

impl BuildRecord {
    /// Makes the record of a build of `template` that is announced at the time `now`.
    pub fn new(template: &str, now: Timestamp) -> Result<Self> {
        Ok(Self {
            id: build_id(bellglass_audit::random()?),
            template: template.to_owned(),
            status: BuildStatus::Waiting,
            created_at: Some(now),
            updated_at: now,
            wanted_tags: Vec::new(),
            shape: BuildShape::default(),
            files: None,
        })
    }

    /// Returns when the build was announced.
    pub fn created_at(&self) -> Timestamp {
        self.created_at.unwrap_or(self.updated_at)
    }

    /// Returns the record of a build that has made `files`.
    pub fn with_files(mut self, files: BuildFiles) -> Self {
        if let BuildFiles::Snapshot(Saved { defaults, .. }) = &files {
            self.shape.cpus = Some(defaults.cpus);
            self.shape.memory_mib = Some(defaults.memory_mib);
            self.shape.disk_mib = Some(defaults.disk_mib);
        }
        Self { status: BuildStatus::Ready, files: Some(files), ..self }
    }
}

impl Database {
    /// Stores a new build, and forgets the oldest of its template's that have no files.
    pub fn add_build(&self, build: &BuildRecord) -> Result<()> {
        let connection = self.connection();
        let prune = "DELETE FROM builds WHERE id IN (SELECT id FROM builds
            WHERE template = ? AND status IN (?, ?) AND last_tagged_at IS NULL
            ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        connection.execute(prune, (&build.template, "ready", "error", KEPT_ENDED))?;
        connection.execute(prune, (&build.template, "waiting", "waiting", KEPT_WAITING - 1))?;
        self.write_build(&connection, build, &[]).map(drop)
    }

    /// Stores a build's new status and its log. Nothing happens if its template has been removed.
    pub fn advance_build(
        &self,
        build: &BuildRecord,
        status: BuildStatus,
        log: &[Line],
    ) -> Result<()> {
        let build = BuildRecord { status, updated_at: Timestamp::now(), ..build.clone() };
        let mut connection = self.connection();
        let transaction = connection.transaction()?;
        self.write_build(&transaction, &build, log)?;
        Ok(transaction.commit()?)
    }

    /// Lists a template's builds, the oldest first.
    pub fn builds_of(&self, template: &str) -> Result<Vec<BuildRecord>> {
        self.select_builds(&self.connection(), "template = ?", [template])
    }

    /// Reads one of a template's builds by its id.
    pub fn build(&self, template: &str, id: &str) -> Result<Option<BuildRecord>> {
        let sql = "SELECT id, facts FROM builds WHERE template = ? AND id = ?";
        self.select(&self.connection(), sql, [template, id])?.pop().transpose()
    }

    /// Lists the builds of all projects that have files, each with the error that keeps it from
    /// being read.
    pub fn all_builds_with_files(&self) -> Result<Vec<Result<BuildRecord>>> {
        let sql = "SELECT id, facts FROM builds WHERE last_tagged_at IS NOT NULL";
        self.select(&self.connection(), sql, [])
    }

    /// Lists the builds that are waiting or under way.
    pub fn unfinished_builds(&self) -> Result<Vec<BuildRecord>> {
        self.select_builds(&self.connection(), "status IN ('waiting', 'building')", [])
    }

    /// Reads part of the log of a build that has ended.
    pub fn build_lines(&self, build: &str, offset: u32, limit: u32) -> Result<Vec<Line>> {
        let sql =
            "SELECT facts FROM build_lines WHERE build = ? AND number >= ? ORDER BY number LIMIT ?";
        let connection = self.connection();
        let mut statement = connection.prepare_cached(sql)?;
        let rows = statement.query_map((build, offset, limit), |row| row.get::<_, String>(0))?;
        rows.map(|facts| Ok(serde_json::from_str(&facts?)?)).collect()
    }

    /// Inserts or updates a build, and adds its log. Returns `false`, and writes nothing, if its
    /// template has been removed.
    pub(crate) fn write_build(
        &self,
        connection: &Connection,
        build: &BuildRecord,
        log: &[Line],
    ) -> Result<bool> {
        let facts = match build.files {
            // A snapshot's record has its sandbox's variables.
            Some(BuildFiles::Snapshot(_)) => self.seal(&build.id, build)?,
            _ => versioned::to_json(PLAIN, build)?,
        };
        let sql = "INSERT INTO builds (id, template, status, facts)
            SELECT ?1, id, ?3, ?4 FROM templates WHERE id = ?2
            ON CONFLICT (id) DO UPDATE SET status = ?3, facts = ?4";
        if connection.execute(sql, (&build.id, &build.template, build.status.name(), facts))? == 0 {
            return Ok(false);
        }
        let mut insert = connection.prepare_cached("INSERT INTO build_lines VALUES (?, ?, ?)")?;
        for (number, line) in (0u32..).zip(log) {
            insert.execute((&build.id, number, serde_json::to_string(line)?))?;
        }
        Ok(true)
    }

    /// Lists the builds that meet an SQL `condition`. One that cannot be read is reported and left
    /// out.
    pub(crate) fn select_builds(
        &self,
        connection: &Connection,
        condition: &str,
        params: impl Params,
    ) -> Result<Vec<BuildRecord>> {
        let sql = format!("SELECT id, facts FROM builds WHERE {condition} ORDER BY rowid");
        let builds = self.select(connection, &sql, params)?.into_iter();
        Ok(builds.filter_map(|build| build.inspect_err(report::error).ok()).collect())
    }
}
