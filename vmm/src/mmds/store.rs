//! Stores the metadata document, which the API writes and guests read, and the session tokens that
//! give access to it.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::{Map, Value};

/// The limit on live tokens. Past it, the token that has gone unused for longest stops working.
const MAX_TOKENS: usize = 1024;

/// The ways in which a change to the document can fail.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the metadata would take {len} bytes, but the limit is {limit}; see --mmds-size-limit")]
    TooLarge { len: usize, limit: usize },
    #[error("there is no metadata to patch; PUT /mmds first")]
    Empty,
}

/// The metadata document and its session tokens.
pub struct Store {
    document: Option<Value>,
    limit: usize,
    /// The live tokens with their expiry, the most recently used last.
    tokens: VecDeque<(String, Instant)>,
}

impl Store {
    /// Creates an empty store for a document of at most `limit` bytes of JSON.
    pub fn new(limit: usize) -> Self {
        Self { document: None, limit, tokens: VecDeque::new() }
    }

    /// Returns the document, if one has been put.
    pub fn document(&self) -> Option<&Value> {
        self.document.as_ref()
    }

    /// Replaces the document, unless the new one is too large.
    pub fn replace(&mut self, document: Value) -> Result<(), Error> {
        let len = document.to_string().len();
        if len > self.limit {
            return Err(Error::TooLarge { len, limit: self.limit });
        }
        self.document = Some(document);
        Ok(())
    }

    /// Merges `patch` into the document. A failure changes nothing.
    pub fn patch(&mut self, patch: Value) -> Result<(), Error> {
        let mut document = self.document.clone().ok_or(Error::Empty)?;
        merge(&mut document, patch);
        self.replace(document)
    }

    /// Creates a random session token that is valid for `lifetime`.
    pub(super) fn issue_token(&mut self, lifetime: Duration, now: Instant) -> io::Result<String> {
        let mut random = [0; 24];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let token = random.map(|byte| format!("{byte:02x}")).concat();
        self.tokens.retain(|(_, expiry)| *expiry > now);
        if self.tokens.len() == MAX_TOKENS {
            self.tokens.pop_front();
        }
        self.tokens.push_back((token.clone(), now + lifetime));
        Ok(token)
    }

    /// Returns whether `token` is live, and if so marks it as the most recently used.
    pub(super) fn accepts_token(&mut self, token: &str, now: Instant) -> bool {
        let index = self.tokens.iter().position(|(known, expiry)| known == token && *expiry > now);
        let Some(entry) = index.and_then(|index| self.tokens.remove(index)) else { return false };
        self.tokens.push_back(entry);
        true
    }
}

/// Applies a JSON Merge Patch (RFC 7396). The parser has already limited the depth of the
/// recursion.
fn merge(target: &mut Value, patch: Value) {
    let Value::Object(changes) = patch else {
        *target = patch;
        return;
    };
    let mut members = match target.take() {
        Value::Object(members) => members,
        _ => Map::new(),
    };
    for (name, change) in changes {
        if change.is_null() {
            members.remove(&name);
        } else {
            merge(members.entry(name).or_insert(Value::Null), change);
        }
    }
    *target = Value::Object(members);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_empty_store_cannot_be_patched() {
        assert_eq!(Store::new(40).patch(json!({})), Err(Error::Empty));
    }

    #[test]
    fn patches_merge() {
        let mut store = Store::new(40);
        store.replace(json!({"a": {"b": 1, "c": 2}, "d": [1]})).unwrap();
        store.patch(json!({"a": {"b": null}, "d": {"e": {"f": null}}})).unwrap();
        assert_eq!(store.document(), Some(&json!({"a": {"c": 2}, "d": {"e": {}}})));
    }

    #[test]
    fn a_patch_that_is_too_large_changes_nothing() {
        let mut store = Store::new(40);
        let document = json!({"a": {"c": 2}, "d": {"e": {}}});
        store.replace(document.clone()).unwrap();
        assert!(matches!(store.patch(json!({"g": "x".repeat(20)})), Err(Error::TooLarge { .. })));
        assert_eq!(store.document(), Some(&document));
    }

    #[test]
    fn a_flood_of_tokens_is_bounded_and_spares_one_in_use() {
        let mut store = Store::new(0);
        let now = Instant::now();
        let hour = Duration::from_secs(3600);
        let used = store.issue_token(hour, now).unwrap();
        let unused = store.issue_token(hour, now).unwrap();
        for _ in 0..2 * MAX_TOKENS {
            store.issue_token(hour, now).unwrap();
            assert!(store.accepts_token(&used, now));
        }
        assert_eq!(store.tokens.len(), MAX_TOKENS);
        assert!(!store.accepts_token(&unused, now));
    }
}
