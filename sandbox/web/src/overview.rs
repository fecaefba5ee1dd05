//! A project's sandboxes and pools, as `Overview` in the page's `node.js`.

use std::cmp::Reverse;
use std::io::BufReader;
use std::path::Path;

use bellglass_audit::{Event, LogFile, Reader, Timestamp};
use bellglass_audit_views::live::label;
use serde_json::{Value, json};

use axum::extract::Extension;
use axum::http::StatusCode;
use bellglass_http::ApiResult;
use bellglass_http::body::json_reply;
use bellglass_node::SandboxHandle;

use crate::reader::Viewer;

const MOST_CURRENT: usize = 500;
const MOST_ENDED: u32 = 50;
const MOST_METADATA: usize = 8;

/// Lists the project's present sandboxes, those that ended last, and its pools.
pub async fn overview(Extension(viewer): Extension<Viewer>) -> ApiResult {
    let Viewer { service, caller, reader, .. } = viewer;
    let catalog = service.logs(&caller);
    let query = {
        let catalog = catalog.clone();
        move || Ok((catalog.current()?, catalog.past(MOST_ENDED)?))
    };
    let (logs, past) = reader.read(query).await?;
    let with_sandbox = |(id, log): (String, String)| Some((service.get(&caller, &id).ok()?, log));
    let mut current = Vec::from_iter(logs.into_iter().filter_map(with_sandbox));
    current.sort_by_cached_key(|(sandbox, _)| {
        (!sandbox.is_awake(), Reverse(sandbox.record().started_at))
    });
    let left_out = current.drain(MOST_CURRENT.min(current.len())..).count();
    let mut sandboxes = Vec::from_iter(current.iter().map(|(sandbox, log)| describe(sandbox, log)));

    let recall = move |(sandbox, log): (String, String)| {
        let (started_at, template) = beginning(&catalog.path(log.parse().ok()?))?;
        Some(json!({
            "sandbox": sandbox, "log": log, "state": "ended",
            "template": label(&template), "started_at": started_at,
        }))
    };
    let ended = move || Ok(Vec::from_iter(past.into_iter().filter_map(recall)));
    sandboxes.extend(reader.read(ended).await?);
    let pools = service.pools(&caller);
    let project = &caller.project.name;
    let overview =
        json!({ "project": project, "sandboxes": sandboxes, "left_out": left_out, "pools": pools });
    Ok(json_reply(StatusCode::OK, &overview))
}

fn describe(sandbox: &SandboxHandle, log: &str) -> Value {
    let state = if sandbox.is_running() { "running" } else { "paused" };
    let record = sandbox.record();
    let metadata = record.metadata.iter().map(|(name, value)| [label(name), label(value)]);
    json!({
        "sandbox": sandbox.id,
        "log": log,
        "state": state,
        "template": label(&record.template),
        "cpus": record.cpus,
        "memory_mib": record.memory_mib,
        "started_at": record.started_at,
        "ends_at": sandbox.is_awake().then_some(record.schedule.ends_at),
        "metadata": Vec::from_iter(metadata.take(MOST_METADATA)),
    })
}

/// Reads when a log's sandbox was made and from which template, unless the log has been deleted.
fn beginning(log: &Path) -> Option<(Timestamp, String)> {
    let mut reader = Reader::new(BufReader::new(LogFile::open(log).ok()?));
    let opened = reader.next_record().ok()??.0.time;
    match reader.next_record().ok()??.0.event {
        Event::Created { template, .. } => Some((opened, template)),
        _ => Some((opened, String::new())),
    }
}
