//! Watches on folders, streamed or polled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bellglass_agent_client::ResponseStream;
use bellglass_protocol::{Change, Kind};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::AuthorizedRequest;
use super::connect::{self, Inbox, finished, frame, read_unary, send, unary};
use crate::body::Request;
use crate::error::{ApiError, ApiResult};
use crate::running::RunningSandbox;
use crate::{lock, token};

const MAX_WATCHES: usize = 64;

/// The bytes of events that are kept for a watch that is polled, which is about 1,000 events. The
/// guest holds more, until its own queue overflows.
const WAITING_BYTES: usize = 64 << 10;

/// About what an event takes beside its name.
const EVENT_COST: usize = 48;

const LONGEST_PATH: usize = 4096;

pub struct Watchers {
    polled: Mutex<HashMap<String, mpsc::UnboundedReceiver<ApiResult<WaitingEvent>>>>,
    places: Arc<Semaphore>,
}

impl Default for Watchers {
    fn default() -> Self {
        Self { polled: Mutex::default(), places: Arc::new(Semaphore::new(MAX_WATCHES)) }
    }
}

impl Watchers {
    /// Says whether no watch is open, polled or streamed.
    pub fn is_empty(&self) -> bool {
        self.places.available_permits() == MAX_WATCHES
    }
}

struct Event {
    kind: &'static str,
    name: String,
}

/// An event that waits to be polled, with its part of [`WAITING_BYTES`].
type WaitingEvent = (Event, OwnedSemaphorePermit);

impl Event {
    fn to_json(&self) -> Value {
        json!({ "name": self.name, "type": format!("EVENT_TYPE_{}", self.kind) })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Call {
    path: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

struct Watch {
    changes: ResponseStream<Change>,
    live: Arc<RunningSandbox>,
    _place: OwnedSemaphorePermit,
}

pub async fn answer(visit: AuthorizedRequest, call: &str, request: Request) -> ApiResult {
    let polled = &visit.live.watchers.polled;
    let unknown = || ApiError::not_found("there is no such watcher");
    match call {
        "WatchDir" => {
            let begun = async { Watch::begin(&visit, Inbox::of(request)?.first().await?).await };
            let mut watch = match begun.await {
                Ok(watch) => watch,
                Err(problem) => return Ok(finished(Err(problem))),
            };
            Ok(connect::stream(json!({ "keepalive": {} }), |outlet| async move {
                let _in_use = visit;
                send(&outlet, frame(&json!({ "start": {} }))).await;
                loop {
                    let event = watch.next().await?.to_json();
                    send(&outlet, frame(&json!({ "filesystem": event }))).await;
                }
            }))
        }
        "CreateWatcher" => {
            let mut watch = Watch::begin(&visit, read_unary(request).await?).await?;
            let (id, (sender, events)) = (token::<8>()?, mpsc::unbounded_channel());
            lock(polled).insert(id.clone(), events);
            tokio::spawn(async move {
                let live = watch.live.clone();
                let memory = Arc::new(Semaphore::new(WAITING_BYTES));
                let forward = async {
                    while let event = watch.next_within(&memory).await
                        && let is_last = event.is_err()
                        && sender.send(event).is_ok()
                        && !is_last
                    {}
                    // Its place is taken until its client removes it.
                    sender.closed().await;
                };
                tokio::select! { () = forward => {}, () = sender.closed() => {}, () = live.ended() => {} }
            });
            Ok(unary(&json!({ "watcherId": id })))
        }
        "GetWatcherEvents" => {
            let Call { watcher_id, .. } = read_unary(request).await?;
            let mut polled = lock(polled);
            let waiting = polled.get_mut(&watcher_id).ok_or_else(unknown)?;
            let events =
                std::iter::from_fn(|| waiting.try_recv().ok()).collect::<ApiResult<Vec<_>>>();
            if events.is_err() {
                polled.remove(&watcher_id);
            }
            let events = Vec::from_iter(events?.iter().map(|(event, _)| event.to_json()));
            Ok(unary(&json!({ "events": events })))
        }
        "RemoveWatcher" => {
            let Call { watcher_id, .. } = read_unary(request).await?;
            lock(polled).remove(&watcher_id).map(|_| unary(&json!({}))).ok_or_else(unknown)
        }
        _ => Err(ApiError::unsupported(format!("the call {call}"))),
    }
}

impl Watch {
    async fn begin(visit: &AuthorizedRequest, call: Call) -> ApiResult<Self> {
        if call.include_entry {
            return Err(ApiError::unsupported("entries in a watch's events"));
        }
        let full =
            |_| ApiError::overloaded(format!("the sandbox has its limit of {MAX_WATCHES} watches"));
        let _place = visit.live.watchers.places.clone().try_acquire_owned().map_err(full)?;
        let (path, files) = (visit.resolve(&call.path).await?, visit.files());
        if let Kind::File { .. } = visit.ask(files.stat(path.as_bytes())).await?.kind {
            return Err(ApiError::invalid(format!("{path} is not a folder")));
        }
        let changes = visit.ask(files.watch(path.as_bytes(), call.recursive)).await?;
        Ok(Self { changes, live: Arc::clone(&visit.live), _place })
    }

    /// Gives the next event once `memory` has room for it.
    async fn next_within(&mut self, memory: &Arc<Semaphore>) -> ApiResult<WaitingEvent> {
        let event = self.next().await?;
        let cost = u32::try_from(EVENT_COST + event.name.len()).expect("names are limited");
        let room = memory.clone().acquire_many_owned(cost).await;
        Ok((event, room.expect("the semaphore is never closed")))
    }

    async fn next(&mut self) -> ApiResult<Event> {
        let change = self.changes.next().await.map_err(|error| self.live.problem(error))?;
        let (kind, name) = match change {
            Some(Change::Created(name) | Change::MovedTo(name)) => ("CREATE", name),
            Some(Change::Written(name)) => ("WRITE", name),
            Some(Change::Attributes(name)) => ("CHMOD", name),
            Some(Change::Removed(name)) => ("REMOVE", name),
            Some(Change::MovedFrom(name)) => ("RENAME", name),
            Some(Change::Lost) => {
                return Err(ApiError::overloaded("the watch was read too slowly, and lost events"));
            }
            Some(Change::Watching) | None => {
                return Err(ApiError::not_found("the watch has ended"));
            }
        };
        let name = String::from_utf8_lossy(&name[..name.len().min(LONGEST_PATH)]).into_owned();
        Ok(Event { kind, name })
    }
}
