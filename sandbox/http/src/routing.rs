//! What every front's router needs: the caller's key, the parts of a path, and errors that reach
//! the listener as errors.

use axum::Router;
use axum::extract::{FromRequestParts, Path};
use bellglass_node::{Caller, SandboxService};
use hyper::StatusCode;
use hyper::http::request::Parts;
use serde::de::DeserializeOwned;
use tower_service::Service;

use crate::body::{Request, header};
use crate::error::{ApiError, ApiResult};

/// Has a router answer a request. An [`ApiError`] of a handler's comes back as one.
pub async fn dispatch(router: &Router, request: Request) -> ApiResult {
    // A router is always ready, and cannot fail.
    let Ok(mut response) = router.clone().call(request).await;
    match response.extensions_mut().remove::<ApiError>() {
        Some(error) => Err(error),
        None => Ok(response),
    }
}

/// The parameters in a route's path. Unlike axum's own extractor, it fails with an [`ApiError`].
pub struct Params<T>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Params<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        match Path::from_request_parts(parts, state).await {
            Ok(Path(params)) => Ok(Self(params)),
            Err(_) => {
                Err(ApiError::not_found("a name in the path is not UTF-8, and was not found"))
            }
        }
    }
}

/// Returns a path without its empty segments, which routes ignore.
pub fn normal_path(path: &str) -> String {
    let segments = Vec::from_iter(path.split('/').filter(|segment| !segment.is_empty()));
    format!("/{}", segments.join("/"))
}

/// Replaces the path by which a request is routed, and keeps its query.
pub fn set_path(request: &mut Request, path: &str) -> ApiResult<()> {
    if request.uri().path() != path {
        let target = format!("{path}?{}", request.uri().query().unwrap_or_default());
        *request.uri_mut() = target.parse().map_err(ApiError::invalid)?;
    }
    Ok(())
}

/// Returns the API key that a request carries.
pub fn key_of(request: &Request) -> ApiResult<String> {
    let bearer = || header(request, "authorization")?.strip_prefix("Bearer ");
    let key = header(request, "x-api-key").or_else(bearer).map(str::to_owned);
    key.ok_or_else(|| {
        ApiError::new(
            StatusCode::UNAUTHORIZED,
            "give a key in X-API-Key; `bellglass env` prints one",
        )
    })
}

/// Finds the caller whose key a request carries. The future does not borrow the request.
pub fn authenticate<'a>(
    service: &'a SandboxService,
    request: &Request,
) -> impl Future<Output = ApiResult<Caller>> + use<'a> {
    let key = key_of(request);
    async move { Ok(service.authenticate(&key?).await?) }
}
