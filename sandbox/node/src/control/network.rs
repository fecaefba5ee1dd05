//! What a request may say about its sandbox's network, at its start or while it runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::UnknownFields;
use crate::body::{Request, no_content, read_json};
use crate::database::Project;
use crate::error::{ApiError, ApiResult};
use crate::grants::{self, Headers, NetworkOverrides};
use crate::handle::SandboxHandle;
use crate::node::{Node, not_running};

/// How the SDKs say "everywhere".
const ALL_TRAFFIC: &str = "0.0.0.0/0";

/// For its hosts and its rules together.
const LONGEST: usize = 32 << 10;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    allow_public_traffic: Option<bool>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    #[serde(flatten)]
    others: UnknownFields,
}

#[derive(Deserialize)]
struct Rule {
    transform: Option<Transform>,
    #[serde(flatten)]
    others: UnknownFields,
}

#[derive(Default, Deserialize)]
struct Transform {
    headers: Option<Headers>,
    #[serde(flatten)]
    others: UnknownFields,
}

#[derive(Deserialize)]
struct Update {
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    network: Network,
}

/// What it leaves out is cleared. But private ports stay private, unless it says otherwise.
pub async fn update(
    node: Arc<Node>,
    project: Project,
    entry: Arc<SandboxHandle>,
    request: Request,
) -> ApiResult {
    let Update { allow_internet_access, network } = read_json(request).await?;
    let stays_private =
        entry.facts().narrowing.is_private && network.allow_public_traffic.is_none();
    let mut narrowing = network.narrowing(allow_internet_access != Some(false))?;
    narrowing.is_private |= stays_private;

    // A pause or a fork has either the old network or the new, in its facts as in its policy.
    let life = entry.life.lock().await;
    let live = entry.live().ok_or_else(|| not_running(&life))?;
    let context = live.context();
    let policy = grants::for_request(&node, &project, &narrowing)?;
    context.update_policy(policy, || node.update(&entry, |facts| facts.narrowing = narrowing))?;
    drop(life);

    tokio::select! {
        biased;
        // A resume settles it.
        () = live.ended() => {}
        settled = context.sync_guest_trust(&live.guest) => settled.map_err(|_| {
            let why = "the network has been changed, but the guest did not take the proxy's \
                       certificate, which its rules need; send the update again";
            ApiError::new(StatusCode::CONFLICT, why)
        })?,
    }
    Ok(no_content())
}

impl Network {
    pub fn narrowing(self, has_internet: bool) -> ApiResult<NetworkOverrides> {
        self.others.refuse(&json!({}))?;
        let (only, mut except) =
            (self.allow_out.filter(|it| !it.is_empty()), self.deny_out.unwrap_or_default());
        let denies_the_rest = !has_internet || except.iter().any(|host| host == ALL_TRAFFIC);
        except.retain(|host| host != ALL_TRAFFIC);
        let only = match only {
            Some(hosts) if hosts.iter().any(|host| host == ALL_TRAFFIC) => None,
            None if denies_the_rest => Some(Vec::new()),
            only => only,
        };
        let mut rules = BTreeMap::new();
        for (host, list) in self.rules.unwrap_or_default() {
            let list = list.into_iter().map(Rule::headers).collect::<ApiResult<_>>()?;
            if rules.insert(host.to_ascii_lowercase(), list).is_some() {
                return Err(ApiError::invalid(format!("rules: {host} is there twice")));
            }
        }
        // A public port is a way out for data, so a sandbox with no internet has one only by asking.
        let is_private = self.allow_public_traffic.map_or(denies_the_rest, |is_public| !is_public);
        let narrowing = NetworkOverrides { only, except, is_private, rules };
        if json!(narrowing).to_string().len() > LONGEST {
            return Err(ApiError::invalid(format!("network may have {LONGEST} bytes")));
        }
        Ok(narrowing)
    }
}

impl Rule {
    fn headers(self) -> ApiResult<Headers> {
        let transform = self.transform.unwrap_or_default();
        self.others.refuse(&json!({}))?;
        transform.others.refuse(&json!({}))?;
        Ok(transform.headers.unwrap_or_default())
    }
}
