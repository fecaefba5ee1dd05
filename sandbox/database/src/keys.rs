//! Projects' API keys. Only a key's hash is stored, and a revoked key's hash is kept for good.

use anyhow::{Result, ensure};
use bellglass_audit::{Timestamp, hex, random};
use rusqlite::{Connection, Params, TransactionBehavior};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{DEFAULT_PROJECT, Database, Project};

const MAX_KEYS_IN_A_PROJECT: u32 = 10_000;

/// A key's id is so many digits of its hash.
const ID_LEN: usize = 12;

/// The source of the key that a daemon was given in its environment.
const VARIABLE: &str = "BELLGLASS_API_KEY";

/// All that can be told of a key.
#[derive(Serialize)]
pub struct KeySummary {
    /// The start of the key's hash, by which it can be revoked.
    pub id: String,
    /// The command or the variable that made the key, if that is stored.
    pub source: Option<String>,
    /// When the key was made, if that is stored.
    pub created_at: Option<Timestamp>,
}

/// The note that a key has been revoked.
pub struct Revocation {
    /// Each revocation has a higher number than those before it.
    pub number: u32,
    /// The id of the key.
    pub key_id: String,
    /// The name of the project that it opened.
    pub project: String,
}

/// Hashes a key. A key is long and random, so a quick hash hides it as well as a slow one.
pub(super) fn hash(key: &str) -> String {
    hex(&Sha256::digest(key))
}

/// Returns the name of a key that is safe to show and to store.
pub fn id_of(key: &str) -> String {
    hash(key)[..ID_LEN].to_owned()
}

/// Revokes the keys that meet an SQL `condition`, and says how many there were.
pub(super) fn revoke_where(
    transaction: &Connection,
    condition: &str,
    params: impl Params + Copy,
) -> Result<usize> {
    let remember = format!(
        "INSERT OR IGNORE INTO revoked_keys (hash, project)
        SELECT hash, project FROM keys WHERE {condition}"
    );
    transaction.execute(&remember, params)?;
    Ok(transaction.execute(&format!("DELETE FROM keys WHERE {condition}"), params)?)
}

impl Database {
    /// Makes a key, which cannot be shown again. `source` names the command that asked for it.
    pub fn new_key(&self, project: &str, source: &str) -> Result<String> {
        let key = format!("e2b_{}", hex(&random::<20>()?));
        self.add_key(project, &key, source).map(|()| key)
    }

    /// Makes the daemon's `BELLGLASS_API_KEY` a key of the default project, and revokes the one that
    /// the variable held before. Returns false, and adds nothing, for a key that has been revoked.
    pub fn set_variable_key(&self, key: &str) -> Result<bool> {
        let digits = key.strip_prefix("e2b_").unwrap_or_default();
        ensure!(
            digits.len() >= 32
                && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')),
            "a key is e2b_ and at least 32 hexadecimal digits in lower case, as from \
             `echo e2b_$(openssl rand -hex 20)`"
        );
        let is_anothers = self.project_of(key)?.is_some_and(|owner| owner.name != DEFAULT_PROJECT);
        ensure!(!is_anothers, "it is a key of another project than {DEFAULT_PROJECT}");
        let hash = hash(key);
        self.revoke("source = ?1 AND hash != ?2", [VARIABLE, &hash])?;
        let sql = "SELECT 1 FROM revoked_keys WHERE hash = ?";
        if self.connection().prepare_cached(sql)?.exists([&hash])? {
            return Ok(false);
        }
        self.add_key(DEFAULT_PROJECT, key, VARIABLE).map(|()| true)
    }

    /// Lists a project's keys, the oldest first.
    pub fn keys(&self, project: &str) -> Result<Vec<KeySummary>> {
        let connection = self.connection();
        let sql = "SELECT substr(hash, 1, ?), source, created_at FROM keys WHERE project = ?
            ORDER BY rowid";
        let mut select = connection.prepare_cached(sql)?;
        let rows = select.query_map((i64::try_from(ID_LEN)?, project), |row| {
            let (id, source, created_at): (_, _, Option<i64>) = row.try_into()?;
            let created_at = created_at.map(|nanoseconds| Timestamp(nanoseconds.cast_unsigned()));
            Ok(KeySummary { id, source, created_at })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Says whether a project has a valid key with this id.
    pub fn has_key(&self, project: &str, key_id: &str) -> Result<bool> {
        // The range holds the hashes that start with the id, and lets the index find them.
        let sql = "SELECT 1 FROM keys WHERE hash > ?2 AND hash < ?2 || 'g' AND project = ?1";
        Ok(self.connection().prepare_cached(sql)?.exists([project, key_id])?)
    }

    /// Revokes the project's key with this value or id, or else all. Says how many there were.
    pub fn revoke_keys(&self, project: &str, key_or_id: Option<&str>) -> Result<usize> {
        let Some(given) = key_or_id else { return self.revoke("project = ?1", [project]) };
        let condition = format!("project = ?1 AND (hash = ?2 OR substr(hash, 1, {ID_LEN}) = ?3)");
        self.revoke(&condition, [project, &hash(given), &given.to_ascii_lowercase()])
    }

    /// Lists the revocations whose numbers are above `number`, in order.
    pub fn revocations_after(&self, number: u32) -> Result<Vec<Revocation>> {
        let connection = self.connection();
        let sql = "SELECT number, hash, project FROM revoked_keys WHERE number > ? ORDER BY number";
        let mut select = connection.prepare_cached(sql)?;
        let rows = select.query_map([number], |row| {
            let (number, mut key_id, project): (_, String, _) = row.try_into()?;
            key_id.truncate(ID_LEN);
            Ok(Revocation { number, key_id, project })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    fn revoke(&self, condition: &str, params: impl Params + Copy) -> Result<usize> {
        let mut connection = self.connection();
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let count = revoke_where(&transaction, condition, params)?;
        transaction.commit()?;
        Ok(count)
    }

    fn add_key(&self, project: &str, key: &str, source: &str) -> Result<()> {
        if self.project(project)?.is_none() {
            ensure!(
                project == DEFAULT_PROJECT,
                "there is no project named {project}; `bellglass project set` makes one"
            );
            self.put_project(&Project::new(project))?;
        }
        let (connection, hash) = (self.connection(), hash(key));
        let others = "SELECT count(*) FROM keys WHERE project = ? AND hash != ?";
        let others: u32 = connection.query_row(others, [project, &hash], |row| row.get(0))?;
        ensure!(
            others < MAX_KEYS_IN_A_PROJECT,
            "the project {project} has its limit of {MAX_KEYS_IN_A_PROJECT} keys; `bellglass \
             project keys` lists them, and `bellglass project revoke` revokes one"
        );
        // A key that is there already keeps its source, so the variable cannot come to own another's.
        let sql = "INSERT INTO keys VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE
            SET source = coalesce(source, ?3)";
        connection.execute(sql, (hash, project, source, Timestamp::now().0.cast_signed()))?;
        Ok(())
    }
}
