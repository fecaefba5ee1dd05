//! What every handler of the control plane is given, and how it refuses fields that it ignores.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use bellglass_http::{ApiError, ApiResult};
use bellglass_node::{Caller, SandboxHandle, SandboxService, ServiceError, ServiceResult};
use serde::Deserialize;
use serde_json::{Value, json};

/// A request that has been authenticated and admitted. A handler takes it as an argument.
#[derive(Clone)]
pub struct Call {
    pub service: Arc<SandboxService>,
    pub caller: Arc<Caller>,
    /// The name below which guests' ports have their hosts.
    pub domain: Arc<str>,
    /// The path as the client sent it.
    pub path: String,
    /// Whether that path starts with a version.
    pub is_versioned: bool,
}

impl<S: Send + Sync> FromRequestParts<S> for Call {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let call = parts.extensions.remove();
        call.ok_or_else(|| anyhow::anyhow!("the request has not been authenticated").into())
    }
}

impl Call {
    /// Returns one of the caller's sandboxes, which then is not idle.
    pub fn sandbox(&self, id: &str) -> ApiResult<Arc<SandboxHandle>> {
        let sandbox = self.service.get(&self.caller, id)?;
        sandbox.note_use();
        Ok(sandbox)
    }

    /// Does the same for a route that needs the guest, and wakes the sandbox.
    pub async fn awake_sandbox(&self, id: &str) -> ApiResult<Arc<SandboxHandle>> {
        let sandbox = self.sandbox(id)?;
        self.service.wake(&sandbox).await?;
        Ok(sandbox)
    }

    /// Returns the timeout that a client gets for the seconds that it has asked for.
    pub fn timeout(&self, seconds: Option<u32>) -> ApiResult<Duration> {
        Ok(self.service.timeout(seconds.map(|seconds| Duration::from_secs(seconds.into())))?)
    }
}

/// The fields of a request that we do not act on.
#[derive(Default, Deserialize)]
pub struct UnknownFields(BTreeMap<String, Value>);

impl UnknownFields {
    /// Refuses each by name, unless it asks for nothing, or is among `usual` with the value that it has there.
    pub fn refuse(&self, usual: &Value) -> ServiceResult<()> {
        let is_empty = |value: &Value| [json!(null), json!([]), json!({})].contains(value);
        match self.0.iter().find(|(name, value)| !is_empty(value) && usual[name] != **value) {
            Some((name, value)) if value.is_boolean() => {
                Err(ServiceError::unsupported(format!("{name}: {value}")))
            }
            Some((name, _)) => Err(ServiceError::unsupported(name)),
            None => Ok(()),
        }
    }
}
