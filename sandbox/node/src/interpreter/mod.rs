//! `run_code`: the routes of the interpreter's port.
//!
//! The guest's service does the work, and is in `rootfs/code-interpreter`. It is as hostile as the
//! rest of the guest, so what it says is bounded and redacted here.

mod events;
mod execute;

use std::time::Duration;

pub use bellglass_storage::template::INTERPRETER_PORT as PORT;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::HOST;
use hyper::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::authorized::AuthorizedRequest;
use super::body::{Request, json_reply, read_json};
use super::error::{ApiError, ApiResult};
use super::ports::{Unanswered, exchange};
use super::running::RunningSandbox;
use super::server::Ticket;

/// For every answer but a cell's output.
const LONGEST_ANSWER: usize = 256 << 10;
const PATIENCE: Duration = Duration::from_secs(300);

/// For a context's id and for a language.
const LONGEST_NAME: usize = 64;
const LONGEST_PATH: usize = 4096;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

pub async fn answer(visit: AuthorizedRequest, request: Request) -> ApiResult {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let body = match (method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        ("POST", ["execute"]) => {
            let ticket = Ticket::of(&request)?;
            return execute::execute(visit, ticket, read_json(request).await?).await;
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
            let cwd = Some(visit.resolve(&cwd.unwrap_or_default()).await?);
            json!(NewContext { language, cwd })
        }
        ("DELETE", ["contexts", id]) | ("POST", ["contexts", id, "restart"]) => {
            check_name(id).map(|()| json!({}))?
        }
        _ => return Err(ApiError::unsupported(format!("{method} {path} of the interpreter"))),
    };
    let answer = ask(&visit.live, method, &path, &body).await?;
    Ok(json_reply(StatusCode::OK, &read(&visit.live, answer).await?))
}

fn check_name(name: &str) -> ApiResult<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_+".contains(&byte);
    if (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_plain) {
        return Ok(());
    }
    Err(ApiError::invalid(format!(
        "a language or a context's id is up to {LONGEST_NAME} letters, digits and `-_+`"
    )))
}

/// Gives the body of an answer that is no refusal.
async fn ask(
    live: &RunningSandbox,
    method: Method,
    path: &str,
    body: &Value,
) -> ApiResult<Incoming> {
    let request = hyper::Request::builder().method(method).uri(path).header(HOST, "localhost");
    let request = request.body(Full::new(Bytes::from(body.to_string())));
    let request = request.map_err(ApiError::invalid)?;
    let answer = timeout(PATIENCE, exchange(live, PORT, request)).await.map_err(|_| too_slow())?;
    let (head, body) = answer.map_err(explain_absence)?.into_parts();
    let status = match head.status.as_u16() {
        200 => return Ok(body),
        400 | 404 | 409 | 501 => head.status,
        _ => return Err(misbehaves(format!("answered with status {}", head.status.as_u16()))),
    };
    let refusal = read(live, body).await?;
    Err(ApiError::new(status, refusal["message"].as_str().unwrap_or("the interpreter refused")))
}

async fn read(live: &RunningSandbox, body: Incoming) -> ApiResult<Value> {
    let whole = timeout(PATIENCE, Limited::new(body, LONGEST_ANSWER).collect());
    let bytes = whole.await.map_err(|_| too_slow())?.ok().map(|it| it.to_bytes().to_vec());
    bytes.and_then(|bytes| serde_json::from_slice(&redacted(live, bytes)).ok()).ok_or_else(|| {
        misbehaves(format!("did not answer with up to {LONGEST_ANSWER} bytes of JSON"))
    })
}

fn redacted(live: &RunningSandbox, json: Vec<u8>) -> Vec<u8> {
    let redactor = live.context().egress.vault().redactor();
    if redactor.is_idle() { json } else { events::edit_texts(&json, |text| redactor.redact(text)) }
}

/// The SDKs would take a closed port's 502 for a sandbox that has timed out.
fn explain_absence(unanswered: Unanswered) -> ApiError {
    if let Unanswered::Failed(problem) = unanswered {
        return problem;
    }
    ApiError::invalid(
        "no interpreter runs in this sandbox. run_code needs the template code-interpreter-v1, \
         or one that was built from it, and its service must not have been killed",
    )
}

fn too_slow() -> ApiError {
    misbehaves(format!("did not answer within {} s", PATIENCE.as_secs()))
}

/// Not a 502 either.
fn misbehaves(how: String) -> ApiError {
    ApiError::new(StatusCode::FAILED_DEPENDENCY, format!("the sandbox's interpreter {how}"))
}
