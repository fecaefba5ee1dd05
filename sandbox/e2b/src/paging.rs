//! Lists that come in pages, each of which names where the next begins.

use std::collections::BTreeMap;

use serde_json::Value;

use bellglass_http::body::json_array;
use bellglass_http::{ApiError, ApiResult};

const LONGEST: u32 = 100;

/// Takes `limit` out of a query, which must have nothing else left.
pub fn limit_of(mut query: BTreeMap<String, String>) -> ApiResult<u32> {
    let limit = query.remove("limit").map_or(Some(LONGEST), |text| text.parse().ok());
    if let Some(unknown) = query.keys().next() {
        return Err(ApiError::unsupported(format!("the query's {unknown}")));
    }
    let limit = limit.filter(|limit| (1..=LONGEST).contains(limit));
    limit.ok_or_else(|| ApiError::invalid(format!("limit must be from 1 to {LONGEST}")))
}

/// Answers with the first `limit` items. Each follows its place in the order, which a `nextToken` gives back.
pub fn page<Item>(
    found: &[(String, Item)],
    limit: u32,
    describe: impl Fn(&Item) -> Value,
) -> ApiResult {
    let (page, rest) = found.split_at(found.len().min(limit as usize));
    let items = page.iter().map(|(_, item)| describe(item).to_string());
    let mut response = json_array("", items, "");
    if let Some((place, _)) = page.last().filter(|_| !rest.is_empty()) {
        let token = place.parse().expect("a place is made of ids, names and digits");
        response.headers_mut().insert("x-next-token", token);
    }
    Ok(response)
}
