//! URLs that let their bearer read or write one file.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use hyper::{Method, StatusCode};
use sha2::{Digest, Sha256};

use crate::serve::body::{Request, query};
use crate::serve::entry::Entry;
use crate::serve::fleet::Fleet;
use crate::serve::lock;
use crate::serve::problem::{Outcome, Problem};
use crate::serve::visit::is_same;

/// The sandbox whose token signed the request. The URL does not say which, so each is tried.
pub fn signer(fleet: &Fleet, request: &Request) -> Outcome<Arc<Entry>> {
    let refusal = |why| Problem::new(StatusCode::UNAUTHORIZED, why);
    let query = query(request);
    let field = |name| query.get(name).map_or("", String::as_str);
    let given = query.get("signature").filter(|_| request.uri().path() == "/files");
    let given = given
        .ok_or_else(|| refusal("give the sandbox's id and its access token, or a signed URL"))?;
    let mut suffix = String::new();
    if let Some(expiry) = query.get("signature_expiration") {
        let expiry: u64 = expiry.parse().unwrap_or(0);
        if expiry < UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() {
            return Err(refusal("the signed URL has expired"));
        }
        suffix = format!(":{expiry}");
    }
    // The parts are joined by colons, so one in a user could pass a path's end off as the operation.
    if field("username").contains(':') {
        return Err(Problem::invalid("a signed URL takes a user without a group"));
    }
    let operation = if request.method() == Method::GET { "read" } else { "write" };
    // What the client chose the length of is hashed only once.
    let start =
        Sha256::new_with_prefix(format!("{}:{operation}:{}:", field("path"), field("username")));
    let has_signed = |entry: &Arc<Entry>| {
        let digest =
            start.clone().chain_update(&lock(&entry.facts).access_token).chain_update(&suffix);
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(digest.finalize()));
        given.len() == expected.len() && is_same(given, &expected)
    };
    fleet.all().into_iter().find(has_signed).ok_or_else(|| refusal("the signature is not valid"))
}
