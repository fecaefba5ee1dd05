//! A sandbox's access tokens, which stop working when a key that was given them is revoked.
//!
//! Clients with other keys get the new tokens by connecting again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use bellglass_core::report;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};

use super::{Node, announce};
use crate::database::keys::{self, Revocation};
use crate::error::{ApiError, ApiResult};
use crate::handle::{SandboxHandle, SandboxRecord};
use crate::{lock, token};

/// Past this many, a sandbox no longer lists the keys that have its tokens.
const MAX_HOLDERS: usize = 64;

/// The API keys that have been given a sandbox's present tokens.
#[derive(Clone, Serialize, Deserialize)]
pub enum TokenHolders {
    /// The ids of those keys.
    Keys(BTreeSet<String>),
    /// Any key of its project's that was still valid after the revocation with this number.
    AnyKey { after_revocation: u32 },
}

/// The first release did not record who was given a token.
impl Default for TokenHolders {
    fn default() -> Self {
        Self::AnyKey { after_revocation: 0 }
    }
}

impl TokenHolders {
    /// The holders of a new sandbox's tokens, which go to the key that asked for it.
    pub fn only(key: &str) -> Self {
        Self::Keys(BTreeSet::from([keys::id_of(key)]))
    }

    fn include(&self, revoked: &Revocation) -> bool {
        match self {
            Self::Keys(ids) => ids.contains(&revoked.key_id),
            Self::AnyKey { after_revocation } => revoked.number > *after_revocation,
        }
    }
}

impl SandboxRecord {
    /// Gives the sandbox new tokens, which only `holders` are to be given.
    pub fn renew_tokens(&mut self, holders: TokenHolders) -> Result<()> {
        (self.access_token, self.traffic_token) = (token::<32>()?, token::<32>()?);
        self.token_holders = holders;
        Ok(())
    }
}

impl Node {
    /// Records that `key` is about to be given a sandbox's tokens. It fails if the key has been
    /// revoked since its request began.
    pub fn note_token_holder(&self, entry: &SandboxHandle, key: &str) -> ApiResult<()> {
        self.apply_revocations()?;
        if self.database.project_of(key)?.is_none() {
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the API key is not valid"));
        }
        let mut ids = match lock(&entry.facts).token_holders.clone() {
            TokenHolders::Keys(ids) => ids,
            TokenHolders::AnyKey { .. } => return Ok(()),
        };
        if !ids.insert(keys::id_of(key)) {
            return Ok(());
        }
        let holders = match ids.len() <= MAX_HOLDERS {
            true => TokenHolders::Keys(ids),
            false => TokenHolders::AnyKey {
                after_revocation: self.last_revocation.load(Ordering::Relaxed),
            },
        };
        if self.find(&entry.id).is_none() {
            return Err(ApiError::not_found("the sandbox was not found"));
        }
        Ok(self.update(entry, |facts| facts.token_holders = holders)?)
    }

    /// Replaces the tokens that revoked keys were given. Another process revokes keys, so this is
    /// called before any token is checked.
    pub fn apply_revocations(&self) -> Result<()> {
        let revocations =
            self.database.revocations_after(self.last_revocation.load(Ordering::Relaxed))?;
        let Some(last) = revocations.last() else { return Ok(()) };
        for entry in self.all() {
            let mut facts = lock(&entry.facts);
            let mut own = revocations.iter().filter(|revoked| revoked.project == entry.project);
            if own.any(|revoked| facts.token_holders.include(revoked)) {
                Arc::make_mut(&mut facts).renew_tokens(TokenHolders::Keys(BTreeSet::new()))?;
                drop(facts);
                entry.token_changes.send_replace(());
                announce("tokens_replaced", &entry, "key revoked");
                // If they cannot be stored, the next daemon finds the revocation and does this again.
                let _ = self.update(&entry, |_| {}).inspect_err(report::error);
            }
        }
        self.last_revocation.store(last.number, Ordering::Relaxed);
        Ok(())
    }
}
