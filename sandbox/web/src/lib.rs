//! The front that serves the web page at `/ui`, from the [`SandboxService`] and the audit logs.
//!
//! The page itself is public and holds no data. Its script sends a project's key in a header, and
//! there is no cookie, so a guest's own page on a neighbouring host has nothing to ride on.

mod overview;
mod reader;
mod timeline;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::Extension;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::routing::get;
use bellglass_audit_views::live::{self, Page};
use bellglass_http::body::{Request, reply};
use bellglass_http::{ApiError, ApiResult, Ticket, authenticate, dispatch, normal_path, set_path};
use bellglass_node::SandboxService;

use self::reader::{Readers, Viewer};

static PAGE: LazyLock<Page> = LazyLock::new(live::page);

/// Answers the requests for the page and for its data.
pub struct Web {
    service: Arc<SandboxService>,
    readers: Readers,
    router: Router,
}

impl Web {
    /// Makes the front.
    pub fn new(service: Arc<SandboxService>) -> Self {
        let router = Router::new()
            .route("/ui/overview", get(overview::overview))
            .route("/ui/logs/{log}", get(timeline::stream))
            .fallback(|Extension(viewer): Extension<Viewer>| async move {
                no_route(&Method::GET, &viewer.path)
            });
        Self { service, readers: Readers::default(), router }
    }

    /// Says whether a path is this front's.
    pub fn serves(path: &str) -> bool {
        path == "/ui" || path.starts_with("/ui/")
    }

    /// Answers a request for such a path.
    pub async fn answer(&self, mut request: Request) -> ApiResult {
        let ticket = Ticket::of(&request)?;
        let caller = authenticate(&self.service, &request).await;
        if let Ok(caller) = &caller {
            ticket.admit_control(&caller.project.name)?;
            ticket.reserve_answer(0).await?;
        }
        let path = request.uri().path().to_owned();
        let route = normal_path(&path);
        let is_get = request.method() == Method::GET;

        let mut response = if is_get && route == "/ui" {
            reply(StatusCode::OK, "text/html; charset=utf-8", PAGE.html.as_str())
        } else {
            let caller = caller?;
            self.service.count_request(&caller)?;
            if !is_get {
                return Err(no_route(request.method(), &path));
            }
            set_path(&mut request, &route)?;
            let reader = self.readers.of(&caller.project.name);
            request.extensions_mut().insert(Viewer {
                service: self.service.clone(),
                caller,
                reader,
                path,
            });
            dispatch(&self.router, request).await?
        };
        for (name, value) in [
            ("content-security-policy", PAGE.policy.as_str()),
            ("cache-control", "no-store"),
            ("cross-origin-opener-policy", "same-origin"),
            ("cross-origin-resource-policy", "same-origin"),
            ("referrer-policy", "no-referrer"),
        ] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        Ok(response)
    }
}

fn no_route(method: &Method, path: &str) -> ApiError {
    ApiError::not_found(format!("there is no route {method} {path}"))
}
