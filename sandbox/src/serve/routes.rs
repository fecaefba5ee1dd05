//! Sends each request to the part that it is for. E2B has many hosts, and we have one port.

use std::sync::Arc;

use hyper::{Method, StatusCode};

use super::body::{Request, Response, reply};
use super::fleet::Fleet;
use super::inside::{self, Address};
use super::problem::{Outcome, Problem};
use super::server::Ticket;
use super::{control, report, templates, web};

const TEXT: &str = "text/plain; charset=utf-8";

pub async fn answer(fleet: &Arc<Fleet>, ticket: &Arc<Ticket>, request: Request) -> Outcome {
    if let Some(address) = Address::of(&request)? {
        return inside::answer(fleet, address, request).await;
    }
    let is_get = request.method() == Method::GET;
    match request.uri().path() {
        "/readyz" if is_get && fleet.is_draining() => {
            Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "draining"))
        }
        "/healthz" | "/readyz" if is_get => Ok(reply(StatusCode::OK, TEXT, "ok\n")),
        "/metrics" if is_get => {
            if admit_by_key(fleet, ticket, &request).is_err() {
                ticket.admit_metrics()?;
            }
            Ok(metrics(fleet))
        }
        path if path == "/ui" || path.starts_with("/ui/") => {
            // The page itself needs no key, and `web` refuses the rest without one.
            if let Ok(project) = control::authenticate(fleet, &request) {
                ticket.admit_control(&project.name)?;
                ticket.reserve_answer(0).await?;
            }
            web::answer(fleet, request).await
        }
        path if path.starts_with(templates::UPLOADS) => {
            ticket.admit_build_upload()?;
            templates::upload(fleet, request).await
        }
        _ if is_get => {
            admit_by_key(fleet, ticket, &request)?;
            ticket.reserve_answer(0).await?;
            control::answer(fleet, request).await
        }
        _ => {
            admit_by_key(fleet, ticket, &request)?;
            // A change outlasts a client that leaves, and its ticket must count its memory as long.
            let (fleet, ticket) = (fleet.clone(), ticket.clone());
            control::to_the_end(async move {
                let _ticket = ticket;
                control::answer(&fleet, request).await
            })
            .await
        }
    }
}

fn admit_by_key(fleet: &Fleet, ticket: &Ticket, request: &Request) -> Outcome<()> {
    ticket.admit_control(&control::authenticate(fleet, request)?.name)
}

fn metrics(fleet: &Fleet) -> Response {
    let all = fleet.all();
    let running = all.iter().filter(|entry| entry.is_running()).count();
    let text = report::metrics(running, all.len() - running, fleet.pools.spares());
    reply(StatusCode::OK, "text/plain; version=0.0.4", text)
}
