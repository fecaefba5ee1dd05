//! Sends each request to the part that it is for. E2B has two hosts, and we have one port.

use std::sync::Arc;

use hyper::{Method, StatusCode};

use super::body::{Request, Response, header, reply};
use super::fleet::Fleet;
use super::problem::{Outcome, Problem};
use super::visit::{Visit, is_same};
use super::{control, envd, interpreter, report, templates, web};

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
    // A signed URL names no sandbox.
    if header(&request, "e2b-sandbox-id").is_some() || request.uri().path() == "/files" {
        return enter(fleet, request).await;
    }
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/readyz") if fleet.is_draining() => {
            Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "draining"))
        }
        (&Method::GET, "/healthz" | "/readyz") => Ok(reply(StatusCode::OK, TEXT, "ok\n")),
        (&Method::GET, "/metrics") => {
            let all = fleet.all();
            let running = all.iter().filter(|entry| entry.live().is_some()).count();
            Ok(reply(
                StatusCode::OK,
                "text/plain; version=0.0.4",
                report::metrics(running, all.len() - running),
            ))
        }
        (_, path) if path == "/ui" || path.starts_with("/ui/") => web::answer(fleet, request).await,
        (_, path) if path.starts_with(templates::UPLOADS) => {
            templates::upload(fleet, request).await
        }
        _ => control::answer(fleet, request).await,
    }
}

async fn enter(fleet: &Fleet, request: Request) -> Outcome {
    let port = header(&request, "e2b-sandbox-port").map_or(Ok(envd::PORT), str::parse);
    let port = port.map_err(|_| Problem::invalid("E2b-Sandbox-Port is not a port"))?;
    let traffic = header(&request, "e2b-traffic-access-token").filter(|_| port != envd::PORT);
    let entry = match (
        header(&request, "e2b-sandbox-id"),
        header(&request, "x-access-token").or(traffic),
    ) {
        (Some(id), Some(token)) => {
            let entry = fleet.find(id).ok_or_else(Problem::gone)?;
            let facts = entry.facts();
            if !is_same(token, &facts.access_token)
                && !(traffic.is_some() && is_same(token, &facts.traffic_token))
            {
                return Err(Problem::new(
                    StatusCode::UNAUTHORIZED,
                    "the token is not this sandbox's",
                ));
            }
            entry
        }
        _ if port == envd::PORT => envd::signer(fleet, &request)?,
        _ => return Err(Problem::new(StatusCode::UNAUTHORIZED, "give the sandbox's token")),
    };
    let visit = Visit::begin(fleet, &entry)?;
    let live = Arc::clone(&visit.live);
    let answer = async {
        match port {
            envd::PORT => envd::answer(visit, request).await,
            interpreter::PORT => interpreter::answer(visit, request).await,
            _ => Err(Problem::unsupported("access to a guest's ports")),
        }
    };
    tokio::select! {
        biased;
        outcome = answer => outcome,
        () = live.ended() => Err(Problem::gone()),
    }
}
