//! What a sandbox is granted: its project's policy, less what its request took away, and the
//! headers that its request has the proxy set.

mod cache;
pub mod keyring;
mod log_settings;
mod review;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use bellglass_core::report;
use bellglass_policy::{Policy, Reference, SecretTemplate, Transform};
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::cache::PolicyCache;
pub use self::log_settings::LogSettings;
pub use self::review::review_running;
use super::database::Project;
use super::error::{ApiError, ApiResult};
use super::handle::SandboxRecord;
use super::node::Node;

pub type Headers = BTreeMap<String, String>;

/// What a request made of its project's policy. Nothing in it opens a host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NetworkOverrides {
    pub only: Option<Vec<String>>,
    pub except: Vec<String>,
    /// Its ports take only requests that have its traffic token.
    #[serde(default)]
    pub is_private: bool,
    /// For each host, the headers of each of its rules, with placeholders for secrets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rules: BTreeMap<String, Vec<Headers>>,
}

impl NetworkOverrides {
    /// As a sandbox's `network`.
    pub fn to_json(&self) -> Value {
        let mut network = json!({ "denyOut": self.except, "allowPublicTraffic": !self.is_private });
        self.only.iter().for_each(|only| network["allowOut"] = json!(only));
        for (host, rules) in &self.rules {
            let shown = |headers: &Headers| {
                let mut headers = headers.clone();
                headers.retain(|_, text| !has_random_placeholder(text));
                json!({ "transform": { "headers": headers } })
            };
            network["rules"][host] = rules.iter().map(shown).collect();
        }
        network
    }

    pub fn allows_any(&self) -> bool {
        self.only.as_ref().is_none_or(|only| !only.is_empty())
    }

    /// Without the hosts that `policy` has ceased to allow.
    fn within(mut self, policy: &Policy) -> Self {
        let is_allowed = |host: &String| host.parse().is_ok_and(|it| policy.has_rule_for(&it));
        self.only.iter_mut().for_each(|only| only.retain(is_allowed));
        self
    }

    fn apply(&self, mut policy: Policy) -> Result<Policy> {
        let parse =
            |hosts: &[String]| hosts.iter().map(|host| host.parse()).collect::<Result<Vec<_>>>();
        if let Some(only) = &self.only {
            policy = policy.narrowed_to(parse(only).context("allowOut")?).context("allowOut")?;
        }
        let transforms = self.rules.iter().map(|(host, rules)| {
            let headers = rules.iter().flatten().map(|(name, text)| (&**name, &**text));
            Transform::new(host, headers).with_context(|| format!("rules: {host}"))
        });
        policy = policy.transforming(transforms.collect::<Result<_>>()?).context("rules")?;
        Ok(policy.denying(parse(&self.except).context("denyOut")?))
    }
}

fn has_random_placeholder(text: &str) -> bool {
    SecretTemplate::parse(text).is_ok_and(|filling| filling.references().any(Reference::is_random))
}

fn policy_of(node: &Node, project: &Project) -> Result<Policy> {
    Ok(with_keyring(node, project, (*node.policies.get(project)?).clone()))
}

fn with_keyring(node: &Node, project: &Project, mut policy: Policy) -> Policy {
    policy.keyring = keyring::of(&node.installation.home, &node.database, &project.name);
    policy
}

/// Refuses what the project's policy does not allow, and rules for secrets that it does not have.
pub fn for_request(
    node: &Node,
    project: &Project,
    narrowing: &NetworkOverrides,
) -> ApiResult<Policy> {
    let policy = narrowing.apply(policy_of(node, project)?);
    let policy = policy.map_err(|error| ApiError::invalid(format!("{error:#}")))?;
    policy.references().into_iter().try_for_each(|it| require(&policy, "rules", it))?;
    Ok(policy)
}

/// For a sandbox that is resumed or adopted. It loses what the project has lost meanwhile.
pub fn on_return(node: &Node, project: &Project, narrowing: &NetworkOverrides) -> Result<Policy> {
    let policy = policy_of(node, project)?;
    narrowing.clone().within(&policy).apply(policy)
}

/// As [`on_return`], where no client has asked for the return. A policy that cannot be read is then
/// no reason to keep the sandbox from its clients, so it gets one that grants nothing.
pub async fn on_unasked_return(
    node: &Node,
    project: &Project,
    facts: &SandboxRecord,
) -> Result<Policy> {
    node.policies.refresh(project).await;
    match (on_return(node, project, &facts.narrowing), &facts.log_settings) {
        (Err(error), Some(log_settings)) => {
            report::error(&error);
            let mut policy = with_keyring(node, project, Policy::parse("", Path::new(""))?);
            log_settings.apply_to(&mut policy);
            // Its rules open no host. They name the tenant's secrets, which must still be redacted.
            facts.narrowing.clone().within(&policy).apply(policy)
        }
        (outcome, _) => outcome,
    }
}

/// Takes out the variables that name one of the policy's secrets, as `Secret.fill` spells that.
/// Those that name the project's own stay as they are: only a rule turns that text into a value.
pub fn split_secrets(
    mut env: BTreeMap<String, String>,
    policy: &Policy,
) -> ApiResult<(BTreeMap<String, String>, Vec<String>)> {
    let secrets = env.extract_if(.., |variable, text| {
        let name = text.strip_prefix(Reference::START).and_then(|it| it.strip_suffix('}'));
        name == Some(variable) && policy.secret(variable).is_ok()
    });
    let secrets = Vec::from_iter(secrets.map(|(variable, _)| variable));
    for (variable, text) in env.iter().filter(|(_, text)| text.contains(Reference::START)) {
        let filling = SecretTemplate::parse(text);
        let filling = filling.map_err(|error| ApiError::invalid(format!("{variable}: {error}")))?;
        // One that was deleted under a rule stops only the requests that need it.
        let named = policy.references();
        let mut unknown = filling.references().filter(|it| !named.contains(it));
        unknown.try_for_each(|reference| require(policy, variable, reference))?;
    }
    Ok((env, secrets))
}

/// Refuses all but a secret of the project's own.
fn require(policy: &Policy, place: &str, reference: &Reference) -> ApiResult<()> {
    let found = policy.keyring.find(reference);
    if found.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?.is_some() {
        return Ok(());
    }
    let mut names = policy.secrets.iter().map(|secret| &secret.name);
    let operators = names.find(|name| name.eq_ignore_ascii_case(reference.as_str()));
    Err(ApiError::invalid(match operators {
        Some(name) => format!(
            "{place}: {name} is a secret of the operator's, and can only be the whole value of a \
             variable of that name"
        ),
        None => format!("{place}: the project has no secret {reference}"),
    }))
}
