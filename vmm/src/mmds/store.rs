//! The document, and the session tokens that open it.

use std::collections::VecDeque;
use std::io;
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::{Map, Value};

/// Past this, the token that has gone unused for longest stops working.
const MOST_TOKENS: usize = 1024;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the metadata would take {len} bytes, but the limit is {limit}; see --mmds-size-limit")]
    TooLarge { len: usize, limit: usize },
    #[error("there is no metadata to patch; PUT /mmds first")]
    Empty,
}

pub struct Store {
    document: Option<Value>,
    limit: usize,
    /// With their expiry, the most recently used last.
    tokens: VecDeque<(String, Instant)>,
}

impl Store {
    pub fn new(limit: usize) -> Self {
        Self { document: None, limit, tokens: VecDeque::new() }
    }

    pub fn document(&self) -> Option<&Value> {
        self.document.as_ref()
    }

    pub fn replace(&mut self, document: Value) -> Result<(), Error> {
        let len = document.to_string().len();
        if len > self.limit {
            return Err(Error::TooLarge { len, limit: self.limit });
        }
        self.document = Some(document);
        Ok(())
    }

    pub fn patch(&mut self, patch: Value) -> Result<(), Error> {
        let mut document = self.document.clone().ok_or(Error::Empty)?;
        merge(&mut document, patch);
        self.replace(document)
    }

    pub(super) fn issue_token(&mut self, lifetime: Duration, now: Instant) -> io::Result<String> {
        let mut random = [0; 24];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let token = random.map(|byte| format!("{byte:02x}")).concat();
        self.tokens.retain(|(_, expiry)| *expiry > now);
        if self.tokens.len() == MOST_TOKENS {
            self.tokens.pop_front();
        }
        self.tokens.push_back((token.clone(), now + lifetime));
        Ok(token)
    }

    pub(super) fn accepts_token(&mut self, token: &str, now: Instant) -> bool {
        let index = self.tokens.iter().position(|(known, expiry)| known == token && *expiry > now);
        let found = index.and_then(|index| self.tokens.remove(index));
        found.map(|entry| self.tokens.push_back(entry)).is_some()
    }
}

/// JSON Merge Patch, RFC 7396. The parser has already limited the depth.
fn merge(target: &mut Value, patch: Value) {
    let Value::Object(changes) = patch else { return *target = patch };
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
    fn patches_merge_and_one_that_is_too_large_changes_nothing() {
        let mut store = Store::new(40);
        assert_eq!(store.patch(json!({})), Err(Error::Empty));
        store.replace(json!({"a": {"b": 1, "c": 2}, "d": [1]})).unwrap();
        store.patch(json!({"a": {"b": null}, "d": {"e": {"f": null}}})).unwrap();
        let expected = json!({"a": {"c": 2}, "d": {"e": {}}});
        assert_eq!(store.document(), Some(&expected));
        assert!(matches!(store.patch(json!({"g": "x".repeat(20)})), Err(Error::TooLarge { .. })));
        assert_eq!(store.document(), Some(&expected));
    }

    #[test]
    fn a_flood_of_tokens_is_bounded_and_spares_one_in_use() {
        let (mut store, now, hour) = (Store::new(0), Instant::now(), Duration::from_secs(3600));
        let [used, unused] = [(); 2].map(|()| store.issue_token(hour, now).unwrap());
        for _ in 0..2 * MOST_TOKENS {
            store.issue_token(hour, now).unwrap();
            assert!(store.accepts_token(&used, now));
        }
        assert_eq!(store.tokens.len(), MOST_TOKENS);
        assert!(!store.accepts_token(&unused, now));
    }
}
