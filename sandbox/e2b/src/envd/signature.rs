//! URLs that let their bearer read or write one file.
//!
//! One without an expiry, which is the SDKs' default, lasts as long as the token that signed it.

use std::time::UNIX_EPOCH;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use hyper::{Method, StatusCode};
use sha2::{Digest, Sha256};

use bellglass_http::body::{Request, query};
use bellglass_http::{ApiError, ApiResult};
use bellglass_node::{SandboxRecord, constant_time_eq};

/// A request's signature, and the text that it covers on each side of the token.
pub struct Signature {
    given: String,
    /// The client chooses the length of this part, so it is hashed only once.
    before_token: Sha256,
    after_token: String,
}

impl Signature {
    /// Reads a request's signature, and refuses one that is missing or has expired.
    pub fn of(request: &Request) -> ApiResult<Self> {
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

    /// Says whether a sandbox's access token has made the signature.
    pub fn is_by(&self, record: &SandboxRecord) -> bool {
        let mut digest = self.before_token.clone();
        digest.update(&record.access_token);
        digest.update(&self.after_token);
        let expected = format!("v1_{}", STANDARD_NO_PAD.encode(digest.finalize()));
        self.given.len() == expected.len() && constant_time_eq(&self.given, &expected)
    }
}

fn refusal(why: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, why)
}
