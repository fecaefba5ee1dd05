//! The few requests that a sandbox makes of its VMM's API. They block.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellglass_core::text::printable;
use serde_json::{Value, json};

/// A snapshot of a large guest takes minutes on a slow disk.
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(600);

/// Any other request is answered at once, unless the VMM is stopped to pay for its CPU share.
const LIMIT: Duration = Duration::from_secs(60);

/// The most that is read of an answer, which a subverted VMM could make endless.
const MAX_ANSWER: u64 = 16 << 10;

/// Stops the guest's vCPUs.
pub fn pause(socket: &Path) -> Result<()> {
    call(socket, "PATCH /vm", &json!({ "state": "Paused" })).context("cannot pause the VM")
}

/// Lets the guest's vCPUs run.
pub fn resume(socket: &Path) -> Result<()> {
    call(socket, "PATCH /vm", &json!({ "state": "Resumed" })).context("cannot resume the VM")
}

/// Has the VMM write a snapshot. The paths are as the VMM sees them, and the files are not synced.
pub fn create_snapshot(socket: &Path, kind: &str, state: &str, memory: &str) -> Result<()> {
    let body = json!({
        "snapshot_type": kind,
        "snapshot_path": state,
        "mem_file_path": memory,
        "sync_snapshot_files": false,
    });
    call_within(SNAPSHOT_LIMIT, socket, "PUT /snapshot/create", &body)
        .context("the VMM took no snapshot")
}

pub(crate) fn limit_drive(socket: &Path, id: &str, limiter: &Value) -> Result<()> {
    let body = json!({ "drive_id": id, "rate_limiter": limiter });
    call(socket, &format!("PATCH /drives/{id}"), &body).context("cannot limit the disk's rate")
}

pub(crate) fn flush_metrics(socket: &Path) -> Result<()> {
    let body = json!({ "action_type": "FlushMetrics" });
    call(socket, "PUT /actions", &body).context("cannot get the VMM's metrics")
}

/// Adds to `request` what the file that `--load-snapshot` names always has.
pub fn complete_load_request(request: &mut Value, state: &str, memory: &str) {
    request["snapshot_path"] = state.into();
    request["mem_backend"] = json!({ "backend_type": "File", "backend_path": memory });
    request["resume_vm"] = true.into();
}

fn call(socket: &Path, route: &str, body: &Value) -> Result<()> {
    call_within(LIMIT, socket, route, body)
}

fn call_within(limit: Duration, socket: &Path, route: &str, body: &Value) -> Result<()> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(limit))?;
    let body = body.to_string();
    let request = format!("{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes())?;

    let mut answer = BufReader::new(stream.take(MAX_ANSWER));
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if answer.read_line(&mut head)? == 0 {
            bail!("the VMM did not answer");
        }
    }
    if head.starts_with("HTTP/1.1 204") {
        return Ok(());
    }
    let fault = serde_json::Deserializer::from_reader(answer).into_iter::<Value>().next();
    let fault = fault.and_then(Result::ok).unwrap_or_default();
    bail!("{}", printable(fault["fault_message"].as_str().unwrap_or(&head)))
}
