//! Reads audit logs as a user's script would.

use std::io;
use std::path::{Path, PathBuf};

use bellglass_audit::{LogFile, SandboxId, Store, Verdict, verify};
use serde_json::Value;

use super::installation;

pub struct Log {
    pub text: String,
    pub records: Vec<Value>,
}

/// Opens the logs as `bellglass audit` does, which ends those whose writers have died.
fn store() -> Store {
    let store = installation().home.audit_logs().unwrap();
    store.tidy();
    store
}

impl Log {
    pub fn path_of(id: SandboxId) -> PathBuf {
        store().path(id)
    }

    pub fn of(id: SandboxId) -> Self {
        Self::at(&Self::path_of(id))
    }

    pub fn newest() -> Self {
        Self::of(store().list().unwrap()[0])
    }

    pub fn at(path: &Path) -> Self {
        let text = io::read_to_string(LogFile::open(path).unwrap()).unwrap();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        Self { records: lines.map(|line| serde_json::from_str(line).unwrap()).collect(), text }
    }

    pub fn all(&self, kind: &str) -> Vec<&Value> {
        self.records.iter().filter(|record| record["type"] == kind).collect()
    }

    #[track_caller]
    pub fn one(&self, kind: &str) -> &Value {
        let [record] = self.all(kind)[..] else { panic!("not one {kind} in {}", self.text) };
        record
    }

    /// A line for each record of that kind, with the named fields.
    pub fn table(&self, kind: &str, fields: &str) -> Vec<String> {
        let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let row = |record: &Value| {
            Vec::from_iter(fields.split(' ').map(|it| cell(&record[it]))).join(" ")
        };
        self.all(kind).into_iter().map(row).collect()
    }

    pub fn verdict(&self) -> Verdict {
        let key = store().key().public();
        verify(self.text.as_bytes(), &key).unwrap().verdict
    }

    /// Why its sandbox ended, given that it verifies.
    #[track_caller]
    pub fn end(&self) -> &str {
        assert_eq!(self.verdict(), Verdict::Intact, "{}", self.text);
        self.one("sandbox.ended")["reason"].as_str().unwrap()
    }
}
