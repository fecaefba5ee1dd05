//! The state of one proxied connection, and the admission of its requests. Both versions of HTTP
//! share this.

use std::io;
use std::task::Poll;

use bellglass_audit::Event;
use bellglass_policy::Denial;
use bellglass_secrets::StreamScrubber;
use bytes::Bytes;
use hyper::Request;
use hyper::body::{Frame, Incoming};
use tokio::sync::watch;

use super::request;
use crate::connection::Connection;
use crate::stop::StopReason;

/// The result of polling a body for its next frame.
pub type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;

/// A connection that is known to carry HTTP.
pub struct Session {
    pub connection: Connection,
    pub is_tls: bool,
    pub stop: StopSignal,
}

/// A shared slot for the reason why a connection is closing. A body puts its reason here, since it
/// can give hyper only an I/O error.
#[derive(Clone, Default)]
pub struct StopSignal(watch::Sender<Option<StopReason>>);

impl StopSignal {
    /// Sets the reason, and returns an error for hyper.
    pub fn raise(&self, stop: StopReason) -> io::Error {
        self.0.send_replace(Some(stop));
        io::ErrorKind::PermissionDenied.into()
    }

    /// Returns the reason, if one has been set.
    pub fn reason(&self) -> Option<StopReason> {
        self.0.borrow().clone()
    }

    /// Waits until a reason is set.
    pub async fn raised(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }
}

/// A request that is allowed and on record.
pub struct Admitted {
    pub request: Request<Incoming>,
    /// The path as the guest sent it, with its query.
    pub path: String,
    /// The `secret.used` records for the secrets that are in the request, which are not written
    /// yet.
    pub uses: Vec<Event>,
}

impl Session {
    /// Decides on a request and records that. `room` is an error if a limit leaves no room for the
    /// request. The outer error means that the log has failed. A denial comes with the unread body.
    pub async fn admit(
        &self,
        mut request: Request<Incoming>,
        room: Result<(), Denial>,
    ) -> io::Result<Result<Admitted, (Denial, Incoming)>> {
        let Connection { state, target, id, .. } = &self.connection;
        state.log.pace().await;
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
        state.log.write(record).map_err(io::Error::other)?;
        Ok(match uses {
            Ok(uses) => Ok(Admitted { request, path, uses }),
            Err(denial) => Err((denial, request.into_body())),
        })
    }

    /// Returns a scrubber for one stream from the server, if secrets may be sent to that server.
    pub fn scrubber(&self) -> Option<StreamScrubber> {
        let Connection { state, verdict, .. } = &self.connection;
        verdict.has_secrets.then(|| state.vault.redactor().scrubbing())
    }
}
