//! Streams a command's output to one client, and notes what has really left the daemon.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_protocol::{Exit, Stream};
use hyper::body::Bytes;
use serde_json::json;
use tokio::sync::oneshot;

use bellglass_commands::{Attachment, Chunk, CommandError, Commands, Ending};
use bellglass_http::body::Outlet;
use bellglass_http::{ApiError, ApiResult};

use super::connect::{frame, send};

/// Bytes that call a function when they are dropped. The HTTP server drops a part of a body once it
/// has written it to the connection, or once the client has left.
struct Tracked {
    bytes: Bytes,
    on_drop: Option<Box<dyn FnOnce() + Send>>,
}

impl AsRef<[u8]> for Tracked {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        if let Some(on_drop) = self.on_drop.take() {
            on_drop();
        }
    }
}

fn tracked(bytes: Bytes, on_drop: impl FnOnce() + Send + 'static) -> Bytes {
    Bytes::from_owner(Tracked { bytes, on_drop: Some(Box::new(on_drop)) })
}

/// Sends `bytes`, calls `then` once they are written, and waits for that. So a client that reads
/// slowly never has more than one message in the daemon's memory.
pub async fn write_through(outlet: &Outlet, bytes: Bytes, then: impl FnOnce() + Send + 'static) {
    let Ok(room) = outlet.reserve().await else { return };
    let (written, is_written) = oneshot::channel();
    room.send(Ok(tracked(bytes, move || {
        then();
        let _ = written.send(());
    })));
    let _ = is_written.await;
}

/// Sends a command's start, its output and its end.
pub async fn stream(
    mut attachment: Attachment,
    commands: &Commands,
    outlet: &Outlet,
) -> ApiResult<()> {
    let process = attachment.process.clone();
    send(outlet, frame(&json!({ "event": { "start": { "pid": process.pid } } }))).await;
    while let Some(chunk) = attachment.next().await {
        if outlet.is_closed() {
            return Err(ApiError::gone());
        }
        let note_delivered = attachment.begin_delivery(&chunk)?;
        if chunk.bytes.is_empty() {
            note_delivered();
        } else {
            write_through(outlet, data_message(chunk, process.is_on_terminal), note_delivered)
                .await;
        }
    }
    // If this client has left, the next can still hear how the command ended.
    let room = outlet.reserve().await.map_err(|_| ApiError::gone())?;
    let (ending, note_heard) = attachment.finish(commands)?;
    room.send(Ok(tracked(end_message(&ending)?, note_heard)));
    Ok(())
}

fn data_message(chunk: Chunk, is_on_terminal: bool) -> Bytes {
    let name = match chunk.stream {
        _ if is_on_terminal => "pty",
        Stream::Stdout => "stdout",
        Stream::Stderr => "stderr",
    };
    frame(&json!({ "event": { "data": { name: STANDARD.encode(chunk.bytes) } } }))
}

fn end_message(ending: &Ending) -> ApiResult<Bytes> {
    let (code, mut status) = match ending.exit {
        Exit::Code(code) => (code.into(), format!("exit status {code}")),
        Exit::Signal(signal) => (-1, format!("signal: {signal}")),
        Exit::TimedOut => return Err(CommandError::TimedOut.into()),
    };
    for limit in &ending.limits_reached {
        status += &format!(", after it reached its {limit} limit");
    }
    let error = (code != 0).then_some(&status);
    let end = json!({ "exitCode": code, "exited": code >= 0, "status": status, "error": error });
    Ok(frame(&json!({ "event": { "end": end } })))
}
