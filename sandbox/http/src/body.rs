//! Requests and responses: their bodies, within limits, and their queries and headers.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::error::{ApiError, ApiResult};
use crate::limits::{LONGEST_MESSAGE, PATIENCE};

/// How long the rest of a body is read that was answered before its end.
const LINGER: Duration = Duration::from_secs(2);

/// A request whose body streams in.
pub type Request = axum::extract::Request;

/// A response whose body may stream out.
pub type Response = axum::response::Response;

/// The body of a request or of a response.
pub type AnyBody = axum::body::Body;

/// Where a streamed body is written. An error cuts the connection, so that a part cannot pass for
/// the whole.
pub type Outlet = mpsc::Sender<io::Result<Bytes>>;

/// A request's body. What is left of it when it is dropped is still read, or else its client would meet
/// a broken connection in place of the answer, and we would not notice when that client leaves.
pub(crate) struct Upload {
    inner: Option<Incoming>,
}

impl From<Incoming> for Upload {
    fn from(inner: Incoming) -> Self {
        Self { inner: Some(inner) }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Some(inner) = &mut self.inner else { return Poll::Ready(None) };
        let Some(frame) = ready!(Pin::new(inner).poll_frame(cx)) else {
            self.inner = None;
            return Poll::Ready(None);
        };
        Poll::Ready(Some(frame.map_err(io::Error::other)))
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut rest) = self.inner.take().filter(|rest| !rest.is_end_stream()) {
            tokio::spawn(timeout(
                LINGER,
                async move { while let Some(Ok(_)) = rest.frame().await {} },
            ));
        }
    }
}

/// A body that is fed through a channel.
pub(crate) struct Streamed(pub mpsc::Receiver<io::Result<Bytes>>);

impl Body for Streamed {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(cx).map_ok(Frame::data)
    }
}

/// Makes a response with this media type.
pub fn reply(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = hyper::Response::new(AnyBody::from(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    // A guest's file must never become a page of this origin's.
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Makes a response in JSON.
pub fn json_reply(status: StatusCode, body: &Value) -> Response {
    reply(status, "application/json", body.to_string())
}

/// Joins values that are JSON already. A long list takes far less memory as text than as a tree.
pub fn json_array(start: &str, items: impl IntoIterator<Item = String>, end: &str) -> Response {
    let mut json = format!("{start}[");
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            json.push(',');
        }
        json.push_str(&item);
    }
    reply(StatusCode::OK, "application/json", json + "]" + end)
}

/// Makes a 204.
pub fn no_content() -> Response {
    reply(StatusCode::NO_CONTENT, "text/plain", "")
}

/// Makes a response whose body `fill` writes, on a task that ends when the client leaves.
pub fn stream<F>(kind: &'static str, fill: impl FnOnce(Outlet) -> F) -> Response
where
    F: Future<Output = ()> + Send + 'static,
{
    reply(StatusCode::OK, kind, "").map(|_| filled_by(fill))
}

/// Makes a body that `fill` writes, on a task that ends when the body is dropped.
pub fn filled_by<F>(fill: impl FnOnce(Outlet) -> F) -> AnyBody
where
    F: Future<Output = ()> + Send + 'static,
{
    let (outlet, body) = mpsc::channel(1);
    let filling = fill(outlet.clone());
    tokio::spawn(async move {
        tokio::select! { () = filling => {}, () = outlet.closed() => {} }
    });
    AnyBody::new(Streamed(body))
}

/// Reads the next part of a body, however long the client takes.
pub async fn next_part(body: &mut AnyBody) -> ApiResult<Option<Bytes>> {
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| ApiError::invalid("the request's body was cut short"))?;
        if let Ok(data) = frame.into_data() {
            return Ok(Some(data));
        }
    }
    Ok(None)
}

/// Holds the reading of a message, or of one part of a file, to its time limit.
pub async fn in_time<T>(reading: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
    let late = format!("the request's body did not come within {} s", PATIENCE.as_secs());
    timeout(PATIENCE, reading)
        .await
        .map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, late))?
}

/// Returns the refusal of a message that is too long.
pub fn too_large() -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("a message may have at most {LONGEST_MESSAGE} bytes"),
    )
}

/// Returns a request's header, if it is text.
pub fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok()
}

/// Returns the names and values in a request's query.
pub fn query(request: &Request) -> BTreeMap<String, String> {
    form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
        .into_owned()
        .collect()
}
