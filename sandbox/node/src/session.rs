//! One request's stay inside a running sandbox, once a front has checked its token.

use std::collections::BTreeMap;
use std::sync::Arc;

use bellglass_agent_client::Files;
use bellglass_commands::Accounts;
use bellglass_policy::{Policy, Reference};

use crate::error::ServiceResult;
use crate::grants;
use crate::node::Node;
use crate::record::SandboxRecord;
use crate::running::InUse;

/// Access to a sandbox's commands, files and ports. While it lasts, the sandbox is not idle.
pub struct Session {
    /// The running sandbox.
    pub live: InUse,
    /// The sandbox's record when the session began.
    pub record: Arc<SandboxRecord>,
    /// Whom the request acts as. A front may change this from the sandbox's usual user.
    pub user: Option<String>,
    pub(crate) node: Arc<Node>,
}

impl Session {
    /// Takes out the variables that name one of the policy's secrets, and returns the rest with
    /// those names. It refuses a reference to a secret that does not exist.
    pub async fn split_secrets(
        &self,
        env: BTreeMap<String, String>,
        policy: &Arc<Policy>,
    ) -> ServiceResult<(BTreeMap<String, String>, Vec<String>)> {
        if !env.values().any(|text| text.contains(Reference::START)) {
            return Ok((env, Vec::new()));
        }
        let policy = policy.clone();
        self.node.blocking(move |_| grants::split_secrets(env, &policy)).await
    }

    /// Returns the guest's files, with the permissions of the session's user.
    pub fn files(&self) -> Files<'_> {
        self.live.guest.files(self.user.as_deref())
    }

    /// Waits for something that the guest was asked, and classifies its failure.
    pub async fn ask<T>(&self, step: impl Future<Output = anyhow::Result<T>>) -> ServiceResult<T> {
        step.await.map_err(|error| self.live.classify(error))
    }

    /// Returns the guest's users and groups, which are read only once.
    pub async fn accounts(&self) -> ServiceResult<&Accounts> {
        self.ask(self.live.accounts.get_or_try_init(|| Accounts::read(&self.live.guest))).await
    }

    async fn home(&self) -> ServiceResult<String> {
        Ok(self.accounts().await?.home_of(self.user.as_deref().unwrap_or("root")).to_owned())
    }

    /// Makes a path absolute, with no `.` or `..`. A relative one starts at the template's folder,
    /// or else, as `~` does, at the user's home.
    pub async fn resolve(&self, path: &str) -> ServiceResult<String> {
        let (start, rest) = match (path.strip_prefix('~'), &self.record.workdir) {
            _ if path.starts_with('/') => (String::new(), path),
            (Some(rest), _) if rest.is_empty() || rest.starts_with('/') => {
                (self.home().await?, rest)
            }
            (_, Some(folder)) if self.user == self.record.user => (folder.clone(), path),
            _ => (self.home().await?, path),
        };
        Ok(bellglass_core::text::clean_path(&start, rest))
    }
}
