//! Records what was asked for and what was acknowledged, to check the audit logs against.

use std::collections::BTreeMap;
use std::io;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use bellglass_audit::{LogFile, Store, Verdict, verify};
use serde_json::Value;

use crate::stress::shared::{CANARY, lock};

/// An action, told by what its record would hold.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    Sandbox(String),
    /// A command, known by its last argument, which no other has.
    Command(String),
    Result {
        command: String,
        status: Option<i64>,
        stdout: u64,
        stderr: u64,
    },
    File {
        operation: String,
        path: String,
    },
    Request {
        path: String,
    },
    Denial {
        sandbox: String,
    },
    /// A record of this type in this sandbox's log.
    Change {
        sandbox: String,
        kind: String,
    },
}

/// How many records an action must have, and may have.
#[derive(Default)]
struct Bounds {
    least: u64,
    most: u64,
}

/// The number of times that each action must, and may, appear in the audit logs.
#[derive(Default)]
pub struct Ledger(Mutex<BTreeMap<Mark, Bounds>>);

impl Ledger {
    /// Carries an action out. One that fails may have a record, and one that succeeds must.
    pub fn enter<T>(&self, mark: Mark, action: impl FnOnce() -> Result<T>) -> Result<T> {
        self.allow(mark.clone());
        let done = action()?;
        lock(&self.0).entry(mark).or_default().least += 1;
        Ok(done)
    }

    /// Notes that the logs may hold one more record of `mark`.
    pub fn allow(&self, mark: Mark) {
        lock(&self.0).entry(mark).or_default().most += 1;
    }

    /// Notes that the logs must hold one more record of `mark`.
    pub fn expect(&self, mark: Mark) {
        let mut marks = lock(&self.0);
        let bounds = marks.entry(mark).or_default();
        *bounds = Bounds { least: bounds.least + 1, most: bounds.most + 1 };
    }

    /// Fails unless `records` agree with the ledger.
    pub fn compare(&self, records: &Records) -> Result<()> {
        let marks = lock(&self.0);
        let wrong = Vec::from_iter(marks.iter().filter_map(|(mark, Bounds { least, most })| {
            let found = records.marks.get(mark).unwrap_or(&0);
            let fault = || format!("{found} records of {mark:?}, not {least} to {most}");
            (!(least..=most).contains(&found)).then(fault)
        }));
        ensure!(
            wrong.is_empty(),
            "the logs differ from the ledger in {}: {}",
            wrong.len(),
            wrong[0]
        );
        Ok(())
    }
}

/// All that a home's logs say.
#[derive(Default)]
pub struct Records {
    marks: BTreeMap<Mark, u64>,
    pub count: u64,
    /// How many sandboxes ended for each reason.
    pub endings: BTreeMap<String, u64>,
}

impl Records {
    /// Reads the audit logs. Each log must verify up to its end, and hold no secret.
    pub fn read(store: &Store) -> Result<Self> {
        // This ends the logs whose writers were killed.
        store.tidy();
        let mut records = Self::default();
        for id in store.list()? {
            let log = io::read_to_string(LogFile::open(&store.path(id))?)?;
            let report = verify(log.as_bytes(), &store.key().public())?;
            ensure!(report.verdict == Verdict::Intact, "the log {id}: {report}");
            ensure!(!log.contains(CANARY), "the log {id} holds the secret");
            records.add(&id.to_string(), &log)?;
        }
        Ok(records)
    }

    /// Forgets one command's record, as a planted fault.
    pub fn lose_a_command(&mut self) {
        let command = self.marks.keys().find(|mark| matches!(mark, Mark::Command(_))).cloned();
        command.map(|mark| self.marks.remove(&mark));
    }

    fn add(&mut self, sandbox: &str, log: &str) -> Result<()> {
        let mut commands = BTreeMap::new();
        for line in log.lines() {
            let record: Value = serde_json::from_str(line)?;
            let text = |field: &str| record[field].as_str().unwrap_or_default().to_owned();
            let number = |field: &str| record[field].as_u64().unwrap_or_default();
            let sandbox = sandbox.to_owned();
            let is_denied = !record["denied"].is_null();
            self.count += 1;
            let mark = match &*text("type") {
                "log.opened" => Mark::Sandbox(sandbox),
                "command.requested" if record["kind"] == "program" => {
                    let last = record["argv"].as_array().and_then(|argv| argv.last()?.as_str());
                    let name = last.unwrap_or_default().to_owned();
                    commands.insert(number("seq"), name.clone());
                    Mark::Command(name)
                }
                "command.ended" => Mark::Result {
                    command: commands.remove(&number("command")).unwrap_or_default(),
                    status: record["status"].as_i64(),
                    stdout: number("stdout_bytes"),
                    stderr: number("stderr_bytes"),
                },
                "files.requested" => {
                    Mark::File { operation: text("operation"), path: text("path") }
                }
                "net.request" if !is_denied => Mark::Request { path: text("path") },
                "net.lookup" if is_denied && record["record_type"] == "A" => {
                    Mark::Denial { sandbox }
                }
                "sandbox.ended" => {
                    *self.endings.entry(text("reason")).or_default() += 1;
                    continue;
                }
                kind if kind.starts_with("sandbox.") => Mark::Change { sandbox, kind: kind.into() },
                _ => continue,
            };
            *self.marks.entry(mark).or_default() += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_action_needs_a_record_once_it_is_acknowledged_and_never_has_two() {
        let line = r#"{"type":"command.requested","kind":"program","seq":1,"argv":["sh","job"]}"#;
        for (is_acknowledged, sound) in [(true, [false, true, false]), (false, [true, true, false])]
        {
            let ledger = Ledger::default();
            let _ = ledger.enter(Mark::Command("job".into()), || {
                ensure!(is_acknowledged);
                Ok(())
            });
            let verdicts = [0, 1, 2].map(|times| {
                let mut records = Records::default();
                records.add("id", &format!("{line}\n").repeat(times)).unwrap();
                ledger.compare(&records).is_ok()
            });
            assert_eq!(verdicts, sound);
        }
    }
}
