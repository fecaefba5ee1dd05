//! Streams a command's output to one client, and notes what has really left the daemon.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_protocol::Stream;
use hyper::body::Bytes;
use serde_json::json;
use tokio::sync::oneshot;

use super::backlog::{Chunk, Cursor, Next};
use super::{Process, Processes};
use crate::body::Outlet;
use crate::envd::connect::{frame, send};
use crate::error::{ApiError, ApiResult};

/// One client's view of a command: what it has missed, and then the rest.
pub struct Attachment {
    pub process: Arc<Process>,
    cursor: Cursor,
}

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

impl Attachment {
    pub fn to(process: &Arc<Process>) -> ApiResult<Self> {
        Ok(Self { cursor: process.backlog.attach()?, process: process.clone() })
    }

    /// Sends the command's start, its output and its end.
    pub async fn stream(mut self, processes: &Processes, outlet: &Outlet) -> ApiResult<()> {
        let process = self.process.clone();
        send(outlet, frame(&json!({ "event": { "start": { "pid": process.pid } } }))).await;
        while let Some(next) = self.cursor.next().await {
            let Chunk { stream, bytes, end } = match next {
                Next::Chunk(chunk) => chunk,
                Next::Gap => process.notice("earlier output is no longer kept"),
            };
            if outlet.is_closed() || !process.handover.advance(stream, end) {
                return Err(ApiError::gone());
            }
            let backlog = process.backlog.clone();
            let note_delivered = move || backlog.note_delivered(stream, end);
            if bytes.is_empty() {
                note_delivered();
            } else {
                write_through(outlet, self.data(stream, bytes), note_delivered).await;
            }
        }
        // If this client has left, the next can still hear how the command ended.
        let room = outlet.reserve().await.map_err(|_| ApiError::gone())?;
        processes.remove(&process);
        let backlog = process.backlog.clone();
        match backlog.end().unwrap_or(Err(ApiError::gone())) {
            Ok(end) => {
                room.send(Ok(tracked(end, move || backlog.forget())));
                Ok(())
            }
            Err(problem) => {
                backlog.forget();
                Err(problem)
            }
        }
    }

    fn data(&self, stream: Stream, bytes: Bytes) -> Bytes {
        let name = match stream {
            _ if self.process.is_on_terminal => "pty",
            Stream::Stdout => "stdout",
            Stream::Stderr => "stderr",
        };
        frame(&json!({ "event": { "data": { name: STANDARD.encode(bytes) } } }))
    }
}
