//! What E2B serves from inside a guest. Here the host serves it, and the guest's agent stays small.

mod accounts;
mod connect;
mod files;
mod filesystem;
mod label;
mod process;
mod processes;
mod signature;
mod watch;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

pub use self::accounts::Accounts;
pub use self::label::inherit;
pub use self::processes::Processes;
pub use self::signature::{signer, signer_named};
pub use self::watch::Watchers;
use super::authorized::AuthorizedRequest;
use super::body::{Request, header, no_content, query};
use super::error::{ApiError, ApiResult};

pub const PORT: u16 = 49983;

pub fn is_rpc(path: &str) -> bool {
    path.starts_with("/process.") || path.starts_with("/filesystem.")
}

pub async fn answer(mut visit: AuthorizedRequest, request: Request) -> ApiResult {
    visit.user = named_user(&request)?.or(visit.user);
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    match (method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        ("GET", ["health"]) => Ok(no_content()),
        ("GET", ["files"]) => files::download(visit, &request).await,
        ("POST", ["files"]) => files::upload(&visit, request).await,
        ("POST", ["process.Process", call]) => process::answer(visit, call, request).await,
        ("POST", ["filesystem.Filesystem", call]) => filesystem::answer(visit, call, request).await,
        _ => Err(ApiError::unsupported(format!("{method} {path} in a sandbox"))),
    }
}

/// A file's route names its user in the query, where a signature covers it. A call names it in a header.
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
