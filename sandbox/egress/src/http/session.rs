//! HTTP that we can read: each request is checked, recorded, and written anew for the server.
//!
//! This module has what both versions do with a request. The guest and the server always speak the
//! same version.

use std::io;
use std::task::Poll;

use bellglass_audit::Event;
use bellglass_policy::Denial;
use bellglass_secrets::Redacting;
use bytes::Bytes;
use hyper::Request;
use hyper::body::{Frame, Incoming};
use tokio::sync::watch;

use super::request;
use crate::connection::Connection;
use crate::stop::Stop;

pub type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;

pub struct Session {
    pub connection: Connection,
    pub is_tls: bool,
    pub stop: StopSignal,
}

/// Holds the reason why a connection is closing. A body can give hyper only an error.
#[derive(Clone, Default)]
pub struct StopSignal(watch::Sender<Option<Stop>>);

impl StopSignal {
    /// Returns an error for hyper.
    pub fn raise(&self, stop: Stop) -> io::Error {
        self.0.send_replace(Some(stop));
        io::ErrorKind::PermissionDenied.into()
    }

    pub fn reason(&self) -> Option<Stop> {
        self.0.borrow().clone()
    }

    pub async fn raised(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }
}

/// A request that is allowed and on record.
pub struct Admitted {
    pub request: Request<Incoming>,
    /// As the guest sent it, with its query.
    pub path: String,
    /// The records of the secrets that are in it.
    pub uses: Vec<Event>,
}

impl Session {
    /// Decides on a request and records that. `room` is an error if a limit leaves no room for it.
    pub async fn admit(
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

    pub fn scrubber(&self) -> Option<Redacting> {
        let Connection { gate, passage, .. } = &self.connection;
        passage.has_secrets.then(|| gate.vault.redactor().scrubbing())
    }
}
