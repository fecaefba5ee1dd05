//! Projects' own secrets. Their values come here only sealed.

use std::collections::BTreeMap;

use anyhow::Result;
use bellglass_audit::Timestamp;
use bellglass_core::versioned;
use bellglass_policy::Reference;
use rusqlite::OptionalExtension;
use serde::{Deserialize, Serialize};

use super::{Database, PLAIN};
use crate::lock;

pub const SCHEMA: &str = "
    CREATE TABLE secrets (
        id TEXT PRIMARY KEY,
        project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE,
        name TEXT NOT NULL,
        reference TEXT NOT NULL,
        facts TEXT NOT NULL,
        sealed BLOB NOT NULL,
        UNIQUE (project, name),
        UNIQUE (project, reference)
    ) STRICT;
";

/// All of a secret but its value. It is kept as JSON, so a later field needs a default.
#[derive(Serialize, Deserialize)]
pub struct Secret {
    pub id: String,
    pub name: String,
    /// What its placeholder holds: its name, or something random.
    pub reference: String,
    pub version: u64,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub idempotency_key: Option<String>,
}

impl Database {
    /// By name, from after `last`.
    pub fn secrets(&self, project: &str, last: &str, most: u32) -> Result<Vec<Secret>> {
        let connection = lock(&self.0);
        let sql = "SELECT facts FROM secrets WHERE project = ? AND name > ? ORDER BY name LIMIT ?";
        let mut all = connection.prepare(sql)?;
        let all = all.query_map((project, last, most), |row| row.get::<_, String>(0))?;
        all.map(|facts| versioned::from_json(PLAIN, facts?.as_bytes())).collect()
    }

    pub fn count_secrets(&self, project: &str) -> Result<u32> {
        let sql = "SELECT count(*) FROM secrets WHERE project = ?";
        Ok(lock(&self.0).query_row(sql, [project], |row| row.get(0))?)
    }

    pub fn secret(&self, project: &str, id_or_name: &str) -> Result<Option<Secret>> {
        let sql = "SELECT facts FROM secrets WHERE project = ? AND lower(?) IN (id, name)";
        let facts = lock(&self.0).query_row(sql, [project, id_or_name], |row| row.get(0));
        facts.optional()?.map(|it: String| versioned::from_json(PLAIN, it.as_bytes())).transpose()
    }

    /// Its id, its name and its value.
    pub fn sealed_secret(
        &self,
        project: &str,
        reference: &Reference,
    ) -> Result<Option<(String, String, Vec<u8>)>> {
        let sql = "SELECT id, name, sealed FROM secrets WHERE project = ? AND reference = ?";
        let found = lock(&self.0).query_row(sql, [project, reference.as_str()], |it| it.try_into());
        Ok(found.optional()?)
    }

    pub fn put_secret(&self, project: &str, secret: &Secret, sealed: &[u8]) -> Result<()> {
        let Secret { id, name, reference, .. } = secret;
        let facts = versioned::to_json(PLAIN, secret)?;
        let sql = "INSERT INTO secrets VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (id) DO UPDATE
            SET facts = ?5, sealed = ?6";
        lock(&self.0).execute(sql, (id, project, name, reference, facts, sealed))?;
        Ok(())
    }

    pub fn remove_secret(&self, project: &str, id: &str) -> Result<()> {
        lock(&self.0).execute("DELETE FROM secrets WHERE project = ? AND id = ?", [project, id])?;
        Ok(())
    }
}
