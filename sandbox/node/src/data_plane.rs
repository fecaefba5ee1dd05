//! Requests for the inside of a sandbox: which one, which of its ports, and whether they have the right.

use std::future::pending;
use std::sync::Arc;

use bellglass_audit::SandboxId;
use hyper::StatusCode;

use super::authorized::{AuthorizedRequest, constant_time_eq};
use super::body::{Request, header};
use super::error::{ApiError, ApiResult};
use super::handle::SandboxHandle;
use super::node::Node;
use super::{envd, interpreter, ports, server};

#[derive(Debug, PartialEq, Eq)]
pub struct Address {
    /// A signed URL need name none.
    sandbox: Option<String>,
    port: u16,
    /// A page from the guest is safe only under a host of its own.
    is_by_host: bool,
}

impl Address {
    /// By its headers, or else by its host.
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

    /// `PORT-ID`, under any domain.
    fn of_host(host: &str) -> Option<Self> {
        let (port, id) = host.split_once('.')?.0.split_once('-')?;
        let sandbox = Some(id.parse::<SandboxId>().ok()?.to_string());
        Some(Self { sandbox, port: port.parse().ok()?, is_by_host: true })
    }
}

pub async fn answer(node: &Arc<Node>, address: Address, request: Request) -> ApiResult {
    node.apply_revocations()?;
    let (entry, is_public) = authenticate(node, &address, &request)?;
    let mut token_changes = entry.token_changes.subscribe();
    server::close_connection_when(&request, async move {
        if token_changes.changed().await.is_err() {
            pending::<()>().await;
        }
    });
    server::admit_inside(&request, &entry, address.port, is_public).await?;
    node.wake(&entry).await?;
    let visit = AuthorizedRequest::begin(node, &entry)?;
    let live = Arc::clone(&visit.live);
    let answer = async {
        match address.port {
            envd::PORT => envd::answer(visit, request).await,
            interpreter::PORT => interpreter::answer(visit, request).await,
            port => ports::answer(visit, port, request).await,
        }
    };
    tokio::select! {
        biased;
        outcome = answer => outcome,
        () = live.ended() => Err(ApiError::gone()),
    }
}

/// The access token opens every port, and the traffic token all but that for commands and files. Under
/// its own host, one of the guest's own servers needs neither, unless its sandbox is private.
///
/// Returns the sandbox, and whether the request gets in only because the port is public.
fn authenticate(
    node: &Node,
    address: &Address,
    request: &Request,
) -> ApiResult<(Arc<SandboxHandle>, bool)> {
    let Address { ref sandbox, port, is_by_host } = *address;
    let access = header(request, "x-access-token");
    let Some(id) = sandbox else { return Ok((envd::signer(node, request)?, false)) };
    if port == envd::PORT && access.is_none() {
        return Ok((envd::signer_named(node, id, request)?, false));
    }
    let entry = node.find(id).ok_or_else(ApiError::gone)?;
    let facts = entry.facts();
    let traffic = header(request, "e2b-traffic-access-token").filter(|_| port != envd::PORT);
    if access.is_some_and(|token| constant_time_eq(token, &facts.access_token))
        || traffic.is_some_and(|token| constant_time_eq(token, &facts.traffic_token))
    {
        return Ok((entry, false));
    }
    if is_by_host && !facts.narrowing.is_private && ![envd::PORT, interpreter::PORT].contains(&port)
    {
        return Ok((entry, true));
    }
    Err(ApiError::new(
        StatusCode::UNAUTHORIZED,
        "give this sandbox's token in X-Access-Token, or for its ports in E2B-Traffic-Access-Token",
    ))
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
