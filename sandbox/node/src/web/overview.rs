//! A project's sandboxes and pools, as `Overview` in the page's `node.js`.

use std::cmp::Reverse;
use std::io::BufReader;
use std::path::Path;

use anyhow::Result;
use bellglass_audit::{Event, LogFile, Reader, Timestamp};
use bellglass_audit_views::live::label;
use serde_json::{Value, json};

use crate::control::describe::state;
use crate::handle::SandboxHandle;
use crate::lock;
use crate::node::Node;

const MOST_CURRENT: usize = 500;
const MOST_ENDED: u32 = 50;
const MOST_METADATA: usize = 8;

pub async fn of(node: &Node, project: &str) -> Result<Value> {
    let (reader, database, name) =
        (node.web.reader(project), node.database.clone(), project.to_owned());
    let query = move || Ok((database.current_logs(&name)?, database.past_logs(&name, MOST_ENDED)?));
    let (logs, past) = reader.read(query).await?;
    let logs = logs.into_iter();
    let mut current = Vec::from_iter(logs.filter_map(|(id, log)| Some((node.find(&id)?, log))));
    current.sort_by_cached_key(|(entry, _)| {
        (entry.live().is_none(), Reverse(lock(&entry.facts).started_at))
    });
    let left_out = current.drain(MOST_CURRENT.min(current.len())..).count();
    let mut sandboxes = Vec::from_iter(current.iter().map(|(entry, log)| describe(entry, log)));

    let home = node.installation.home.clone();
    let recall = move |(sandbox, log): (String, String)| {
        let (started_at, template) = beginning(&home.audit_log(log.parse().ok()?))?;
        Some(json!({
            "sandbox": sandbox, "log": log, "state": "ended",
            "template": label(&template), "started_at": started_at,
        }))
    };
    let ended = move || Ok(Vec::from_iter(past.into_iter().filter_map(recall)));
    sandboxes.extend(reader.read(ended).await?);
    let pools = node.pools.seen_by(project);
    Ok(json!({ "project": project, "sandboxes": sandboxes, "left_out": left_out, "pools": pools }))
}

fn describe(entry: &SandboxHandle, log: &str) -> Value {
    let (state, is_running) = (state(entry), entry.live().is_some());
    let facts = lock(&entry.facts);
    let metadata = facts.metadata.iter().map(|(name, value)| [label(name), label(value)]);
    json!({
        "sandbox": entry.id,
        "log": log,
        "state": state,
        "template": label(&facts.template),
        "cpus": facts.cpus,
        "memory_mib": facts.memory_mib,
        "started_at": facts.started_at,
        "ends_at": is_running.then_some(facts.ends_at),
        "metadata": Vec::from_iter(metadata.take(MOST_METADATA)),
    })
}

/// When a log's sandbox was made and from which template, unless the log has been deleted.
fn beginning(log: &Path) -> Option<(Timestamp, String)> {
    let mut reader = Reader::new(BufReader::new(LogFile::open(log).ok()?));
    let opened = reader.next_record().ok()??.0.time;
    match reader.next_record().ok()??.0.event {
        Event::Created { template, .. } => Some((opened, template)),
        _ => Some((opened, String::new())),
    }
}
