//! Firecracker's HTTP API, on a thread that can do little but talk to its clients.

mod accounting;
pub mod routes;
pub mod server;

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::json;

use self::server::Server;
use crate::bus::lock;
use crate::control::{self, Mailbox};
use crate::http::{self, Response, Status};
use crate::listener::Listener;
use crate::mmds;
use crate::process::threads::{self, Role};

pub struct Api {
    /// Held from reading a request to writing its response.
    busy: Arc<Mutex<()>>,
}

impl Api {
    pub fn spawn(listener: Listener, body_limit: usize, mailbox: Mailbox) -> io::Result<Self> {
        let busy = Arc::new(Mutex::new(()));
        let mut server = Server::new(listener, body_limit)?;
        let working = busy.clone();
        threads::spawn("fc_api".into(), Role::Api, move || {
            loop {
                server.wait().expect("the epoll set is valid");
                let _working = lock(&working);
                server.serve(&mut |request| respond(request, &mailbox));
            }
        })?;
        Ok(Self { busy })
    }

    /// Lets the response to the last request go out, even if that request ended the guest.
    pub fn finish(self) {
        std::mem::forget(lock(&self.busy));
    }
}

fn respond(request: &http::Request, mailbox: &Mailbox) -> Response {
    let http::Request { method, path, .. } = request;
    log::debug!("API request: {method} {path}");
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let (start, mut deprecated, mut latency) = (Instant::now(), false, None);
    let reply = routes::parse(method, &segments, request.body)
        .map_err(control::Error::from)
        .and_then(|request| {
            deprecated = accounting::is_deprecated(&request);
            latency = accounting::latency_gauge(&request);
            mailbox.call(request)
        });
    accounting::count(method, &segments, reply.is_ok(), deprecated);

    let response = match reply {
        Ok(Some(document)) => Response::json(Status::Ok, &document),
        Ok(None) => {
            latency.inspect(|gauge| gauge.set_micros(start.elapsed()));
            Response::empty()
        }
        Err(error) => {
            log::error!("refused {method} {path}: {error}");
            let status = match error {
                control::Error::Metadata(mmds::Error::TooLarge { .. }) => Status::PayloadTooLarge,
                _ => Status::BadRequest,
            };
            Response::json(status, &json!({"fault_message": error.to_string()}))
        }
    };
    if deprecated { response.with("Deprecation", true) } else { response }
}
