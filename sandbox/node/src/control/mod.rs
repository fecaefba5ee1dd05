//! E2B's control plane. To a project, another's sandbox does not exist.

mod create;
pub mod describe;
mod list;
mod network;
mod secrets;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use self::describe::credentials;
use super::body::{Request, header, json_reply, no_content, read_json};
use super::database::Project;
use super::error::{ApiError, ApiResult};
use super::handle::{SandboxHandle, SandboxState};
use super::node::{Node, not_running};
use super::{templates, usage};

const USUAL_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_FORKS: usize = 100;

/// What a client may say when it acts on a sandbox.
#[derive(Deserialize)]
struct SandboxActionRequest {
    timeout: Option<u32>,
    count: Option<usize>,
    #[serde(rename = "requireHealthyGuest")]
    requires_healthy_guest: Option<bool>,
    #[serde(flatten)]
    others: UnknownFields,
}

/// The fields of a request that we do not act on.
#[derive(Default, Deserialize)]
pub struct UnknownFields(BTreeMap<String, Value>);

impl UnknownFields {
    /// Refuses each by name, unless it asks for nothing, or is among `usual` with the value that it has there.
    pub fn refuse(&self, usual: &Value) -> ApiResult<()> {
        let is_empty = |value: &Value| [json!(null), json!([]), json!({})].contains(value);
        match self.0.iter().find(|(name, value)| !is_empty(value) && usual[name] != **value) {
            Some((name, value)) if value.is_boolean() => {
                Err(ApiError::unsupported(format!("{name}: {value}")))
            }
            Some((name, _)) => Err(ApiError::unsupported(name)),
            None => Ok(()),
        }
    }
}

pub async fn answer(node: &Arc<Node>, request: Request) -> ApiResult {
    let project = authenticate(node, &request)?;
    node.admission.count_request(&project)?;
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let versioned = ["/v2/", "/v3/"].into_iter().find_map(|version| path.strip_prefix(version));
    let route =
        Vec::from_iter(versioned.unwrap_or(&path).split('/').filter(|part| !part.is_empty()));
    let find = |id: &str| {
        let entry = node.find(id).filter(|entry| entry.project == project.name);
        entry.ok_or_else(|| not_running(&SandboxState::Gone))
    };
    if let ["sandboxes", id, ref action @ ..] = route[..]
        && let Ok(entry) = find(id)
    {
        if let ["fork" | "snapshots" | "metrics" | "network"] = action {
            node.wake(&entry).await?;
        }
        if let Some(live) = entry.live() {
            live.note_use();
        }
    }
    if method != Method::GET {
        node.policies.refresh(&project).await;
    }
    let key = key_of(&request)?.to_owned();
    let node = node.clone();
    match (method.as_str(), &route[..]) {
        ("POST", ["sandboxes"]) => {
            run_uncancellable(create::create(node, project, key, request)).await
        }
        ("GET", ["sandboxes"]) => list::list(&node, &project, &request, versioned.is_some()),
        ("GET", ["sandboxes", "metrics"]) => {
            Err(ApiError::unsupported("many sandboxes' metrics at once"))
        }
        ("GET", ["sandboxes", id]) => {
            Ok(json_reply(StatusCode::OK, &credentials(&node, &*find(id)?, &key)?))
        }
        ("DELETE", ["sandboxes", id]) => {
            let entry = find(id)?;
            run_uncancellable(async move { node.kill(&entry).await.map(|()| no_content()) }).await
        }
        (
            "POST",
            ["sandboxes", id, verb @ ("connect" | "resume" | "timeout" | "pause" | "fork")],
        ) => {
            let (entry, verb, order) = (find(id)?, (*verb).to_owned(), read_json(request).await?);
            run_uncancellable(
                async move { act(&node, (&project, &key), &entry, &verb, order).await },
            )
            .await
        }
        ("POST", ["sandboxes", id, "snapshots"]) => {
            let entry = find(id)?;
            run_uncancellable(templates::snapshot(node, project, entry, request)).await
        }
        ("GET", ["sandboxes", id, "metrics"]) => usage::answer(&*find(id)?, request).await,
        ("PUT", ["sandboxes", id, "network"]) => {
            let entry = find(id)?;
            run_uncancellable(network::update(node, project, entry, request)).await
        }
        (_, ["templates" | "snapshots", ..]) => {
            once_synced(&node, templates::answer(node.clone(), project, &route, request)).await
        }
        (_, ["secrets", rest @ ..]) => {
            once_synced(&node, secrets::answer(&node, &project, rest, request)).await
        }
        (_, ["sandboxes", id, what, ..]) => {
            find(id).and(Err(ApiError::unsupported(format!("a sandbox's {what}"))))
        }
        (_, [what @ ("volumes" | "volumecontent"), ..]) => {
            Err(ApiError::unsupported(format!("the {what} API")))
        }
        _ => Err(ApiError::not_found(format!("there is no route {method} {path}"))),
    }
}

pub fn authenticate(node: &Node, request: &Request) -> ApiResult<Project> {
    let project = node.database.project_of(key_of(request)?)?;
    project.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, "the API key is not valid"))
}

fn key_of(request: &Request) -> ApiResult<&str> {
    let bearer = || header(request, "authorization")?.strip_prefix("Bearer ");
    header(request, "x-api-key").or_else(bearer).ok_or_else(|| {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            "give a key in X-API-Key; `bellglass env` prints one",
        )
    })
}

/// Holds an answer back until what it tells of would outlast a power cut.
async fn once_synced(node: &Node, answer: impl Future<Output = ApiResult>) -> ApiResult {
    let response = answer.await?;
    node.database.sync().await?;
    Ok(response)
}

/// A client that leaves must not leave a sandbox halfway between two states.
pub async fn run_uncancellable(
    work: impl Future<Output = ApiResult> + Send + 'static,
) -> ApiResult {
    tokio::spawn(work).await.map_err(anyhow::Error::from)?
}

async fn act(
    node: &Arc<Node>,
    (project, key): (&Project, &str),
    entry: &Arc<SandboxHandle>,
    verb: &str,
    order: SandboxActionRequest,
) -> ApiResult {
    let facts = entry.facts();
    let usual = json!({
        "memory": true, "cpuCount": facts.cpus, "memoryMB": facts.memory_mib, "autoPause": facts.pauses_at_deadline,
    });
    order.others.refuse(&usual)?;
    if (order.count.is_some() && verb != "fork") || (order.timeout.is_some() && verb == "pause") {
        return Err(ApiError::invalid("only fork takes a count, and pause takes no timeout"));
    }
    if order.requires_healthy_guest.is_some() && verb != "pause" {
        return Err(ApiError::invalid("only pause takes requireHealthyGuest"));
    }
    let timeout = timeout_of(node, order.timeout)?;
    match verb {
        "pause" => {
            if order.requires_healthy_guest == Some(true) {
                require_answer(entry).await?;
            }
            node.pause(entry).await.map(|()| no_content())
        }
        "timeout" => {
            order.timeout.ok_or_else(|| ApiError::invalid("give a timeout, in seconds"))?;
            node.set_timeout(entry, timeout).await.map(|()| no_content())
        }
        "fork" => {
            let count =
                Some(order.count.unwrap_or(1)).filter(|count| (1..=MAX_FORKS).contains(count));
            let count = count
                .ok_or_else(|| ApiError::invalid(format!("count must be from 1 to {MAX_FORKS}")))?;
            let children = node.fork((project, key), entry, count, timeout).await?;
            let describe = |child: &Arc<SandboxHandle>| {
                Ok(json!({ "sandbox": credentials(node, child, key)? }))
            };
            let children = children.iter().map(describe).collect::<ApiResult<_>>()?;
            Ok(json_reply(StatusCode::CREATED, &children))
        }
        _ => {
            let is_new = node.connect(project, entry, timeout).await? || verb == "resume";
            Ok(json_reply(
                if is_new { StatusCode::CREATED } else { StatusCode::OK },
                &credentials(node, entry, key)?,
            ))
        }
    }
}

/// A pause needs no answer from the guest, unless its client asks for one.
async fn require_answer(entry: &SandboxHandle) -> ApiResult<()> {
    let Some(live) = entry.live() else { return Ok(()) };
    live.refuse_if_frozen()?;
    live.guest.usage().await.map(drop).map_err(|_| {
        let why = "the guest does not answer, so it was not paused; leave out requireHealthyGuest";
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why)
    })
}

fn timeout_of(node: &Node, seconds: Option<u32>) -> ApiResult<Duration> {
    let most = node.options.max_lifetime;
    match seconds.map(|seconds| Duration::from_secs(seconds.into())) {
        Some(asked) if asked > most => {
            Err(ApiError::invalid(format!("timeout can be at most {} s here", most.as_secs())))
        }
        asked => Ok(asked.unwrap_or(USUAL_TIMEOUT.min(most))),
    }
}
