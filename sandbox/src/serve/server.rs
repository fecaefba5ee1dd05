//! Takes connections, within limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::HeaderValue;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt::set_tcp_user_timeout;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::fleet::Fleet;
use super::problem::Problem;
use super::{report, routes};

/// More wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 4096;

pub const LONGEST_HEAD: usize = 128 << 10;

/// For a request's head, and so also for an idle connection's next request.
const HEAD_LIMIT: Duration = Duration::from_secs(30);

/// For a client that takes none of its answer.
const STALL_LIMIT_MS: u32 = 120_000;

/// The first byte of a handshake, which begins no request.
const TLS: u8 = 22;

pub async fn listen(
    fleet: &Arc<Fleet>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
) -> Infallible {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await;
        match listener.accept().await {
            Ok((stream, peer)) => {
                let (fleet, tls) = (fleet.clone(), tls.clone());
                tokio::spawn(async move {
                    take(&fleet, stream, peer.ip().to_canonical().is_loopback(), tls).await;
                    drop(place);
                });
            }
            Err(error) => {
                report::error(&anyhow::Error::from(error).context("cannot accept a connection"));
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn take(fleet: &Arc<Fleet>, stream: TcpStream, is_local: bool, tls: Option<TlsAcceptor>) {
    let _ = stream.set_nodelay(true);
    let _ = set_tcp_user_timeout(&stream, STALL_LIMIT_MS);
    let Some(tls) = tls else { return converse(fleet, stream, Some("http")).await };
    let mut first = [0];
    match timeout(HEAD_LIMIT, stream.peek(&mut first)).await {
        Ok(Ok(1)) if first == [TLS] => {
            if let Ok(Ok(stream)) = timeout(HEAD_LIMIT, tls.accept(stream)).await {
                converse(fleet, stream, Some("https")).await;
            }
        }
        Ok(Ok(1)) => converse(fleet, stream, is_local.then_some("http")).await,
        _ => {}
    }
}

/// With no `scheme`, every request is refused.
async fn converse(
    fleet: &Arc<Fleet>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    scheme: Option<&'static str>,
) {
    let service = service_fn(|mut request: Request<Incoming>| async move {
        let Some(scheme) = scheme else {
            let problem =
                Problem::new(StatusCode::FORBIDDEN, "plain HTTP is only for loopback; use https");
            return Ok(problem.reply(&problem.to_json()));
        };
        request
            .headers_mut()
            .entry("x-forwarded-proto")
            .or_insert(HeaderValue::from_static(scheme));
        Ok::<_, Infallible>(routes::answer(fleet, request.map(Into::into)).await)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT).max_buf_size(LONGEST_HEAD);
    // A client may leave when it likes.
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}
