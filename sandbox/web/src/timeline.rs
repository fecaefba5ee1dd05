//! A log's records as lines of JSON, for the page's `feed.js`: first where they start, and then
//! the rows of each step, until they are done or refused.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::{LogFile, SandboxId};
use bellglass_audit_views::{Phase, Tail, live};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use axum::extract::Extension;
use bellglass_http::body::{self, Outlet, Request, query};
use bellglass_http::{ApiError, ApiResult, Params, key_of};
use bellglass_node::SandboxService;

use crate::reader::{Reader, Viewer};

/// How far before its end, or before `until`, a stream begins.
const WINDOW: u64 = 4 << 20;

const POLL: Duration = Duration::from_millis(250);

/// The longest time without a message, so that a client that has vanished is noticed, and a proxy
/// does not give up.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

struct Timeline {
    service: Arc<SandboxService>,
    reader: Arc<Reader>,
    /// The viewer's key, which is checked anew before each message.
    key: String,
    until: Option<u64>,
}

/// Streams one of the project's logs.
pub async fn stream(
    Extension(viewer): Extension<Viewer>,
    Params(log): Params<String>,
    request: Request,
) -> ApiResult {
    let Viewer { service, caller, reader, .. } = viewer;
    let missing = || ApiError::not_found("the log was not found");
    let log: SandboxId = log.parse().map_err(|_| missing())?;
    let path = service.find_log(&caller, log).await?.ok_or_else(missing)?;
    let until = query(&request).get("until").map(|it| it.parse::<u64>()).transpose();
    let until = until.map_err(|_| ApiError::invalid("until must be a number of bytes"))?;
    let place = reader.reserve_stream()?;
    let open = move || match LogFile::open(&path) {
        Ok(file) => Ok(Some((file.size()?, file))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
    };
    let (len, file) = reader.read(open).await?.ok_or_else(missing)?;
    let tail = Tail::new(log, until.unwrap_or(len).min(len).saturating_sub(WINDOW));
    let timeline = Timeline { service, reader, key: key_of(&request)?, until };
    Ok(body::stream("application/x-ndjson", |outlet| async move {
        send(&outlet, line(&json!({ "start": tail.offset }))).await;
        let outcome = timeline.follow(file, tail, &outlet).await;
        let last = outcome.map_or_else(|error| error.to_json(), |()| json!({ "done": true }));
        send(&outlet, line(&last)).await;
        drop(place);
    }))
}

impl Timeline {
    async fn follow(self, mut file: LogFile, mut tail: Tail, outlet: &Outlet) -> ApiResult<()> {
        let mut last_sent = Instant::now();
        loop {
            let end = self.until.unwrap_or(u64::MAX);
            let step = move || {
                let mut rows = Vec::new();
                let has_moved = tail.step(&mut file, end, &mut |offset, entry| {
                    rows.push(live::row(offset, entry));
                    Ok(())
                })?;
                Ok((line(&json!({ "rows": rows, "phase": tail.phase })), has_moved, file, tail))
            };
            let (message, has_moved);
            (message, has_moved, file, tail) = self.reader.read(step).await?;
            // After the reading, so that nothing gets out that was written once the key had gone.
            self.service.authenticate(&self.key).await?;
            if has_moved || last_sent.elapsed() > KEEP_ALIVE {
                send(outlet, message).await;
                last_sent = Instant::now();
            } else if self.until.is_some() || tail.phase == Phase::Ended {
                return Ok(());
            } else {
                sleep(POLL).await;
            }
        }
    }
}

fn line(message: &Value) -> String {
    format!("{message}\n")
}

/// If the client has left, the task that sends is about to be ended.
async fn send(outlet: &Outlet, line: String) {
    let _ = outlet.send(Ok(line.into())).await;
}
