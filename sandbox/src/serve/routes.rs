//! Sends each request to the part that it is for. E2B has many hosts, and we have one port.

use std::sync::Arc;

use hyper::{Method, StatusCode};

use super::body::{Request, Response, reply};
use super::fleet::Fleet;
use super::inside::{self, Address};
use super::problem::{Outcome, Problem};
use super::{control, envd, report, templates, web};

const TEXT: &str = "text/plain; charset=utf-8";

pub async fn answer(fleet: &Arc<Fleet>, request: Request) -> Response {
    let is_rpc = envd::is_rpc(request.uri().path());
    let response = route(fleet, request).await.unwrap_or_else(|problem| {
        problem.reply(&if is_rpc { problem.to_rpc_json() } else { problem.to_json() })
    });
    report::count("requests_total", &format!("status=\"{}\"", response.status().as_u16()), 1.0);
    response
}

async fn route(fleet: &Arc<Fleet>, request: Request) -> Outcome {
    if let Some(address) = Address::of(&request)? {
        return inside::answer(fleet, address, request).await;
    }
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/readyz") if fleet.is_draining() => {
            Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "draining"))
        }
        (&Method::GET, "/healthz" | "/readyz") => Ok(reply(StatusCode::OK, TEXT, "ok\n")),
        (&Method::GET, "/metrics") => {
            let all = fleet.all();
            let running = all.iter().filter(|entry| entry.is_running()).count();
            Ok(reply(
                StatusCode::OK,
                "text/plain; version=0.0.4",
                report::metrics(running, all.len() - running, fleet.pools.spares()),
            ))
        }
        (_, path) if path == "/ui" || path.starts_with("/ui/") => web::answer(fleet, request).await,
        (_, path) if path.starts_with(templates::UPLOADS) => {
            templates::upload(fleet, request).await
        }
        _ => control::answer(fleet, request).await,
    }
}
