//! What E2B serves from inside a guest. Here the host serves it, and the guest's agent stays small.

mod connect;
mod files;
mod filesystem;
mod output;
mod process;
mod signature;
mod watch;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use bellglass_http::body::{Request, header, no_content, query};
use bellglass_http::{ApiError, ApiResult};
use bellglass_node::Session;

pub use self::signature::Signature;

/// The port at which E2B's guests serve commands and files.
pub const PORT: u16 = 49983;

/// Says whether a path is that of a call in the Connect protocol.
pub fn is_rpc(path: &str) -> bool {
    path.starts_with("/process.") || path.starts_with("/filesystem.")
}

/// Answers a request for a sandbox's commands or files.
pub async fn answer(mut session: Session, request: Request) -> ApiResult {
    session.user = named_user(&request)?.or(session.user);
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    match (method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        ("GET", ["health"]) => Ok(no_content()),
        ("GET", ["files"]) => files::download(session, request).await,
        ("POST", ["files"]) => files::upload(&session, request).await,
        ("POST", ["process.Process", call]) => process::answer(session, call, request).await,
        ("POST", ["filesystem.Filesystem", call]) => {
            filesystem::answer(session, call, request).await
        }
        _ => Err(ApiError::unsupported(format!("{method} {path} in a sandbox"))),
    }
}

/// Returns the user that a request names. A file's route has it in the query, where a signature
/// covers it, and a call has it in a header.
fn named_user(request: &Request) -> ApiResult<Option<String>> {
    if !is_rpc(request.uri().path()) {
        return Ok(query(request).remove("username").filter(|name| !name.is_empty()));
    }
    let Some(basic) = header(request, "authorization").and_then(|it| it.strip_prefix("Basic "))
    else {
        return Ok(None);
    };
    let text = STANDARD.decode(basic).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let text =
        text.ok_or_else(|| ApiError::invalid("the user in Authorization is not base64 of UTF-8"))?;
    Ok(text.split(':').next().filter(|name| !name.is_empty()).map(str::to_owned))
}
