//! What a sandbox is granted: its project's policy, less what its request took away.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::database::Project;
use super::fleet::Fleet;
use super::problem::{Outcome, Problem};
use crate::Policy;

/// What a request took away from its project's policy.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Narrowing {
    pub only: Option<Vec<String>>,
    pub except: Vec<String>,
    /// Its ports take only requests that have its traffic token.
    #[serde(default)]
    pub is_private: bool,
}

impl Narrowing {
    /// As a sandbox's `network`.
    pub fn to_json(&self) -> Value {
        let mut network = json!({ "denyOut": self.except, "allowPublicTraffic": !self.is_private });
        self.only.iter().for_each(|only| network["allowOut"] = json!(only));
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
        Ok(policy.denying(parse(&self.except).context("denyOut")?))
    }
}

fn policy_of(project: &Project) -> Result<Policy> {
    // An empty file, so that denials speak of a policy and not of an option of `run`.
    project
        .policy
        .as_ref()
        .map_or_else(|| Policy::parse("", Path::new("")), |path| Policy::read(path.as_ref()))
}

/// Refuses what the project's policy does not allow.
pub fn for_request(_fleet: &Fleet, project: &Project, narrowing: &Narrowing) -> Outcome<Policy> {
    narrowing.apply(policy_of(project)?).map_err(|error| Problem::invalid(format!("{error:#}")))
}

/// For a sandbox that is resumed or adopted. It loses what the project has lost meanwhile.
pub fn on_return(_fleet: &Fleet, project: &Project, narrowing: &Narrowing) -> Result<Policy> {
    let policy = policy_of(project)?;
    narrowing.clone().within(&policy).apply(policy)
}

/// Takes out the variables that name one of the policy's secrets, as `Secret.fill` spells that.
pub fn split_secrets(
    mut env: BTreeMap<String, String>,
    policy: &Policy,
) -> Outcome<(BTreeMap<String, String>, Vec<String>)> {
    const START: &str = "${e2b.secrets.";
    let secrets = Vec::from_iter(env.extract_if(.., |_, value| value.contains(START)));
    let name_of = |(variable, value): (String, String)| {
        if value != format!("{START}{variable}}}") {
            return Err(Problem::invalid(format!(
                "{variable} names a secret, which must have the same name and be its whole value"
            )));
        }
        policy.secret(&variable).map_err(|_| {
            Problem::invalid(format!("the project's policy has no secret {variable}"))
        })?;
        Ok(variable)
    };
    Ok((env, secrets.into_iter().map(name_of).collect::<Outcome<_>>()?))
}
