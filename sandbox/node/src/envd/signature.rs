//! URLs that let their bearer read or write one file.
//!
//! One without an expiry, which is the SDKs' default, lasts as long as the token that signed it.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use hyper::{Method, StatusCode};
use sha2::{Digest, Sha256};

use crate::authorized::constant_time_eq;
use crate::body::{Request, query};
use crate::error::{ApiError, ApiResult};
use crate::handle::SandboxHandle;
use crate::lock;
use crate::node::Node;
use crate::server::Ticket;

/// Finds the sandbox whose token signed a request that names none, by trying each.
pub fn signer(node: &Node, request: &Request) -> ApiResult<Arc<SandboxHandle>> {
    let signature = Signature::of(request)?;
    let search = || node.all().into_iter().find(|entry| signature.is_by(entry));
    Ticket::of(request)?.search_for_signer(search)?.ok_or_else(not_valid)
}

/// Gives the sandbox `id`, if its token signed the request.
pub fn signer_named(node: &Node, id: &str, request: &Request) -> ApiResult<Arc<SandboxHandle>> {
    let signature = Signature::of(request)?;
    node.find(id).filter(|entry| signature.is_by(entry)).ok_or_else(not_valid)
}

/// A request's signature, and the text that it covers on each side of the token.
struct Signature {
    given: String,
    /// The client chooses the length of this part, so it is hashed only once.
    before_token: Sha256,
    after_token: String,
}

impl Signature {
    fn of(request: &Request) -> ApiResult<Self> {
        let mut query = query(request);
        let given = query.remove("signature").filter(|_| request.uri().path() == "/files");
        let given = given.ok_or_else(|| {
            refusal("give the sandbox's id and its access token, or a signed URL")
        })?;
        let mut after_token = String::new();
        if let Some(expiry) = query.get("signature_expiration") {
            let expiry: u64 = expiry.parse().unwrap_or(0);
            if expiry < UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() {
                return Err(refusal("the signed URL has expired"));
            }
            after_token = format!(":{expiry}");
        }
        let [path, user] = ["path", "username"].map(|name| query.remove(name).unwrap_or_default());
        // The parts are joined by colons, so one in a user could pass a path's end off as the operation.
        if user.contains(':') {
            return Err(ApiError::invalid("a signed URL takes a user without a group"));
        }
        let operation = if request.method() == Method::GET { "read" } else { "write" };
        let before_token = Sha256::new_with_prefix(format!("{path}:{operation}:{user}:"));
        Ok(Self { given, before_token, after_token })
    }

    fn is_by(&self, entry: &SandboxHandle) -> bool {
        let mut digest = self.before_token.clone();
        digest.update(&lock(&entry.facts).access_token);
        digest.update(&self.after_token);
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(digest.finalize()));
        self.given.len() == expected.len() && constant_time_eq(&self.given, &expected)
    }
}

fn not_valid() -> ApiError {
    refusal("the signature is not valid")
}

fn refusal(why: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, why)
}
