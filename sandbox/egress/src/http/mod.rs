//! HTTP that we can read: each request is checked, recorded, and written anew for the server.

mod body;
mod request;
mod transform;
mod websocket;

use std::future::pending;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use bellglass_audit::Event;
use bellglass_policy::Denial;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;

use self::body::{Reply, Upload};
pub use self::websocket::Scrubber;
use crate::connection::{Connection, Duplex, relay};
use crate::gate::Stop;
use crate::model::Call;
use crate::{Redacting, lock};

/// For a head, and for what waits to be written.
const BUFFER: usize = 128 << 10;

type Answer = Response<Either<Reply, Full<Bytes>>>;

struct Session {
    connection: Connection,
    is_tls: bool,
    server: tokio::sync::Mutex<Result<SendRequest<Upload>, String>>,
    /// Why the connection is closing.
    stop: Arc<Mutex<Option<Stop>>>,
    /// The guest's side and the server's, once they have agreed on a WebSocket.
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

/// If there is no `server`, the guest is told why in answer to its request.
pub async fn serve(
    connection: Connection,
    is_tls: bool,
    guest: impl Duplex,
    server: Result<impl Duplex, String>,
) -> Result<(), Stop> {
    let mut builder = client::Builder::new();
    builder.preserve_header_case(true).title_case_headers(true).max_buf_size(BUFFER);
    let (sender, driver) = match server {
        Ok(server) => {
            let server: Box<dyn Duplex> = Box::new(server);
            let (sender, driver) =
                builder.handshake(TokioIo::new(server)).await.map_err(failure)?;
            (Ok(sender), Some(driver.with_upgrades()))
        }
        Err(why) => (Err(why), None),
    };
    let (stop, upgrade) = Default::default();
    let session = Session { connection, is_tls, server: sender.into(), stop, upgrade };

    let served = {
        let guest: Box<dyn Duplex> = Box::new(guest);
        let mut builder = server::Builder::new();
        builder
            .preserve_header_case(true)
            .auto_date_header(false)
            .half_close(true)
            .max_buf_size(BUFFER);
        let service = service_fn(|request| session.answer(request));
        let mut serving =
            pin!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
        let server_closes = async {
            match driver {
                Some(driver) => drop(driver.await),
                None => pending().await,
            }
            // A request may be waiting for the answer that has just arrived.
            drop(session.server.lock().await);
        };
        tokio::select! {
            biased;
            () = server_closes => {
                // The guest sees its connection close, as it would without us.
                if lock(&session.upgrade).is_none() {
                    serving.as_mut().graceful_shutdown();
                }
                serving.await
            }
            served = &mut serving => served,
        }
    };
    if let Some(stop) = lock(&session.stop).take() {
        return Err(stop);
    }
    match served {
        Err(error) if error.is_parse() => {
            return Err(Stop::denied(format!("the request is not HTTP/1: {error}")));
        }
        // Clients often leave with a reset.
        Err(error) if is_hang_up(&error) => {}
        served => served.map_err(failure)?,
    }
    session.carry_upgrade().await
}

impl Session {
    async fn answer(&self, mut request: Request<Incoming>) -> io::Result<Answer> {
        let Connection { gate, target, passage, id, .. } = &self.connection;
        gate.log.pace().await;
        let path = request.uri().path_and_query().map_or("", |path| path.as_str()).to_owned();
        let admitted = request::admit(&self.connection, self.is_tls, &mut request).await;
        let denial = admitted.as_ref().err();
        let record = Event::Request {
            connection: *id,
            host: target.host.to_string().into(),
            port: target.port,
            method: request.method().as_str().into(),
            path: path.clone().into(),
            denied: denial.map(|Denial(why)| why.as_str().into()),
        };
        gate.log.write(record).map_err(io::Error::other)?;
        let uses = match admitted {
            Ok(uses) => uses,
            Err(denial) => return Ok(self.refuse(denial.into())),
        };

        let mut server = self.server.lock().await;
        let server = match &mut *server {
            Ok(server) => server,
            Err(why) => return Ok(self.refuse(Stop::Failed(why.clone()))),
        };
        // With no answer, a client tries again on a new connection.
        server.ready().await.map_err(io::Error::other)?;
        gate.log.write_all(uses).map_err(io::Error::other)?;

        let guest_upgrade =
            request.headers().contains_key(UPGRADE).then(|| upgrade::on(&mut request));
        let call = passage.model_api.then(|| Call::begin(&self.connection, path));
        let check = self.connection.watch_for_placeholders(self.is_tls);
        let request =
            request.map(|body| Upload::new(body, check, self.stop.clone(), call.as_ref()));
        let mut response = match server.send_request(request).await {
            Ok(response) => response,
            Err(error) => {
                let stop = lock(&self.stop).take();
                return stop.map(|stop| self.refuse(stop)).ok_or_else(|| io::Error::other(error));
            }
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let Some(guest_upgrade) = guest_upgrade else {
                return Ok(
                    self.refuse(Stop::Failed("the server switched protocols unasked".into()))
                );
            };
            *lock(&self.upgrade) = Some((guest_upgrade, upgrade::on(&mut response)));
        }
        Ok(match Reply::filter(response, || self.scrubber(), call) {
            Ok(response) => response.map(Either::Left),
            Err(why) => self.refuse(Stop::Failed(why)),
        })
    }

    /// Our own answer, which is the connection's last.
    fn refuse(&self, stop: Stop) -> Answer {
        let (status, mut words) = match &stop {
            Stop::Denied(denial) => {
                (StatusCode::FORBIDDEN, format!("bellglass: denied: {denial}\n"))
            }
            Stop::Failed(error) => (StatusCode::BAD_GATEWAY, format!("bellglass: {error}\n")),
        };
        *lock(&self.stop) = Some(stop);
        *lock(&self.upgrade) = None;
        words.retain(|character| character == '\n' || !character.is_control());
        let head = Response::builder().status(status).header(CONNECTION, "close");
        let mut kind = "text/plain; charset=utf-8";
        // Models' clients show a reason only if it is where their own servers put one.
        if self.connection.passage.model_api {
            (kind, words) = (
                "application/json",
                json!({ "error": { "message": words.trim_end() } }).to_string(),
            );
        }
        let head = head.header(CONTENT_TYPE, kind);
        head.body(Either::Right(Full::from(words))).expect("the headers are constants")
    }

    fn scrubber(&self) -> Option<Redacting> {
        let Connection { gate, passage, .. } = &self.connection;
        passage.has_secrets.then(|| gate.vault.redactor().scrubbing())
    }

    async fn carry_upgrade(&self) -> Result<(), Stop> {
        let Some((guest, server)) = lock(&self.upgrade).take() else { return Ok(()) };
        let (guest, server) = tokio::try_join!(guest, server).map_err(failure)?;
        let check = self.connection.watch_for_placeholders(self.is_tls);
        relay(TokioIo::new(guest), TokioIo::new(server), check, self.scrubber().map(Scrubber::new))
            .await
    }
}

fn is_hang_up(error: &hyper::Error) -> bool {
    let cause =
        std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|it| it.kind() == io::ErrorKind::ConnectionReset)
}

fn failure(error: hyper::Error) -> Stop {
    Stop::Failed(format!("{:#}", anyhow::Error::new(error)))
}
