//! The web page, at `/ui`.
//!
//! The page itself is public and holds no data. Its script sends a project's key in a header, and
//! there is no cookie, so a guest's own page on a neighbouring host has nothing to ride on.

mod overview;
mod timeline;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::Result;
use bellglass_audit_views::live::{self, Page};
use hyper::header::HeaderValue;
use hyper::{Method, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;

use super::body::{Request, json_reply, reply};
use super::control::authenticate;
use super::error::{ApiError, ApiResult};
use super::lock;
use super::node::Node;

const MAX_STREAMS: usize = 16;

/// How many logs are read at once, for all projects together. Each reading may hold a huge line.
const MAX_READINGS: usize = 2;

static READINGS: Semaphore = Semaphore::const_new(MAX_READINGS);

static PAGE: LazyLock<Page> = LazyLock::new(live::page);

#[derive(Default)]
pub struct Web {
    projects: Mutex<HashMap<String, Arc<Reader>>>,
}

/// A project's share of the reading of logs.
struct Reader {
    streams: Arc<Semaphore>,
    /// A line may be huge, so it reads one log at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

pub async fn answer(node: &Arc<Node>, request: Request) -> ApiResult {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let route = Vec::from_iter(path.split('/').filter(|part| !part.is_empty()).skip(1));
    let mut response = if method == Method::GET && route.is_empty() {
        reply(StatusCode::OK, "text/html; charset=utf-8", PAGE.html.as_str())
    } else {
        let project = authenticate(node, &request)?;
        node.admission.count_request(&project)?;
        match (&method, &route[..]) {
            (&Method::GET, ["overview"]) => {
                json_reply(StatusCode::OK, &overview::of(node, &project.name).await?)
            }
            (&Method::GET, ["logs", log]) => {
                timeline::stream(node, &project.name, log, request).await?
            }
            _ => return Err(ApiError::not_found(format!("there is no route {method} {path}"))),
        }
    };
    for (name, value) in [
        ("content-security-policy", PAGE.policy.as_str()),
        ("cache-control", "no-store"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "no-referrer"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}

impl Web {
    fn reader(&self, project: &str) -> Arc<Reader> {
        let new = || Reader { streams: Semaphore::new(MAX_STREAMS).into(), turn: Arc::default() };
        lock(&self.projects).entry(project.to_owned()).or_insert_with(|| new().into()).clone()
    }
}

impl Reader {
    fn reserve_stream(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.streams.clone().try_acquire_owned().map_err(|_| {
            ApiError::overloaded(format!("the project has its limit of {MAX_STREAMS} logs open"))
        })
    }

    /// Does `work` off the daemon's thread. It keeps its turn even if its client leaves.
    async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turn.clone().lock_owned().await;
        let reading = READINGS.acquire().await?;
        spawn_blocking(move || (work(), turn, reading).0).await?
    }
}
