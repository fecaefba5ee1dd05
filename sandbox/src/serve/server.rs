//! Takes connections, within limits.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::net::sockopt::set_tcp_user_timeout;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::fleet::Fleet;
use super::{report, routes};

/// More wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 4096;

const LONGEST_HEAD: usize = 128 << 10;

/// For a request's head, and so also for an idle connection's next request.
const HEAD_LIMIT: Duration = Duration::from_secs(30);

/// For a client that takes none of its answer.
const STALL_LIMIT_MS: u32 = 120_000;

pub async fn listen(fleet: &Arc<Fleet>, listener: TcpListener) -> Infallible {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places.clone().acquire_owned().await;
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                report::event(
                    "error",
                    json!({ "error": format!("cannot accept a connection: {error}") }),
                );
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let _ = stream.set_nodelay(true);
        let _ = set_tcp_user_timeout(&stream, STALL_LIMIT_MS);
        let fleet = fleet.clone();
        tokio::spawn(async move {
            let service = service_fn(|request: Request<Incoming>| async {
                Ok::<_, Infallible>(routes::answer(&fleet, request.map(Into::into)).await)
            });
            let mut builder = http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_LIMIT)
                .max_buf_size(LONGEST_HEAD);
            // A client may leave when it likes.
            let _ = builder.serve_connection(TokioIo::new(stream), service).await;
            drop(place);
        });
    }
}
