//! Records whose each audit log is, which must be known long after its sandbox has ended.

use std::collections::HashSet;

use anyhow::Result;
use bellglass_audit::SandboxId;

use super::Database;

/// The migration that adds the table of logs.
pub const SCHEMA: &str = "
    CREATE TABLE logs (
        id TEXT PRIMARY KEY,
        sandbox TEXT NOT NULL,
        project TEXT NOT NULL REFERENCES projects ON DELETE CASCADE
    ) STRICT;
    CREATE INDEX logs_by_project ON logs (project);
    CREATE INDEX logs_by_sandbox ON logs (sandbox);
";

/// How many rows are checked and deleted at a time, so that no other writer waits for long.
const ROWS_AT_A_TIME: u32 = 200;

impl Database {
    /// Notes whose a log is. A log has its sandbox's id, unless a resume had to begin a new one.
    pub fn note_log(&self, log: SandboxId, sandbox: &str, project: &str) -> Result<()> {
        let sql = "INSERT OR IGNORE INTO logs VALUES (?, ?, ?)";
        self.connection().prepare_cached(sql)?.execute([&log.to_string(), sandbox, project])?;
        Ok(())
    }

    /// Says whether a log is the project's.
    pub fn owns_log(&self, project: &str, log: SandboxId) -> Result<bool> {
        let sql = "SELECT 1 FROM logs WHERE id = ? AND project = ?";
        Ok(self.connection().prepare_cached(sql)?.exists([&log.to_string(), project])?)
    }

    /// Returns the log that a sandbox writes to, or wrote to last.
    pub fn newest_log(&self, sandbox: &str) -> Result<SandboxId> {
        let sql = "SELECT coalesce(
                (SELECT id FROM logs WHERE sandbox = ?1 ORDER BY rowid DESC LIMIT 1), ?1
            )";
        self.connection().query_row(sql, [sandbox], |row| row.get::<_, String>(0))?.parse()
    }

    /// Lists each of a project's sandboxes that runs or is paused, with its newest log.
    pub fn current_logs(&self, project: &str) -> Result<Vec<(String, String)>> {
        let sql = "SELECT id, coalesce(
                (SELECT id FROM logs WHERE sandbox = sandboxes.id ORDER BY rowid DESC LIMIT 1), id
            ) FROM sandboxes WHERE project = ?";
        self.pairs(sql, [project])
    }

    /// Lists the sandbox and the id of each of a project's other logs, from the last that was
    /// begun.
    pub fn past_logs(&self, project: &str, most: u32) -> Result<Vec<(String, String)>> {
        let sql = "SELECT sandbox, id FROM logs WHERE project = ? AND (
                sandbox NOT IN (SELECT id FROM sandboxes)
                OR rowid < (SELECT max(rowid) FROM logs AS later WHERE later.sandbox = logs.sandbox)
            ) ORDER BY rowid DESC LIMIT ?";
        self.pairs(sql, (project, most))
    }

    /// Lists the projects that have at least so many logs.
    pub fn projects_with_logs(&self, least: u32) -> Result<HashSet<String>> {
        let sql = "SELECT project FROM logs GROUP BY project HAVING count(*) >= ?";
        let connection = self.connection();
        let mut rows = connection.prepare_cached(sql)?;
        Ok(rows.query_map([least], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// Deletes the rows of the logs that are gone, but for those of sandboxes that still exist.
    pub fn forget_logs(&self, is_gone: impl Fn(SandboxId) -> bool) -> Result<()> {
        let select = "SELECT id, sandbox FROM logs WHERE id > ? ORDER BY id LIMIT ?";
        let delete = "DELETE FROM logs WHERE id IN (SELECT value FROM json_each(?))
            AND sandbox NOT IN (SELECT id FROM sandboxes)";
        let mut after = String::new();
        loop {
            let rows = self.pairs(select, (&after, ROWS_AT_A_TIME))?;
            let Some((last, _)) = rows.last() else { return Ok(()) };
            after.clone_from(last);
            let ids = rows.iter().map(|(id, _)| id);
            let gone = Vec::from_iter(ids.filter(|id| id.parse().is_ok_and(&is_gone)));
            if !gone.is_empty() {
                self.connection().execute(delete, [serde_json::to_string(&gone)?])?;
            }
        }
    }

    fn pairs(&self, sql: &str, values: impl rusqlite::Params) -> Result<Vec<(String, String)>> {
        let connection = self.connection();
        let mut rows = connection.prepare_cached(sql)?;
        Ok(rows.query_map(values, |row| row.try_into())?.collect::<Result<_, _>>()?)
    }
}

#[cfg(test)]
mod tests {
    use bellglass_core::Home;

    use super::*;
    use crate::Project;

    #[test]
    fn a_log_is_current_or_past_and_goes_with_its_project() {
        let scratch = tempfile::tempdir().unwrap();
        let database = Database::open(&Home::open(scratch.path()).unwrap()).unwrap();
        let [ended, first, second] = ["a", "b", "c"].map(|digit| digit.repeat(24));
        database.put_project(&Project::new("ours")).unwrap();
        database.put_sandbox(&first, "ours", "{}").unwrap();
        for (log, sandbox) in [(&ended, &ended), (&first, &first), (&second, &first)] {
            database.note_log(log.parse().unwrap(), sandbox, "ours").unwrap();
        }
        assert_eq!(database.newest_log(&first).unwrap().to_string(), second);
        assert_eq!(database.current_logs("ours").unwrap(), [(first.clone(), second)]);
        let past = [&first, &ended].map(|id| (id.clone(), id.clone()));
        assert_eq!(database.past_logs("ours", 9).unwrap(), past);
        assert_eq!(database.past_logs("theirs", 9).unwrap(), []);

        database.remove_sandbox(&first).unwrap();
        database.remove_project("ours").unwrap();
        database.put_project(&Project::new("ours")).unwrap();
        assert!(!database.owns_log("ours", ended.parse().unwrap()).unwrap());
    }

    #[test]
    fn the_rows_of_logs_that_are_gone_are_deleted_and_no_longer_counted() {
        let scratch = tempfile::tempdir().unwrap();
        let database = Database::open(&Home::open(scratch.path()).unwrap()).unwrap();
        database.put_project(&Project::new("ours")).unwrap();
        let ids = Vec::from_iter((0..=ROWS_AT_A_TIME).map(|number| format!("{number:024}")));
        for id in &ids {
            database.note_log(id.parse().unwrap(), id, "ours").unwrap();
        }
        database.put_sandbox(&ids[0], "ours", "{}").unwrap();
        assert_eq!(database.projects_with_logs(3).unwrap(), HashSet::from(["ours".to_owned()]));

        database.forget_logs(|log| log.to_string() != ids[1]).unwrap();
        let is_known = |id: &&String| database.owns_log("ours", id.parse().unwrap()).unwrap();
        assert_eq!(Vec::from_iter(ids.iter().filter(is_known)), [&ids[0], &ids[1]]);
        assert_eq!(database.projects_with_logs(3).unwrap(), HashSet::new());
    }
}
