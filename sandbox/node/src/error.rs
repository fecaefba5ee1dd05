//! Why a request failed, in words that its client may see.

use std::fmt::Display;

use bellglass_core::report;
use bellglass_core::text::printable_up_to;
use bellglass_protocol::{Failure, FailureKind};
use bellglass_secrets::MintRateExceeded;
use hyper::StatusCode;
use hyper::header::{HeaderValue, RETRY_AFTER};
use serde_json::{Value, json};

use super::body::{Response, json_reply};
use super::token;

/// The SDKs look for the last three words.
const GONE: &str = "the sandbox is paused, has ended or was not found";

pub type ApiResult<T = Response> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    /// Whether the same request would be refused again, however long its client waited.
    is_detached: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: printable_up_to(&message.to_string(), 1000), is_detached: false }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("bellglass does not support {what}"))
    }

    pub fn overloaded(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// A refusal at a cap that only the client or the operator can make room under. The SDKs are
    /// told not to retry it.
    pub fn over_cap(message: impl Display) -> Self {
        Self { is_detached: true, ..Self::overloaded(message) }
    }

    pub fn gone() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, GONE)
    }

    /// The cause may name the host's files or other tenants, so only the operator's log has it.
    pub fn internal(error: &anyhow::Error) -> Self {
        let id = token::<8>().unwrap_or_default();
        report::event("error", json!({ "error_id": id, "error": format!("{error:#}") }));
        let message =
            format!("the request failed on the host; its operator can look up error {id}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// As the control plane and the file routes spell it.
    pub fn to_json(&self) -> Value {
        json!({ "code": self.status.as_u16(), "message": self.message })
    }

    /// As the Connect protocol does.
    pub fn to_rpc_json(&self) -> Value {
        let code = match self.status.as_u16() {
            400 | 413 | 415 => "invalid_argument",
            401 => "unauthenticated",
            403 => "permission_denied",
            404 => "not_found",
            408 => "deadline_exceeded",
            409 => "already_exists",
            429 | 507 => "resource_exhausted",
            501 => "unimplemented",
            502 | 503 => "unavailable",
            _ => "internal",
        };
        json!({ "code": code, "message": self.message })
    }

    pub fn reply(&self, body: &Value) -> Response {
        let mut response = json_reply(self.status, body);
        if self.is_detached {
            response.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        } else if matches!(
            self.status,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        ) {
            response.headers_mut().insert(RETRY_AFTER, 1.into());
        }
        response
    }
}

/// A guest's refusal is about the tenant's own sandbox, and is passed on. No other error is.
impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        if error.is::<MintRateExceeded>() {
            return Self::overloaded(format!("{error:#}"));
        }
        let Some(Failure { kind, .. }) = error.downcast_ref() else {
            return Self::internal(&error);
        };
        let status = match kind {
            FailureKind::NoSuchFile | FailureKind::NoSuchCommand => StatusCode::NOT_FOUND,
            FailureKind::FileExists => StatusCode::CONFLICT,
            FailureKind::Denied => StatusCode::FORBIDDEN,
            FailureKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, format!("{error:#}"))
    }
}
