//! A request that has the right to go inside its sandbox.

use std::sync::Arc;

use bellglass_agent_client::Files;
use sha2::{Digest, Sha256};

use super::envd::Accounts;
use super::error::{ApiError, ApiResult};
use super::handle::{SandboxHandle, SandboxRecord};
use super::node::Node;
use super::running::InUse;

/// While it lasts, the sandbox is not idle.
pub struct AuthorizedRequest {
    pub live: InUse,
    pub facts: Arc<SandboxRecord>,
    /// Whom it acts as.
    pub user: Option<String>,
}

/// How long it takes says nothing about where they differ.
pub fn constant_time_eq(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

impl AuthorizedRequest {
    pub fn begin(node: &Node, entry: &SandboxHandle) -> ApiResult<Self> {
        let (live, facts) = (entry.live().ok_or_else(ApiError::gone)?.enter(), entry.facts());
        live.refuse_if_frozen()?;
        node.discard_older_folder(entry, &live)?;
        Ok(Self { live, user: facts.user.clone(), facts })
    }

    pub fn files(&self) -> Files<'_> {
        self.live.guest.files(self.user.as_deref())
    }

    /// For what the guest was asked.
    pub async fn ask<T>(&self, step: impl Future<Output = anyhow::Result<T>>) -> ApiResult<T> {
        step.await.map_err(|error| self.live.problem(error))
    }

    pub async fn accounts(&self) -> ApiResult<&Accounts> {
        self.ask(self.live.accounts.get_or_try_init(|| Accounts::read(&self.live.guest))).await
    }

    pub async fn home(&self) -> ApiResult<String> {
        Ok(self.accounts().await?.home_of(self.user.as_deref().unwrap_or("root")).to_owned())
    }

    /// An absolute path with no `.` or `..`. A relative one starts at the template's folder, or else,
    /// as `~` does, at the user's home.
    pub async fn resolve(&self, path: &str) -> ApiResult<String> {
        let (start, rest) = match (path.strip_prefix('~'), &self.facts.folder) {
            _ if path.starts_with('/') => (String::new(), path),
            (Some(rest), _) if rest.is_empty() || rest.starts_with('/') => {
                (self.home().await?, rest)
            }
            (_, Some(folder)) if self.user == self.facts.user => (folder.clone(), path),
            _ => (self.home().await?, path),
        };
        Ok(bellglass_core::text::clean_path(&start, rest))
    }
}
