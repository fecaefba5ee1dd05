//! `run_code`: the routes of the interpreter's port.
//!
//! The guest's service does the work, and is in `rootfs/code-interpreter`. It is as hostile as the
//! rest of the guest, so what it says is bounded and redacted here.

mod events;
mod execute;
mod guest;

use bellglass_http::body::{Request, json_reply};
use bellglass_http::{ApiError, ApiResult, Ticket, read_json};
use bellglass_node::Session;
pub use bellglass_storage::template::INTERPRETER_PORT as PORT;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::guest::{ask, check_name, read};

const LONGEST_PATH: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

/// Answers a request for a sandbox's interpreter.
pub async fn answer(session: Session, request: Request) -> ApiResult {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let body = match (method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        ("POST", ["execute"]) => {
            let ticket = Ticket::of(&request)?;
            return execute::execute(session, ticket, read_json(request).await?).await;
        }
        ("GET", ["contexts"]) => json!({}),
        ("POST", ["contexts"]) => {
            let NewContext { language, cwd } = read_json(request).await?;
            language.as_deref().map_or(Ok(()), check_name)?;
            if cwd.as_ref().is_some_and(|cwd| cwd.len() > LONGEST_PATH || cwd.contains('\0')) {
                return Err(ApiError::invalid(format!(
                    "cwd may have {LONGEST_PATH} bytes, and no NUL"
                )));
            }
            let cwd = Some(session.resolve(&cwd.unwrap_or_default()).await?);
            json!(NewContext { language, cwd })
        }
        ("DELETE", ["contexts", id]) | ("POST", ["contexts", id, "restart"]) => {
            check_name(id).map(|()| json!({}))?
        }
        _ => return Err(ApiError::unsupported(format!("{method} {path} of the interpreter"))),
    };
    let answer = ask(&session.live, method, &path, &body).await?;
    Ok(json_reply(StatusCode::OK, &read(&session.live, answer).await?))
}
