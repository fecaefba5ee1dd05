//! HTTP that we can read: each request is checked, recorded, and written anew for the server.
//!
//! This module has what both versions do with a request. The guest and the server always speak the
//! same version.

mod grpc;
mod http1;
mod http2;
mod reply;
mod request;
mod scrub;
mod transform;
mod upload;
mod websocket;

use std::task::Poll;
use std::{error, io, iter};

use bellglass_audit::Event;
use bellglass_policy::Denial;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Frame, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::json;
use tokio::sync::watch;

pub use self::http2::Budget;
use self::reply::Reply;
use self::upload::Upload;
#[cfg(feature = "fuzzing")]
pub use self::websocket::Scrubber;
use crate::Redacting;
use crate::connection::Connection;
use crate::gate::Stop;
use crate::model::Call;
use crate::relay::Pipe;

/// What gRPC escapes in the text of a status.
const GRPC_ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
const GRPC_PERMISSION_DENIED: u16 = 7;
const GRPC_UNAVAILABLE: u16 = 14;

type Answer = Response<Either<Reply, Full<Bytes>>>;
type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

/// If there is no `server`, the guest is told why in answer to its request.
pub async fn serve(
    connection: Connection,
    version: Version,
    is_tls: bool,
    guest: Pipe,
    server: Result<Pipe, Stop>,
) -> Result<(), Stop> {
    let session = Session { connection, is_tls, stop: StopSignal::default() };
    // Boxed, so that connections of other protocols do not take the room.
    match version {
        Version::One => Box::pin(http1::serve(session, guest, server)).await,
        Version::Two => Box::pin(http2::serve(session, guest, server)).await,
    }
}

struct Session {
    connection: Connection,
    is_tls: bool,
    stop: StopSignal,
}

/// Holds the reason why a connection is closing. A body can give hyper only an error.
#[derive(Clone, Default)]
struct StopSignal(watch::Sender<Option<Stop>>);

impl StopSignal {
    /// Returns an error for hyper.
    fn raise(&self, stop: Stop) -> io::Error {
        self.0.send_replace(Some(stop));
        io::ErrorKind::PermissionDenied.into()
    }

    fn reason(&self) -> Option<Stop> {
        self.0.borrow().clone()
    }

    async fn raised(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }
}

/// A request that is allowed and on record.
struct Admitted {
    request: Request<Incoming>,
    /// As the guest sent it, with its query.
    path: String,
    /// The records of the secrets that are in it.
    uses: Vec<Event>,
}

impl Session {
    /// Decides on a request and records that. `room` is an error if a limit leaves no room for it.
    async fn admit(
        &self,
        mut request: Request<Incoming>,
        room: Result<(), Denial>,
    ) -> io::Result<Result<Admitted, Denial>> {
        let Connection { gate, target, id, .. } = &self.connection;
        gate.log.pace().await;
        let path = request.uri().path_and_query().map_or("", |path| path.as_str()).to_owned();
        let uses = match room {
            Ok(()) => request::admit(&self.connection, self.is_tls, &mut request).await,
            Err(denial) => Err(denial),
        };
        let record = Event::Request {
            connection: *id,
            host: target.host.to_string().into(),
            port: target.port,
            method: request.method().as_str().into(),
            path: path.clone().into(),
            denied: uses.as_ref().err().map(|Denial(why)| why.as_str().into()),
        };
        gate.log.write(record).map_err(io::Error::other)?;
        Ok(uses.map(|uses| Admitted { request, path, uses }))
    }

    /// Records the use of a request's secrets, and returns the request that the server gets.
    async fn release(&self, admitted: Admitted) -> io::Result<(Request<Upload>, Option<Call>)> {
        let Connection { gate, passage, .. } = &self.connection;
        let Admitted { request, path, uses } = admitted;
        gate.log.write_all(uses).map_err(io::Error::other)?;
        gate.log.wait_for_disk().await.map_err(io::Error::other)?;
        let call = passage.model_api.then(|| Call::begin(&self.connection, path));
        Ok((request.map(|body| Upload::new(body, self, call.as_ref())), call))
    }

    /// Our own answer, in the form in which the client looks for a reason.
    fn refusal(&self, stop: &Stop, is_grpc: bool) -> Answer {
        let (status, grpc_status) = match stop {
            Stop::Denied(_) => (StatusCode::FORBIDDEN, GRPC_PERMISSION_DENIED),
            Stop::Failed(_) | Stop::Reported(_) => (StatusCode::BAD_GATEWAY, GRPC_UNAVAILABLE),
        };
        let mut words = format!("bellglass: {stop}");
        words.retain(|character| !character.is_control());
        let head = Response::builder();
        let (head, kind, body) = if is_grpc {
            let message = utf8_percent_encode(&words, GRPC_ESCAPED).to_string();
            let head = head.header("grpc-status", grpc_status).header("grpc-message", message);
            (head, "application/grpc", String::new())
        } else if self.connection.passage.model_api {
            let body = json!({ "error": { "message": words } }).to_string();
            (head.status(status), "application/json", body)
        } else {
            (head.status(status), "text/plain; charset=utf-8", words + "\n")
        };
        let body = Either::Right(Full::from(body));
        head.header(CONTENT_TYPE, kind).body(body).expect("the headers are printable")
    }

    fn scrubber(&self) -> Option<Redacting> {
        let Connection { gate, passage, .. } = &self.connection;
        passage.has_secrets.then(|| gate.vault.redactor().scrubbing())
    }
}

/// The first of an error's causes that has this type.
fn cause<T: error::Error + 'static>(error: &hyper::Error) -> Option<&T> {
    let mut causes = iter::successors(error::Error::source(error), |&cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref())
}

/// Clients often leave with a reset, or without waiting for our last words.
fn is_hang_up(error: &hyper::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    cause::<io::Error>(error).is_some_and(|it| matches!(it.kind(), ConnectionReset | BrokenPipe))
}

fn failure(error: hyper::Error) -> Stop {
    Stop::Failed(format!("{:#}", anyhow::Error::new(error)))
}
