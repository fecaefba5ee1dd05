//! The record of each sandbox that runs or is paused, and of the requests that made them.

use anyhow::Result;
use bellglass_audit::SandboxId;
use rusqlite::OptionalExtension;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Database;
use crate::lock;

/// How long an idempotency key is remembered, if its sandbox ends sooner.
const IDEMPOTENCY_SECONDS: u32 = 24 * 60 * 60;

pub struct SandboxRow<T> {
    pub id: String,
    pub project: String,
    /// One row that cannot be read does not keep the others from being read.
    pub facts: Result<T>,
}

/// A request for a sandbox that had an idempotency key.
pub struct Creation {
    pub idempotency_key: String,
    pub request_hash: String,
}

impl Database {
    pub fn sandboxes<T: DeserializeOwned>(&self) -> Result<Vec<SandboxRow<T>>> {
        let connection = lock(&self.0);
        let sql = "SELECT id, project, CAST(facts AS BLOB) FROM sandboxes ORDER BY id";
        let mut select = connection.prepare(sql)?;
        let rows = select.query_map([], |row| {
            let (id, project, facts): (String, _, Vec<u8>) = row.try_into()?;
            let facts = self.read_facts(&id, &String::from_utf8_lossy(&facts));
            Ok(SandboxRow { id, project, facts })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    pub fn put_sandbox(&self, id: &str, project: &str, facts: impl Serialize) -> Result<()> {
        let row = (id, project, self.seal(id, &facts)?);
        lock(&self.0).execute("INSERT OR REPLACE INTO sandboxes VALUES (?, ?, ?)", row)?;
        Ok(())
    }

    pub fn remove_sandbox(&self, id: &str) -> Result<()> {
        lock(&self.0).execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
        Ok(())
    }

    /// The sandbox whose log this is.
    pub fn sandbox_of_log(&self, log: SandboxId) -> Result<Option<String>> {
        let sql = "SELECT sandbox FROM logs WHERE id = ?";
        Ok(lock(&self.0).query_row(sql, [log.to_string()], |row| row.get(0)).optional()?)
    }

    /// The sandbox that was made under an idempotency key, and the hash of that request. The first
    /// release kept no hash.
    pub fn creation(&self, project: &str, key: &str) -> Result<Option<(String, Option<String>)>> {
        let sql =
            "SELECT sandbox, request_hash FROM creations WHERE project = ? AND idempotency_key = ?";
        Ok(lock(&self.0).query_row(sql, [project, key], |row| row.try_into()).optional()?)
    }

    pub fn put_creation(&self, project: &str, creation: &Creation, sandbox: &str) -> Result<()> {
        let sql = "INSERT INTO creations VALUES (?, ?, ?, ?, unixepoch())";
        let row = [project, &creation.idempotency_key, &creation.request_hash, sandbox];
        lock(&self.0).execute(sql, row)?;
        Ok(())
    }

    /// Lets a retry make a new sandbox, in place of one that was lost.
    pub fn forget_creation_of(&self, project: &str, sandbox: &str) -> Result<()> {
        let sql = "DELETE FROM creations WHERE project = ? AND sandbox = ?";
        lock(&self.0).execute(sql, [project, sandbox])?;
        Ok(())
    }

    pub fn forget_old_creations(&self) -> Result<()> {
        let sql = "DELETE FROM creations
            WHERE created_at < unixepoch() - ? AND sandbox NOT IN (SELECT id FROM sandboxes)";
        lock(&self.0).execute(sql, [IDEMPOTENCY_SECONDS])?;
        Ok(())
    }
}
