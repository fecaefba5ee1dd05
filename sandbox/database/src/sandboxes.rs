//! The record of each sandbox that runs or is paused, and of the requests that made them.

use anyhow::Result;
use bellglass_audit::SandboxId;
use rusqlite::OptionalExtension;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Database;

/// How long an idempotency key is remembered, if its sandbox ends sooner.
const IDEMPOTENCY_SECONDS: u32 = 24 * 60 * 60;

/// One sandbox as it is stored.
pub struct SandboxRow<T> {
    /// The sandbox's id.
    pub id: String,
    /// The name of its project.
    pub project: String,
    /// Its record, or why that cannot be read, which does not affect the other rows.
    pub record: Result<T>,
}

/// A request for a sandbox that had an idempotency key.
#[derive(Clone)]
pub struct Creation {
    /// The key that the client gave.
    pub idempotency_key: String,
    /// A hash of the request, by which a different one with the same key is noticed.
    pub request_hash: String,
}

impl Database {
    /// Reads every sandbox's row.
    pub fn sandboxes<T: DeserializeOwned>(&self) -> Result<Vec<SandboxRow<T>>> {
        let connection = self.connection();
        let sql = "SELECT id, project, CAST(facts AS BLOB) FROM sandboxes ORDER BY id";
        let mut select = connection.prepare_cached(sql)?;
        let rows = select.query_map([], |row| {
            let (id, project, facts): (String, _, Vec<u8>) = row.try_into()?;
            let record = self.read_facts(&id, &String::from_utf8_lossy(&facts));
            Ok(SandboxRow { id, project, record })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Stores a sandbox's record, encrypted, in place of any earlier one.
    pub fn put_sandbox(&self, id: &str, project: &str, facts: impl Serialize) -> Result<()> {
        let row = (id, project, self.seal(id, &facts)?);
        let sql = "INSERT OR REPLACE INTO sandboxes VALUES (?, ?, ?)";
        self.connection().prepare_cached(sql)?.execute(row)?;
        Ok(())
    }

    /// Deletes a sandbox's record.
    pub fn remove_sandbox(&self, id: &str) -> Result<()> {
        self.connection().execute("DELETE FROM sandboxes WHERE id = ?", [id])?;
        Ok(())
    }

    /// Returns the id of the sandbox whose log this is.
    pub fn sandbox_of_log(&self, log: SandboxId) -> Result<Option<String>> {
        let sql = "SELECT sandbox FROM logs WHERE id = ?";
        Ok(self.connection().query_row(sql, [log.to_string()], |row| row.get(0)).optional()?)
    }

    /// Returns the sandbox that was made under an idempotency key, and the hash of that request if
    /// one is stored.
    pub fn creation(&self, project: &str, key: &str) -> Result<Option<(String, Option<String>)>> {
        let sql =
            "SELECT sandbox, request_hash FROM creations WHERE project = ? AND idempotency_key = ?";
        Ok(self.connection().query_row(sql, [project, key], |row| row.try_into()).optional()?)
    }

    /// Notes which sandbox a request with an idempotency key has made.
    pub fn put_creation(&self, project: &str, creation: &Creation, sandbox: &str) -> Result<()> {
        let sql = "INSERT INTO creations VALUES (?, ?, ?, ?, unixepoch())";
        let row = [project, &creation.idempotency_key, &creation.request_hash, sandbox];
        self.connection().execute(sql, row)?;
        Ok(())
    }

    /// Lets a retry make a new sandbox, in place of one that was lost.
    pub fn forget_creation_of(&self, project: &str, sandbox: &str) -> Result<()> {
        let sql = "DELETE FROM creations WHERE project = ? AND sandbox = ?";
        self.connection().execute(sql, [project, sandbox])?;
        Ok(())
    }

    /// Forgets the idempotency keys that have expired, unless their sandboxes still exist.
    pub fn forget_old_creations(&self) -> Result<()> {
        let sql = "DELETE FROM creations
            WHERE created_at < unixepoch() - ? AND sandbox NOT IN (SELECT id FROM sandboxes)";
        self.connection().execute(sql, [IDEMPOTENCY_SECONDS])?;
        Ok(())
    }
}
