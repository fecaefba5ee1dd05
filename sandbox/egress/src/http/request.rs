//! Checks a request's head against the policy, and rewrites it into the head that the server gets.
//! `session` calls this for both versions of HTTP.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_audit::Event;
use bellglass_policy::{Denial, OVERRIDES, Target};
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION,
    SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::uri::Scheme;
use hyper::{Method, Request, Uri, Version};

use super::transform;
use crate::connection::Connection;
use crate::dial;

/// The longest text of the guest's that a denial quotes. A longer text is not quoted at all: a cut
/// could leave half of a secret, which would not be redacted.
const MAX_QUOTE_LEN: usize = 300;

/// The headers with which gRPC and Connect ask for compressed messages.
const MESSAGE_ENCODINGS: [&str; 2] = ["grpc-accept-encoding", "connect-accept-encoding"];

/// Checks `request` and rewrites it in place. Returns a `secret.used` record for each secret that
/// it has put in.
pub async fn admit<B>(
    connection: &Connection,
    is_tls: bool,
    request: &mut Request<B>,
) -> Result<Vec<Event>, Denial> {
    let Connection { state, target, verdict, .. } = connection;
    let bound = is_tls.then_some(target);
    let mut head = format!("{} {}", request.method(), request.uri()).into_bytes();
    for (name, value) in request.headers() {
        head.extend([&b"\n"[..], name.as_ref(), b": ", value.as_bytes()].concat());
    }
    state.vault.check_for_leaks(&head, bound, target)?;

    check_form(connection, request)?;
    let policy = state.policy();
    policy.check_request(target, request.method().as_str(), request.uri().path())?;

    let uri = uri_for_server(connection, is_tls, request);
    *request.uri_mut() = uri.ok_or_else(|| Denial("the request's target is not a path".into()))?;

    let is_http2 = request.version() == Version::HTTP_2;
    let headers = request.headers_mut();
    if !headers.get_all(UPGRADE).iter().all(|to| may_upgrade(connection, to)) {
        headers.remove(UPGRADE);
    }
    if verdict.has_secrets || verdict.model_api {
        let identity = HeaderValue::from_static("identity");
        for name in MESSAGE_ENCODINGS {
            if let Some(value) = headers.get_mut(name) {
                *value = identity.clone();
            }
        }
        headers.insert(ACCEPT_ENCODING, identity);
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        // In HTTP/2 this header can ask only for trailers, and gRPC needs it to.
        if !is_http2 {
            headers.remove(TE);
        }
    }
    if let Some(credentials) = connection.plain_proxy.as_ref().and_then(dial::authorization) {
        headers.insert(
            PROXY_AUTHORIZATION,
            credentials.try_into().expect("base64 is fit for a header"),
        );
    }
    let mut uses = Vec::new();
    if is_tls {
        let mut set = HeaderMap::new();
        if let Some(transform) = policy.transform_for(target) {
            set = transform::replace(connection, transform, headers, &mut uses).await?;
        }
        add_secrets(connection, headers, &mut uses)?;
        // These come last, so that no tenant's text is searched for the operator's placeholders.
        headers.extend(set);
    }
    Ok(uses)
}

/// Returns the request's target as the server is to get it. HTTP/2 and an upstream proxy take a
/// whole URL, and any other server a path.
fn uri_for_server<B>(connection: &Connection, is_tls: bool, request: &Request<B>) -> Option<Uri> {
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    if request.version() == Version::HTTP_2 {
        let scheme = if is_tls { Scheme::HTTPS } else { Scheme::HTTP };
        let uri = Uri::builder().scheme(scheme).authority(claimed_hosts(request).next()?);
        let is_path = path.starts_with('/') || path == "*";
        return uri.path_and_query(path).build().ok().filter(|_| is_path);
    }
    let origin =
        connection.plain_proxy.as_ref().map(|_| format!("http://{}", connection.target.host));
    // After a proxy's origin, a `*` would be a part of the host's name.
    let is_path = path.starts_with('/') || origin.is_none();
    format!("{}{path}", origin.unwrap_or_default()).parse().ok().filter(|_| is_path)
}

/// Returns the host in `:authority` or in an absolute URI, and that in each `Host` header.
fn claimed_hosts<B>(request: &Request<B>) -> impl Iterator<Item = &[u8]> {
    let in_uri = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    in_uri.into_iter().chain(request.headers().get_all(HOST).iter().map(HeaderValue::as_bytes))
}

/// Returns whether the guest may ask to upgrade `to` this protocol. After an upgrade to another
/// HTTP or to TLS, requests for any host would go unchecked. Where the policy needs to read
/// requests, only a WebSocket may follow them.
fn may_upgrade(connection: &Connection, to: &HeaderValue) -> bool {
    let Ok(to) = to.to_str().map(str::to_ascii_lowercase) else { return false };
    let carries_requests = ["h2", "http", "tls"].iter().any(|name| to.contains(name));
    to == "websocket" || !(carries_requests || connection.verdict.must_inspect)
}

/// Refuses a request that names another host, or that a server could read differently than we do.
fn check_form<B>(connection: &Connection, request: &Request<B>) -> Result<(), Denial> {
    let target = &connection.target;
    let headers = request.headers();
    let deny = |why: String| Err(Denial(why));
    // A proxy would answer TRACE with our own password.
    let is_for_proxy = request.method() == Method::TRACE && connection.plain_proxy.is_some();
    if request.method() == Method::CONNECT || is_for_proxy {
        return deny(format!(
            "{} is not passed on. Connect directly, with no proxy settings",
            request.method()
        ));
    }
    let needs_header = request.version() != Version::HTTP_2 || request.uri().authority().is_none();
    let host_headers = headers.get_all(HOST).iter().count();
    if host_headers > 1 || (needs_header && host_headers == 0) {
        return deny(format!("a request must have one Host header, for {}", target.host));
    }
    for claimed in claimed_hosts(request) {
        let parsed =
            str::from_utf8(claimed).ok().and_then(|text| Target::parse(text, target.port).ok());
        let agrees =
            |named: Target| named.port == target.port && connection.agrees_with(&named.host);
        if !parsed.is_some_and(agrees) {
            // The text before an `@` or after a `?` may be a credential.
            let is_quotable =
                |text: &&str| text.len() <= MAX_QUOTE_LEN && !text.contains(['@', '?']);
            let quote = str::from_utf8(claimed).ok().filter(is_quotable);
            return deny(format!(
                "the connection is to {target}, but the request is for {}. \
                 Connect to the name that you mean",
                quote.unwrap_or("another host")
            ));
        }
    }
    if headers.contains_key(TRANSFER_ENCODING)
        && (headers.contains_key(CONTENT_LENGTH) || !is_just_chunked(headers))
    {
        return deny("a request must have a length or be chunked, and not both".to_owned());
    }
    // Many servers take an underscore for a dash.
    let overrides = |name: &&HeaderName| OVERRIDES.contains(&&*name.as_str().replace('_', "-"));
    if connection.verdict.filters_requests
        && let Some(name) = headers.keys().find(overrides)
    {
        return deny(format!("{target} has method or path rules, so leave out the {name} header"));
    }
    Ok(())
}

/// Returns whether `headers` have no transfer encoding but `chunked`.
pub fn is_just_chunked(headers: &HeaderMap) -> bool {
    headers
        .get_all(TRANSFER_ENCODING)
        .iter()
        .all(|encoding| encoding.as_bytes().eq_ignore_ascii_case(b"chunked"))
}

/// Replaces the placeholders in `headers`, also within Basic credentials. Only headers get a value.
/// In a path or a body, a server would store it or hand it on.
fn add_secrets(
    connection: &Connection,
    headers: &mut HeaderMap,
    uses: &mut Vec<Event>,
) -> Result<(), Denial> {
    for (name, value) in headers {
        let (scheme, rest) = value.as_bytes().split_at(value.len().min(6));
        let is_basic = scheme.eq_ignore_ascii_case(b"basic ");
        let basic = if is_basic { STANDARD.decode(rest.trim_ascii()).ok() } else { None };
        let text = basic.as_deref().unwrap_or(value.as_bytes());
        let Connection { state, target, id, .. } = connection;
        let Some(filled) = state.vault.fill_placeholders(text, target, name.as_str(), *id, uses)?
        else {
            continue;
        };
        let filled = match basic {
            Some(_) => HeaderValue::try_from(format!("Basic {}", STANDARD.encode(&*filled))),
            None => HeaderValue::from_bytes(&filled),
        };
        *value = filled
            .map_err(|_| Denial(format!("the secret's value is not fit for the {name} header")))?;
        value.set_sensitive(true);
    }
    Ok(())
}
