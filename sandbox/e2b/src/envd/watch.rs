//! The calls of `filesystem.Filesystem` that watch a folder, as a stream or by polling.

use bellglass_commands::{ChangeKind, FileChange, Watch};
use bellglass_http::body::Request;
use bellglass_http::{ApiError, ApiResult};
use bellglass_node::{Session, random_hex};
use bellglass_protocol::Kind;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Inbox, finished, frame, read_unary, send, unary};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Call {
    path: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

/// Answers a call about a watch.
pub async fn answer(session: Session, call: &str, request: Request) -> ApiResult {
    match call {
        "WatchDir" => {
            let begun = async { begin(&session, Inbox::of(request)?.first().await?).await };
            let mut watch = match begun.await {
                Ok(watch) => watch,
                Err(error) => return Ok(finished(Err(error))),
            };
            Ok(connect::stream(json!({ "keepalive": {} }), |outlet| async move {
                let _in_use = session;
                send(&outlet, frame(&json!({ "start": {} }))).await;
                loop {
                    let event = describe(&watch.next().await?);
                    send(&outlet, frame(&json!({ "filesystem": event }))).await;
                }
            }))
        }
        "CreateWatcher" => {
            let watch = begin(&session, read_unary(request).await?).await?;
            let id = random_hex::<8>()?;
            session.live.watches.collect(id.clone(), watch);
            Ok(unary(&json!({ "watcherId": id })))
        }
        "GetWatcherEvents" => {
            let Call { watcher_id, .. } = read_unary(request).await?;
            let changes = session.live.watches.poll(&watcher_id)?;
            Ok(unary(&json!({ "events": Vec::from_iter(changes.iter().map(describe)) })))
        }
        "RemoveWatcher" => {
            let Call { watcher_id, .. } = read_unary(request).await?;
            session.live.watches.remove(&watcher_id)?;
            Ok(unary(&json!({})))
        }
        _ => Err(ApiError::unsupported(format!("the call {call}"))),
    }
}

async fn begin(session: &Session, call: Call) -> ApiResult<Watch> {
    if call.include_entry {
        return Err(ApiError::unsupported("entries in a watch's events"));
    }
    let place = session.live.watches.reserve()?;
    let path = session.resolve(&call.path).await?;
    let files = session.files();
    if let Kind::File { .. } = session.ask(files.stat(path.as_bytes())).await?.kind {
        return Err(ApiError::invalid(format!("{path} is not a folder")));
    }
    let changes = session.ask(files.watch(path.as_bytes(), call.recursive)).await?;
    Ok(Watch::new(session.live.guest.clone(), changes, place))
}

fn describe(change: &FileChange) -> Value {
    let kind = match change.kind {
        ChangeKind::Created => "EVENT_TYPE_CREATE",
        ChangeKind::Written => "EVENT_TYPE_WRITE",
        ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
        ChangeKind::Removed => "EVENT_TYPE_REMOVE",
        ChangeKind::MovedAway => "EVENT_TYPE_RENAME",
    };
    json!({ "name": change.name, "type": kind })
}
