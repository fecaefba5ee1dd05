//! Sends each request to the part that it is for. E2B has many hosts, and we have one port.

use std::sync::Arc;

use bellglass_core::report;
use hyper::{Method, StatusCode};

use super::body::{Request, Response, reply};
use super::data_plane::{self, Address};
use super::error::{ApiError, ApiResult};
use super::node::Node;
use super::server::Ticket;
use super::{control, templates, web};

const TEXT: &str = "text/plain; charset=utf-8";

pub async fn answer(node: &Arc<Node>, ticket: &Arc<Ticket>, request: Request) -> ApiResult {
    if let Some(address) = Address::of(&request)? {
        return data_plane::answer(node, address, request).await;
    }
    let is_get = request.method() == Method::GET;
    match request.uri().path() {
        "/readyz" if is_get && node.is_draining() => {
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "draining"))
        }
        "/healthz" | "/readyz" if is_get => Ok(reply(StatusCode::OK, TEXT, "ok\n")),
        "/metrics" if is_get => {
            if admit_by_key(node, ticket, &request).is_err() {
                ticket.admit_metrics()?;
            }
            Ok(metrics(node))
        }
        path if path == "/ui" || path.starts_with("/ui/") => {
            // The page itself needs no key, and `web` refuses the rest without one.
            if let Ok(project) = control::authenticate(node, &request) {
                ticket.admit_control(&project.name)?;
                ticket.reserve_answer(0).await?;
            }
            web::answer(node, request).await
        }
        path if path.starts_with(templates::UPLOADS) => {
            ticket.admit_build_upload()?;
            templates::upload(node, request).await
        }
        _ if is_get => {
            admit_by_key(node, ticket, &request)?;
            ticket.reserve_answer(0).await?;
            control::answer(node, request).await
        }
        _ => {
            admit_by_key(node, ticket, &request)?;
            // A change outlasts a client that leaves, and its ticket must count its memory as long.
            let (node, ticket) = (node.clone(), ticket.clone());
            control::run_uncancellable(async move {
                let _ticket = ticket;
                control::answer(&node, request).await
            })
            .await
        }
    }
}

fn admit_by_key(node: &Node, ticket: &Ticket, request: &Request) -> ApiResult<()> {
    ticket.admit_control(&control::authenticate(node, request)?.name)
}

fn metrics(node: &Node) -> Response {
    let all = node.all();
    let running = all.iter().filter(|entry| entry.is_running()).count();
    let text = report::metrics(running, all.len() - running, node.pools.spares());
    reply(StatusCode::OK, "text/plain; version=0.0.4", text)
}
