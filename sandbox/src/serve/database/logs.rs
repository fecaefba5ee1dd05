//! Whose each audit log is, which must be known long after its sandbox has ended.

use anyhow::Result;
use bellglass_audit::SandboxId;

use super::Database;
use crate::serve::lock;

pub const SCHEMA: &str = "
    CREATE TABLE logs (
        id TEXT PRIMARY KEY,
        sandbox TEXT NOT NULL,
        project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE
    ) STRICT;
";

impl Database {
    /// A log has its sandbox's id, unless a resume had to begin a new one.
    pub fn note_log(&self, log: SandboxId, sandbox: &str, project: &str) -> Result<()> {
        let sql = "INSERT OR IGNORE INTO logs VALUES (?, ?, ?)";
        lock(&self.0).execute(sql, [&log.to_string(), sandbox, project])?;
        Ok(())
    }
}
