//! Takes the requests for the inside of a sandbox. It finds which sandbox and which port each is
//! for, checks its token, and passes it on.

use std::sync::Arc;

use bellglass_audit::SandboxId;
use hyper::StatusCode;

use bellglass_http::body::{Request, header};
use bellglass_http::{ApiError, ApiResult, Ticket};
use bellglass_node::{SandboxHandle, SandboxRecord, SandboxService, constant_time_eq};

use crate::envd::Signature;
use crate::{envd, interpreter, ports};

/// The sandbox and the port that a request is for.
#[derive(Debug, PartialEq, Eq)]
pub struct Address {
    /// The sandbox's id, which a signed URL need not name.
    sandbox: Option<String>,
    port: u16,
    /// Whether the host names them. A page from the guest is safe only under a host of its own.
    is_by_host: bool,
}

impl Address {
    /// Finds the address in a request's headers, or else in its host. A request for the control
    /// plane has none.
    pub fn of(request: &Request) -> ApiResult<Option<Self>> {
        if let Some(id) = header(request, "e2b-sandbox-id") {
            let port = header(request, "e2b-sandbox-port").map_or(Ok(envd::PORT), str::parse);
            let port = port.map_err(|_| ApiError::invalid("E2b-Sandbox-Port is not a port"))?;
            return Ok(Some(Self { sandbox: Some(id.to_owned()), port, is_by_host: false }));
        }
        let signed = || Self { sandbox: None, port: envd::PORT, is_by_host: false };
        let by_host = header(request, "host").and_then(Self::of_host);
        Ok(by_host.or((request.uri().path() == "/files").then(signed)))
    }

    /// Reads a host that starts with `PORT-ID`, under any domain.
    fn of_host(host: &str) -> Option<Self> {
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        let sandbox = Some(id.parse::<SandboxId>().ok()?.to_string());
        Some(Self { sandbox, port: port.parse().ok()?, is_by_host: true })
    }
}

/// Answers a request that is for a port of a sandbox.
pub async fn answer_inside(
    service: &SandboxService,
    address: Address,
    request: Request,
) -> ApiResult {
    let ticket = Ticket::of(&request)?;
    let proof = Proof::of(&address, &request)?;
    let Admitted { sandbox, record, is_public } =
        authenticate(service, &ticket, &address, proof).await?;
    let watched = sandbox.clone();
    ticket.close_connection_when(async move { watched.tokens_replaced(&record).await });

    if is_public {
        let record_size = ports::record_size(&request);
        ticket.admit_public(&sandbox.project, &sandbox.id, record_size).await?;
    } else {
        ticket.admit_inside(&sandbox.project).await?;
        let path = request.uri().path().to_owned();
        match (address.port, path.as_str()) {
            (envd::PORT, "/files") => ticket.admit_transfer().await?,
            (envd::PORT, "/process.Process/List") => drop(ticket.reserve_answer(0).await?),
            _ => {}
        }
    }

    let session = service.enter(&sandbox).await?;
    let live = Arc::clone(&session.live);
    let answer = async {
        match address.port {
            envd::PORT => envd::answer(session, request).await,
            interpreter::PORT => interpreter::answer(session, request).await,
            port => ports::answer(session, port, request).await,
        }
    };
    tokio::select! {
        biased;
        outcome = answer => outcome,
        () = live.guest.ended() => Err(ApiError::gone()),
    }
}

/// What a request offers for its right to go inside.
enum Proof {
    Signature(Box<Signature>),
    Tokens { access: Option<String>, traffic: Option<String> },
}

impl Proof {
    fn of(address: &Address, request: &Request) -> ApiResult<Self> {
        let access = header(request, "x-access-token").map(str::to_owned);
        let is_for_envd = address.port == envd::PORT;
        if address.sandbox.is_none() || (is_for_envd && access.is_none()) {
            return Ok(Self::Signature(Box::new(Signature::of(request)?)));
        }
        let traffic = header(request, "e2b-traffic-access-token").filter(|_| !is_for_envd);
        Ok(Self::Tokens { access, traffic: traffic.map(str::to_owned) })
    }
}

/// The sandbox that a request may go inside.
struct Admitted {
    sandbox: Arc<SandboxHandle>,
    /// The record whose tokens the request was checked against.
    record: Arc<SandboxRecord>,
    /// Whether the request gets in only because the port is public.
    is_public: bool,
}

/// Checks a request's proof. The access token opens every port, and the traffic token all but that
/// for commands and files. Under its own host, one of the guest's own servers needs neither, unless
/// its sandbox is private.
async fn authenticate(
    service: &SandboxService,
    ticket: &Ticket,
    address: &Address,
    proof: Proof,
) -> ApiResult<Admitted> {
    let named = match &address.sandbox {
        Some(id) => service.find_for_token(id).await?,
        None => None,
    };
    let (access, traffic) = match proof {
        Proof::Tokens { access, traffic } => (access, traffic),
        Proof::Signature(signature) => {
            let check = |sandbox: Arc<SandboxHandle>| {
                let record = sandbox.record();
                signature.is_by(&record).then_some(Admitted { sandbox, record, is_public: false })
            };
            let signer = if address.sandbox.is_some() {
                named.and_then(check)
            } else {
                let all = service.all_for_token().await?;
                ticket.search_for_signer(|| all.into_iter().find_map(check))?
            };
            return signer.ok_or_else(|| {
                ApiError::new(StatusCode::UNAUTHORIZED, "the signature is not valid")
            });
        }
    };

    let sandbox = named.ok_or_else(ApiError::gone)?;
    let record = sandbox.record();
    let has_token = access.is_some_and(|token| constant_time_eq(&token, &record.access_token))
        || traffic.is_some_and(|token| constant_time_eq(&token, &record.traffic_token));
    let is_open = address.is_by_host
        && !record.network.is_private
        && ![envd::PORT, interpreter::PORT].contains(&address.port);
    if !has_token && !is_open {
        return Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "give this sandbox's token in X-Access-Token, or for its ports in E2B-Traffic-Access-Token",
        ));
    }
    Ok(Admitted { sandbox, record, is_public: !has_token })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn a_host_names_a_sandbox_only_by_its_whole_first_label(port: u16, id in "[0-9a-fA-F]{24}", domain in "[a-z0-9.:-]{1,20}") {
            let expected = Address { sandbox: Some(id.to_lowercase()), port, is_by_host: true };
            prop_assert_eq!(Address::of_host(&format!("{port}-{id}.{domain}")), Some(expected));
            for other in [format!("api.{port}-{id}.{domain}"), format!("{port}-{id}0.{domain}"), format!("x{port}-{id}.{domain}")] {
                prop_assert_eq!(Address::of_host(&other), None);
            }
        }
    }
}
