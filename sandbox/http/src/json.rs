//! Reads a request's JSON within limits on its length, its number of values and its nesting.
//!
//! A value of a few bytes takes hundreds once it is parsed. So the values are first counted, in a
//! pass that keeps none of them.

use std::fmt;

use anyhow::Context;
use hyper::body::Body;
use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use tokio::task::spawn_blocking;

use crate::body::{Request, in_time, next_part, too_large};
use crate::error::{ApiError, ApiResult};
use crate::limits::{LONGEST_MESSAGE, SMALL_MESSAGE};
use crate::quota::Lease;
use crate::ticket::Ticket;

/// The most values in one message. The name of an object's member counts as one too.
const MAX_VALUES: usize = 65_536;

/// The most arrays and objects that may be inside one another.
const MAX_DEPTH: usize = 32;

/// About what a value takes in memory at worst, apart from its text.
const VALUE_SIZE: usize = 320;

/// A message with no more values than this never waits for memory to parse them into.
const FEW_VALUES: usize = 32;

/// A message up to this long is parsed without leaving its task.
const QUICK_TO_PARSE: usize = 4 << 10;

/// Reads and parses a request's whole body. No body counts as `{}`.
pub async fn read_json<T: DeserializeOwned + Send + 'static>(request: Request) -> ApiResult<T> {
    let (ticket, mut body) = (Ticket::of(&request)?, request.into_body());
    let declared = body.size_hint().exact().map(|len| usize::try_from(len).unwrap_or(usize::MAX));
    let mut reserved = declared.unwrap_or(SMALL_MESSAGE);
    if reserved > LONGEST_MESSAGE {
        return Err(too_large());
    }
    let mut memory = ticket.reserve_body(reserved).await?;
    let mut bytes = Vec::with_capacity(declared.unwrap_or(0));
    in_time(async {
        while let Some(part) = next_part(&mut body).await? {
            let len = bytes.len() + part.len();
            if len > LONGEST_MESSAGE {
                return Err(too_large());
            }
            // Only a body that has not declared its length can outgrow what was reserved.
            if len > reserved {
                reserved = LONGEST_MESSAGE;
                memory = ticket.reserve_body(reserved).await?;
            }
            bytes.extend_from_slice(&part);
        }
        Ok(())
    })
    .await?;
    if bytes.is_empty() {
        bytes.extend_from_slice(b"{}");
    }
    parse_json(&ticket, bytes, memory).await
}

/// Parses one message. `memory` was reserved for its bytes, and stays reserved for its parsed texts.
pub async fn parse_json<T: DeserializeOwned + Send + 'static>(
    ticket: &Ticket,
    bytes: Vec<u8>,
    memory: Lease,
) -> ApiResult<T> {
    let len = bytes.len();
    let (values, bytes) = run(ticket, len, move || Ok((count_values(&bytes)?, bytes))).await?;
    let mut leases = vec![memory];
    if values > FEW_VALUES {
        leases.push(ticket.reserve_values(values * VALUE_SIZE).await?);
    }
    ticket.keep_message(leases);
    run(ticket, len, move || serde_json::from_slice(&bytes)).await
}

/// Makes one pass over a message of `len` bytes, on another thread if that may take long.
async fn run<T: Send + 'static>(
    ticket: &Ticket,
    len: usize,
    pass: impl FnOnce() -> serde_json::Result<T> + Send + 'static,
) -> ApiResult<T> {
    let parsed = if len <= QUICK_TO_PARSE {
        pass()
    } else {
        let turn = ticket.parsing_turn().await;
        let parsing = spawn_blocking(move || {
            let _turn = turn;
            pass()
        });
        parsing.await.context("cannot parse a request")?
    };
    parsed.map_err(|error| ApiError::invalid(format!("the request's JSON: {error}")))
}

fn count_values(json: &[u8]) -> serde_json::Result<usize> {
    let mut count = 0;
    let counter = Counter { count: &mut count, depth: 0 };
    counter.deserialize(&mut serde_json::Deserializer::from_slice(json))?;
    Ok(count)
}

/// Counts one value and all that is in it, and fails at the first that is past a limit.
struct Counter<'a> {
    count: &'a mut usize,
    /// How many arrays and objects the value is in.
    depth: usize,
}

impl Counter<'_> {
    /// Gives the counter for a value that is inside this one.
    fn inner<E: de::Error>(&mut self) -> Result<Counter<'_>, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("it may be nested at most {MAX_DEPTH} deep")));
        }
        Ok(Counter { count: self.count, depth: self.depth + 1 })
    }
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        *self.count += 1;
        if *self.count > MAX_VALUES {
            let refusal = format!("it may have at most {MAX_VALUES} values and names");
            return Err(de::Error::custom(refusal));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self.inner()?)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while members.next_key_seed(self.inner()?)?.is_some() {
            members.next_value_seed(self.inner()?)?;
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn any_json() -> impl Strategy<Value = Value> {
        let leaves =
            vec![json!(null), json!(true), json!(-1), json!(2), json!(0.5), json!("[\"{,")];
        prop::sample::select(leaves).prop_recursive(5, 60, 6, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..6).prop_map(Value::from),
                prop::collection::vec((".{0,3}", inner), 0..6).prop_map(Value::from_iter),
            ]
        })
    }

    fn size_of(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(size_of).sum::<usize>(),
            Value::Object(members) => 1 + members.values().map(|it| 1 + size_of(it)).sum::<usize>(),
            _ => 1,
        }
    }

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn every_value_and_name_is_counted(value in any_json()) {
            prop_assert_eq!(count_values(value.to_string().as_bytes()).unwrap(), size_of(&value));
        }
    }
}
