//! Projects, which are the daemon's tenants, and their caps.

use anyhow::{Result, ensure};
use bellglass_core::limits::{CPUS, Limits};
use bellglass_core::versioned;
use bellglass_policy::Size;
use rusqlite::{OptionalExtension, Params, Row, TransactionBehavior};
use serde::Serialize;

use super::{Database, PLAIN, keys};

/// The project that exists as soon as it has a key.
pub const DEFAULT_PROJECT: &str = "default";

const MAX_PROJECTS: u32 = 10_000;

/// One tenant of the daemon, with its policy and its caps.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Project {
    /// The name that the operator gave it.
    pub name: String,
    /// The absolute path of its policy file.
    pub policy: Option<String>,
    /// How many sandboxes it may have, running and paused together.
    pub max_sandboxes: u32,
    /// How much memory its running sandboxes may have together.
    pub max_memory_mib: u32,
    /// How many requests it may make of the control plane in a second.
    pub request_rate: u32,
    /// How many vCPUs its running sandboxes may have together. See [`Project::cpu_cap`].
    pub max_cpus: Option<u32>,
    /// How much of the host's disk its sandboxes, snapshots, templates and logs may take.
    pub max_disk: Size,
    /// The rates that each of its sandboxes is held to.
    pub limits: Limits,
}

impl Project {
    /// Makes a project with the default caps, and no policy.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            policy: None,
            max_sandboxes: 100,
            max_memory_mib: 16 << 10,
            request_rate: 100,
            max_cpus: None,
            max_disk: Size(100 << 30),
            limits: Limits::default(),
        }
    }

    /// Returns the cap on vCPUs. By default it is two for each sandbox, and never less than the
    /// largest sandbox has.
    pub fn cpu_cap(&self) -> u32 {
        self.max_cpus.unwrap_or(self.max_sandboxes.saturating_mul(2).max((*CPUS.end()).into()))
    }

    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            name: row.get("name")?,
            policy: row.get("policy")?,
            max_sandboxes: row.get("max_sandboxes")?,
            max_memory_mib: row.get("max_memory_mib")?,
            request_rate: row.get("request_rate")?,
            max_cpus: row.get("max_cpus")?,
            max_disk: Size(row.get::<_, i64>("max_disk")?.cast_unsigned()),
            limits: versioned::from_json(PLAIN, row.get::<_, String>("limits")?.as_bytes())?,
        })
    }
}

impl Database {
    /// Lists all projects, by name.
    pub fn projects(&self) -> Result<Vec<Project>> {
        let connection = self.connection();
        let mut all = connection.prepare_cached("SELECT * FROM projects ORDER BY name")?;
        all.query_and_then([], Project::from_row)?.collect()
    }

    /// Reads the project with this name.
    pub fn project(&self, name: &str) -> Result<Option<Project>> {
        self.select_project("SELECT * FROM projects WHERE name = ?", [name])
    }

    /// Reads the project that `key` opens.
    pub fn project_of(&self, key: &str) -> Result<Option<Project>> {
        let sql = "SELECT projects.* FROM projects JOIN keys ON project = name WHERE hash = ?";
        self.select_project(sql, [keys::hash(key)])
    }

    /// Stores a new project, or the new settings of one that exists.
    pub fn put_project(&self, project: &Project) -> Result<()> {
        let connection = self.connection();
        let others = "SELECT count(*) FROM projects WHERE name != ?";
        let others: u32 = connection.query_row(others, [&project.name], |row| row.get(0))?;
        ensure!(others < MAX_PROJECTS, "there may be at most {MAX_PROJECTS} projects; remove one");
        let sql =
            "INSERT INTO projects VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE
            SET policy = ?2, max_sandboxes = ?3, max_memory_mib = ?4, request_rate = ?5,
                max_cpus = ?6, max_disk = ?7, limits = ?8";
        let row = (
            &project.name,
            &project.policy,
            project.max_sandboxes,
            project.max_memory_mib,
            project.request_rate,
            project.max_cpus,
            project.max_disk.0.cast_signed(),
            versioned::to_json(PLAIN, &project.limits)?,
        );
        connection.execute(sql, row)?;
        Ok(())
    }

    /// Removes a project that has no sandboxes or volumes, and revokes its keys for good.
    pub fn remove_project(&self, name: &str) -> Result<()> {
        let mut connection = self.connection();
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let in_use = transaction
            .prepare_cached("SELECT 1 FROM sandboxes WHERE project = ?")?
            .exists([name])?;
        ensure!(!in_use, "the project {name} has sandboxes; kill them first");
        let has_volumes = transaction
            .prepare_cached("SELECT 1 FROM volumes WHERE project = ?")?
            .exists([name])?;
        ensure!(
            !has_volumes,
            "the project {name} has volumes; delete them first, with Volume.destroy"
        );
        keys::revoke_where(&transaction, "project = ?1", [name])?;
        let removed = transaction.execute("DELETE FROM projects WHERE name = ?", [name])?;
        ensure!(removed == 1, "there is no project named {name}");
        Ok(transaction.commit()?)
    }

    fn select_project(&self, sql: &str, params: impl Params) -> Result<Option<Project>> {
        let connection = self.connection();
        let found =
            connection.prepare_cached(sql)?.query_row(params, |row| Ok(Project::from_row(row)));
        found.optional()?.transpose()
    }
}
