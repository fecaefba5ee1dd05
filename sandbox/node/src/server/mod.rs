//! Accepts connections, and serves HTTP on each within the daemon's [`limits`].
//!
//! A connection is always in one of two states. While it serves an authenticated request, it holds
//! one of its project's places, which its [`Ticket`] took. At any other time it is in a table of
//! [`waiting`] connections, and may be closed to make room. So a new connection is always accepted.

mod connection;
mod headers;
mod limits;
mod quota;
mod rate;
mod ticket;
mod waiting;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use bellglass_core::report;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt::set_tcp_user_timeout;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use self::connection::{Answer, Connection, Socket};
use self::limits::Limits;
pub use self::limits::SMALL_MESSAGE;
pub use self::quota::Lease;
pub use self::ticket::Ticket;
use super::body::{Request, Response};
use super::error::{ApiError, ApiResult};
use super::handle::SandboxHandle;
use super::node::Node;
use super::{envd, routes};

/// The longest head of a request, or of a guest's answer. It is also the size of each connection's
/// buffers, of which there may be thousands.
pub const LONGEST_HEAD: usize = 32 << 10;

/// The time for a request's head, and so also for an idle connection's next request.
const HEAD_LIMIT: Duration = Duration::from_secs(30);

/// The time after which a client that takes none of its answer is disconnected.
const STALL_LIMIT_MS: u32 = 120_000;

/// How many connections the kernel may hold until they are accepted.
const BACKLOG: i32 = 4096;

/// After this many new connections the other tasks run, so that each connection is read long before
/// newer ones could evict it.
const ACCEPTS_IN_A_ROW: usize = 32;

/// The first byte of a TLS handshake, which begins no request.
const TLS: u8 = 22;

/// How a connection reaches the daemon.
#[derive(Clone, Copy, PartialEq)]
enum Transport {
    Tls,
    Plain,
    /// Plain HTTP from where the options do not allow it. Every request is refused.
    Forbidden,
}

pub async fn listen(
    node: &Arc<Node>,
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
) -> Infallible {
    // The socket listens already. This call only lengthens its queue.
    let _ = rustix::net::listen(&listener, BACKLOG);
    let limits = Arc::new(Limits::new());
    loop {
        for _ in 0..ACCEPTS_IN_A_ROW {
            let (stream, peer) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    let error = anyhow::Error::from(error);
                    report::error(&error.context("cannot accept a connection"));
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let (node, tls, peer) = (node.clone(), tls.clone(), peer.ip().to_canonical());
            let connection = Connection::new(&limits, client_of(peer));
            tokio::spawn(async move {
                tokio::select! {
                    biased;
                    () = connection.evicted() => {}
                    () = serve(&node, &connection, stream, peer.is_loopback(), tls) => {}
                }
            });
        }
        yield_now().await;
    }
}

/// Admits an authenticated request to a port of a sandbox, or says which limit refuses it. A request
/// `is_public` if it has no token, and gets in only because the port is open to all.
pub async fn admit_inside(
    request: &Request,
    entry: &SandboxHandle,
    port: u16,
    is_public: bool,
) -> ApiResult<()> {
    let ticket = Ticket::of(request)?;
    if is_public {
        let record_size = super::ports::record_size(request);
        return ticket.admit_public(&entry.project, &entry.id, record_size).await;
    }
    ticket.admit_inside(&entry.project).await?;
    match (port, request.uri().path()) {
        (envd::PORT, "/files") => ticket.admit_transfer().await,
        (envd::PORT, "/process.Process/List") => ticket.reserve_answer(0).await.map(drop),
        _ => Ok(()),
    }
}

/// Closes the request's connection, even an upgraded one, if `event` comes before its answer has ended.
pub fn close_connection_when(request: &Request, event: impl Future<Output = ()> + Send + 'static) {
    if let Ok(ticket) = Ticket::of(request) {
        ticket.connection.close_when(Box::pin(event));
    }
}

/// Names the client that an address belongs to. One IPv6 host commonly has a whole /64.
fn client_of(peer: IpAddr) -> String {
    match peer {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).to_string(),
    }
}

/// Serves one connection, in TLS or in plain HTTP as its first byte says.
async fn serve(
    node: &Arc<Node>,
    connection: &Arc<Connection>,
    stream: TcpStream,
    is_local: bool,
    tls: Option<TlsAcceptor>,
) {
    let _ = stream.set_nodelay(true);
    let _ = set_tcp_user_timeout(&stream, STALL_LIMIT_MS);
    let options = &node.options.tls;
    let mut first = [0];
    let Ok(Ok(1)) = timeout(HEAD_LIMIT, stream.peek(&mut first)).await else { return };
    let Some(tls) = tls.filter(|_| first == [TLS]) else {
        let is_allowed = is_local || options.allows_plain_http();
        let transport = if is_allowed { Transport::Plain } else { Transport::Forbidden };
        return serve_http(node, connection, stream, transport).await;
    };
    // Where all clients share one address, a rate would let any of them lock out the others.
    let is_shared = is_local || options.behind_proxy;
    if !is_shared && !connection.limits.handshakes.take(&connection.client, 1) {
        return;
    }
    if let Ok(Ok(stream)) = timeout(HEAD_LIMIT, Box::pin(tls.accept(stream))).await {
        Box::pin(serve_http(node, connection, stream, Transport::Tls)).await;
    }
}

async fn serve_http(
    node: &Arc<Node>,
    connection: &Arc<Connection>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    transport: Transport,
) {
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (ticket, mut request) = (Ticket::new(connection), request.map(Into::into));
        request.extensions_mut().insert(ticket.clone());
        // The box gives a request's state back as soon as it is answered.
        Box::pin(async move {
            let response = answer(node, &ticket, request, transport).await;
            Ok::<_, Infallible>(Answer::wrap(response, connection))
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT).max_buf_size(LONGEST_HEAD);
    let socket = TokioIo::new(Socket::new(stream, connection));
    // A client may leave when it likes, so an error here is nothing to report.
    let _ = builder.serve_connection(socket, service).with_upgrades().await;
}

async fn answer(
    node: &Arc<Node>,
    ticket: &Arc<Ticket>,
    mut request: Request,
    transport: Transport,
) -> Response {
    let is_rpc = envd::is_rpc(request.uri().path());
    let mut outcome = match check_head(node, &mut request, transport) {
        Ok(()) => routes::answer(node, ticket, request).await,
        Err(problem) => Err(problem),
    };
    // The credential has been checked by now, so no flood of wrong ones can keep out a right one.
    let over_rate = ticket.count_if_anonymous().err();
    if let (Err(problem), Some(refusal)) = (&mut outcome, &over_rate)
        && problem.status == StatusCode::UNAUTHORIZED
    {
        *problem = refusal.clone();
    }
    let is_overloaded =
        outcome.as_ref().is_err_and(|it| it.status == StatusCode::TOO_MANY_REQUESTS);
    let mut response = outcome.unwrap_or_else(|problem| {
        problem.reply(&if is_rpc { problem.to_rpc_json() } else { problem.to_json() })
    });
    report::count("requests_total", &format!("status=\"{}\"", response.status().as_u16()), 1.0);
    ticket.count_answer(&response);

    // A client that floods must connect again for each request, and so waits its turn among all.
    let must_close = over_rate.is_some() || is_overloaded || ticket.has_many_idle_connections();
    if must_close && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Refuses a request that no route should see, and sets the scheme that the routes may rely on.
fn check_head(node: &Node, request: &mut Request, transport: Transport) -> ApiResult<()> {
    if transport == Transport::Forbidden {
        let refusal = "plain HTTP is only for loopback; use https";
        return Err(ApiError::new(StatusCode::FORBIDDEN, refusal));
    }
    let trusts_proxy = node.options.tls.behind_proxy;
    headers::set_scheme(request.headers_mut(), transport == Transport::Tls, trusts_proxy);
    headers::check_host(request.headers())
}
