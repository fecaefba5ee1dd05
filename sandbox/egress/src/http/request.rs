//! Decides on a request's head, and makes it the one that the server gets.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_audit::Event;
use bellglass_policy::{Denial, OVERRIDES, Target};
use hyper::header::{
    ACCEPT_ENCODING, CONTENT_LENGTH, HOST, HeaderMap, HeaderName, HeaderValue, PROXY_AUTHORIZATION,
    SEC_WEBSOCKET_EXTENSIONS, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::{Method, Request};

use super::transform;
use crate::connection::Connection;
use crate::dial;

/// A longer text is not quoted at all: a cut could leave half of a secret, which would not be redacted.
const LONGEST_QUOTE: usize = 300;

/// Returns the records of the secrets that it has put in.
pub async fn admit<B>(
    connection: &Connection,
    is_tls: bool,
    request: &mut Request<B>,
) -> Result<Vec<Event>, Denial> {
    let Connection { gate, target, passage, .. } = connection;
    let bound = is_tls.then_some(target);
    let mut head = format!("{} {}", request.method(), request.uri()).into_bytes();
    for (name, value) in request.headers() {
        head.extend([&b"\n"[..], name.as_ref(), b": ", value.as_bytes()].concat());
    }
    gate.vault.watch(&head, bound, target)?;

    check_form(connection, request)?;
    let policy = gate.policy();
    policy.check_request(target, request.method().as_str(), request.uri().path())?;

    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let origin = connection.plain_proxy.as_ref().map(|_| format!("http://{}", target.host));
    // After a proxy's origin, a `*` would be a part of the host's name.
    let is_path = path.starts_with('/') || origin.is_none();
    let uri = format!("{}{path}", origin.unwrap_or_default()).parse().ok().filter(|_| is_path);
    *request.uri_mut() = uri.ok_or_else(|| Denial("the request's target is not a path".into()))?;

    let headers = request.headers_mut();
    // After any other upgrade, such as to HTTP/2, requests would go unchecked.
    if !headers.get_all(UPGRADE).iter().all(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket")) {
        headers.remove(UPGRADE);
    }
    if passage.has_secrets || passage.model_api {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        headers.remove(TE);
    }
    if let Some(proof) = connection.plain_proxy.as_ref().and_then(dial::authorization) {
        headers.insert(PROXY_AUTHORIZATION, proof.try_into().expect("base64 is fit for a header"));
    }
    let (mut uses, mut set) = (Vec::new(), HeaderMap::new());
    if is_tls {
        if let Some(transform) = policy.transform_for(target) {
            set = transform::replace(connection, transform, headers, &mut uses).await?;
        }
        add_secrets(connection, headers, &mut uses)?;
        // Last, so that no text of a tenant's is ever searched for the operator's placeholders.
        headers.extend(set);
    }
    Ok(uses)
}

fn check_form<B>(connection: &Connection, request: &Request<B>) -> Result<(), Denial> {
    let (target, headers) = (&connection.target, request.headers());
    let deny = |why: String| Err(Denial(why));
    // A proxy would answer TRACE with our own password.
    let is_for_proxy = request.method() == Method::TRACE && connection.plain_proxy.is_some();
    if request.method() == Method::CONNECT || is_for_proxy {
        return deny(format!(
            "{} is not passed on. Connect directly, with no proxy settings",
            request.method()
        ));
    }
    if headers.get_all(HOST).iter().count() != 1 {
        return deny(format!("a request must have one Host header, for {}", target.host));
    }
    let in_uri = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    for claimed in headers.get(HOST).map(HeaderValue::as_bytes).into_iter().chain(in_uri) {
        let parsed =
            str::from_utf8(claimed).ok().and_then(|it| Target::parse(it, target.port).ok());
        if !parsed.is_some_and(|it| it.port == target.port && connection.agrees_with(&it.host)) {
            let quote = str::from_utf8(claimed).ok().filter(|it| it.len() <= LONGEST_QUOTE);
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
    match headers.keys().filter(|_| connection.passage.picky).find(overrides) {
        Some(name) => {
            deny(format!("{target} has method or path rules, so leave out the {name} header"))
        }
        None => Ok(()),
    }
}

pub fn is_just_chunked(headers: &HeaderMap) -> bool {
    headers
        .get_all(TRANSFER_ENCODING)
        .iter()
        .all(|it| it.as_bytes().eq_ignore_ascii_case(b"chunked"))
}

/// Only headers get a value. In a path or a body, a server would store it or hand it on.
fn add_secrets(
    connection: &Connection,
    headers: &mut HeaderMap,
    uses: &mut Vec<Event>,
) -> Result<(), Denial> {
    for (name, value) in headers {
        let (scheme, rest) = value.as_bytes().split_at(value.len().min(6));
        let basic = scheme
            .eq_ignore_ascii_case(b"basic ")
            .then(|| STANDARD.decode(rest.trim_ascii()).ok())
            .flatten();
        let text = basic.as_deref().unwrap_or(value.as_bytes());
        let Connection { gate, target, id, .. } = connection;
        let Some(filled) = gate.vault.fill(text, target, name.as_str(), *id, uses)? else {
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
