//! What outlasts the daemon: projects, the hashes of their keys, and their sandboxes.

pub mod logs;
pub mod secrets;
pub mod templates;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use bellglass_audit::{SandboxId, hex};
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{lock, token};
use crate::Home;

pub const DEFAULT_PROJECT: &str = "default";

/// Each takes the schema one version further. None is ever changed.
const MIGRATIONS: &[&str] = &[SCHEMA, logs::SCHEMA, templates::SCHEMA, secrets::SCHEMA];

const SCHEMA: &str = "
    CREATE TABLE projects (
        name TEXT PRIMARY KEY,
        policy TEXT,
        max_sandboxes INTEGER NOT NULL,
        max_memory_mib INTEGER NOT NULL,
        request_rate INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE keys (
        hash TEXT PRIMARY KEY,
        project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE
    ) STRICT;
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY,
        project TEXT NOT NULL REFERENCES projects,
        facts TEXT NOT NULL
    ) STRICT;
";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Project {
    pub name: String,
    /// An absolute path. The file is read anew for each sandbox that starts or resumes.
    pub policy: Option<String>,
    /// Running and paused together.
    pub max_sandboxes: u32,
    /// Of those that are running.
    pub max_memory_mib: u32,
    /// Requests to the control plane in a second.
    pub request_rate: u32,
}

impl Project {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            policy: None,
            max_sandboxes: 100,
            max_memory_mib: 16 << 10,
            request_rate: 100,
        }
    }

    fn from_row(row: &Row) -> rusqlite::Result<Self> {
        let (name, policy, max_sandboxes, max_memory_mib, request_rate) = row.try_into()?;
        Ok(Self { name, policy, max_sandboxes, max_memory_mib, request_rate })
    }
}

/// The daemon and the `project` commands may each have it open.
#[derive(Clone)]
pub struct Database(Arc<Mutex<Connection>>);

impl Database {
    pub fn open(home: &Home) -> Result<Self> {
        let path = home.daemon().join("state.sqlite");
        let open = || {
            home.make_folder(&home.daemon())?;
            File::options().append(true).create(true).mode(0o600).open(&path)?;
            let mut connection = Connection::open(&path)?;
            connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON")?;
            migrate(&mut connection, MIGRATIONS)?;
            anyhow::Ok(Self(Arc::new(Mutex::new(connection))))
        };
        open().with_context(|| format!("cannot use the database {}", path.display()))
    }

    pub fn projects(&self) -> Result<Vec<Project>> {
        let connection = lock(&self.0);
        let mut all = connection.prepare("SELECT * FROM projects ORDER BY name")?;
        Ok(all.query_map([], Project::from_row)?.collect::<Result<_, _>>()?)
    }

    pub fn project(&self, name: &str) -> Result<Option<Project>> {
        let sql = "SELECT * FROM projects WHERE name = ?";
        Ok(lock(&self.0).query_row(sql, [name], Project::from_row).optional()?)
    }

    pub fn project_of(&self, key: &str) -> Result<Option<Project>> {
        let sql = "SELECT projects.* FROM projects JOIN keys ON project = name WHERE hash = ?";
        Ok(lock(&self.0).query_row(sql, [hash(key)], Project::from_row).optional()?)
    }

    pub fn put_project(&self, project: &Project) -> Result<()> {
        let Project { name, policy, max_sandboxes, max_memory_mib, request_rate } = project;
        let sql = "INSERT INTO projects VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE
            SET policy = ?2, max_sandboxes = ?3, max_memory_mib = ?4, request_rate = ?5";
        lock(&self.0).execute(sql, (name, policy, max_sandboxes, max_memory_mib, request_rate))?;
        Ok(())
    }

    pub fn remove_project(&self, name: &str) -> Result<()> {
        let connection = lock(&self.0);
        let in_use =
            connection.prepare("SELECT 1 FROM sandboxes WHERE project = ?")?.exists([name])?;
        ensure!(!in_use, "the project {name} has sandboxes; kill them first");
        let removed = connection.execute("DELETE FROM projects WHERE name = ?", [name])?;
        ensure!(removed == 1, "there is no project named {name}");
        Ok(())
    }

    /// Only its hash is kept, so it cannot be shown again.
    pub fn new_key(&self, project: &str) -> Result<String> {
        let key = format!("e2b_{}", token::<20>()?);
        self.add_key(project, &key).map(|()| key)
    }

    pub fn add_first_key(&self, key: &str) -> Result<()> {
        let digits = key.strip_prefix("e2b_").unwrap_or_default();
        ensure!(
            digits.len() >= 32
                && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')),
            "a key is e2b_ and at least 32 hexadecimal digits in lower case, as from \
             `echo e2b_$(openssl rand -hex 20)`"
        );
        let is_anothers = self.project_of(key)?.is_some_and(|owner| owner.name != DEFAULT_PROJECT);
        ensure!(!is_anothers, "it is a key of another project than {DEFAULT_PROJECT}");
        self.add_key(DEFAULT_PROJECT, key)
    }

    /// Revokes one key of the project's, or else all. Says how many there were.
    pub fn revoke_keys(&self, project: &str, key: Option<&str>) -> Result<usize> {
        let sql = "DELETE FROM keys WHERE project = ?1 AND (?2 IS NULL OR hash = ?2)";
        Ok(lock(&self.0).execute(sql, (project, key.map(hash)))?)
    }

    /// What `write` writes outlasts the daemon at once, but a power cut only with the next other write.
    /// Waiting for the disk would take longer than starting a sandbox.
    pub(super) fn unsynced(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        let set = |mode| lock(&self.0).pragma_update(None, "synchronous", mode);
        set("NORMAL")?;
        let written = write();
        set("FULL")?;
        written
    }

    /// The sandbox whose log this is.
    pub(super) fn sandbox_of_log(&self, log: SandboxId) -> Result<Option<String>> {
        let sql = "SELECT sandbox FROM logs WHERE id = ?";
        Ok(lock(&self.0).query_row(sql, [log.to_string()], |row| row.get(0)).optional()?)
    }

    /// Each sandbox's id, project and facts.
    pub(super) fn sandboxes(&self) -> Result<Vec<(String, String, String)>> {
        let connection = lock(&self.0);
        let mut all = connection.prepare("SELECT id, project, facts FROM sandboxes")?;
        Ok(all.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    pub(super) fn put_sandbox(&self, id: &str, project: &str, facts: &str) -> Result<()> {
        lock(&self.0)
            .execute("INSERT OR REPLACE INTO sandboxes VALUES (?, ?, ?)", [id, project, facts])?;
        Ok(())
    }

    pub(super) fn remove_sandbox(&self, id: &str) -> Result<()> {
        lock(&self.0).execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
        Ok(())
    }

    fn add_key(&self, project: &str, key: &str) -> Result<()> {
        if self.project(project)?.is_none() {
            ensure!(
                project == DEFAULT_PROJECT,
                "there is no project named {project}; `bellglass project set` makes one"
            );
            self.put_project(&Project::new(project))?;
        }
        lock(&self.0).execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", [&hash(key), project])?;
        Ok(())
    }
}

/// A key is long and random, so a quick hash hides it as well as a slow one.
fn hash(key: &str) -> String {
    hex(&Sha256::digest(key))
}

fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    let version: u32 = transaction.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let latest = u32::try_from(migrations.len())?;
    let due = migrations.get(version as usize..);
    let due = due.with_context(|| {
        format!("it has version {version}, but this build reads up to {latest}")
    })?;
    due.iter().try_for_each(|migration| transaction.execute_batch(migration))?;
    transaction.pragma_update(None, "user_version", latest)?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_is_whole_or_absent_and_a_later_schema_is_refused() {
        let mut connection = Connection::open_in_memory().unwrap();
        let first = "CREATE TABLE t (a); INSERT INTO t VALUES (7)";
        migrate(&mut connection, &[first]).unwrap();
        migrate(&mut connection, &[first, "DELETE FROM t; nonsense"]).unwrap_err();
        migrate(&mut connection, &[first, "ALTER TABLE t ADD b DEFAULT 8"]).unwrap();
        let row: (u8, u8) =
            connection.query_row("SELECT a, b FROM t", [], |row| row.try_into()).unwrap();
        assert_eq!(row, (7, 8));
        assert!(
            migrate(&mut connection, &[first]).unwrap_err().to_string().contains("has version 2")
        );
    }
}
