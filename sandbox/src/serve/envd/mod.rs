//! What E2B serves from inside a guest. Here the host serves it, and the guest's agent stays small.

mod accounts;
mod connect;
mod files;
mod filesystem;
mod process;
mod processes;
mod signature;
mod watch;

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::StatusCode;
use sha2::{Digest, Sha256};
use tokio::sync::OwnedSemaphorePermit;

pub use self::accounts::Accounts;
pub use self::process::split_secrets;
pub use self::processes::Processes;
pub use self::watch::Watchers;
use super::body::{Request, header, no_content, query};
use super::entry::{Entry, Facts};
use super::fleet::Fleet;
use super::live::InUse;
use super::problem::{Outcome, Problem};
use crate::guest::Files;

pub const SANDBOX_HEADER: &str = "e2b-sandbox-id";

const OWN_PORT: &str = "49983";
const INTERPRETER_PORT: &str = "49999";

/// A request that has the right to its sandbox.
pub struct Visit {
    live: InUse,
    facts: Facts,
    user: Option<String>,
    _place: OwnedSemaphorePermit,
}

pub fn is_rpc(path: &str) -> bool {
    path.starts_with("/process.") || path.starts_with("/filesystem.")
}

pub async fn answer(fleet: &Fleet, request: Request) -> Outcome {
    match header(&request, "e2b-sandbox-port").unwrap_or(OWN_PORT) {
        OWN_PORT => {}
        INTERPRETER_PORT => return Err(Problem::unsupported("run_code")),
        _ => return Err(Problem::unsupported("access to a guest's ports")),
    }
    let entry = authenticate(fleet, &request)?;
    let _place = fleet.admission.visit(&entry.project)?;
    let (live, facts) = (entry.live().ok_or_else(Problem::gone)?.enter(), entry.facts());
    let user = named_user(&request)?.or(facts.user.clone());
    let sandbox = Arc::clone(&live);
    tokio::select! {
        biased;
        outcome = route(Visit { live, facts, user, _place }, request) => outcome,
        () = sandbox.ended() => Err(Problem::gone()),
    }
}

async fn route(visit: Visit, request: Request) -> Outcome {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    match (method.as_str(), &Vec::from_iter(path.split('/').skip(1))[..]) {
        ("GET", ["health"]) => Ok(no_content()),
        ("GET", ["files"]) => files::download(visit, &request).await,
        ("POST", ["files"]) => files::upload(&visit, request).await,
        ("POST", ["process.Process", call]) => process::answer(visit, call, request).await,
        ("POST", ["filesystem.Filesystem", call]) => filesystem::answer(visit, call, request).await,
        _ => Err(Problem::unsupported(format!("{method} {path} in a sandbox"))),
    }
}

fn authenticate(fleet: &Fleet, request: &Request) -> Outcome<Arc<Entry>> {
    let (Some(id), Some(token)) =
        (header(request, SANDBOX_HEADER), header(request, "x-access-token"))
    else {
        return signature::signer(fleet, request);
    };
    let entry = fleet.find(id).ok_or_else(Problem::gone)?;
    if !is_same(token, &entry.facts().access_token) {
        return Err(Problem::new(
            StatusCode::UNAUTHORIZED,
            "the access token is not this sandbox's",
        ));
    }
    Ok(entry)
}

/// How long it takes says nothing about where they differ.
fn is_same(given: &str, secret: &str) -> bool {
    Sha256::digest(given) == Sha256::digest(secret)
}

/// A file's route names its user in the query, where a signature covers it. A call names it in a header.
fn named_user(request: &Request) -> Outcome<Option<String>> {
    if !is_rpc(request.uri().path()) {
        return Ok(query(request).remove("username").filter(|name| !name.is_empty()));
    }
    let Some(basic) = header(request, "authorization").and_then(|it| it.strip_prefix("Basic "))
    else {
        return Ok(None);
    };
    let text = STANDARD.decode(basic).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let text =
        text.ok_or_else(|| Problem::invalid("the user in Authorization is not base64 of UTF-8"))?;
    Ok(text.split(':').next().filter(|name| !name.is_empty()).map(str::to_owned))
}

impl Visit {
    fn files(&self) -> Files<'_> {
        self.live.guest.files(self.user.as_deref())
    }

    /// For what the guest was asked.
    async fn ask<T>(&self, step: impl Future<Output = anyhow::Result<T>>) -> Outcome<T> {
        step.await.map_err(|error| self.live.problem(error))
    }

    async fn accounts(&self) -> Outcome<&Accounts> {
        self.ask(self.live.accounts.get_or_try_init(|| Accounts::read(&self.live.guest))).await
    }

    async fn home(&self) -> Outcome<String> {
        Ok(self.accounts().await?.home_of(self.user.as_deref().unwrap_or("root")).to_owned())
    }

    /// An absolute path with no `.` or `..`. A relative one starts at the template's folder, or else,
    /// as `~` does, at the user's home.
    async fn resolve(&self, path: &str) -> Outcome<String> {
        let (start, rest) = match (path.strip_prefix('~'), &self.facts.folder) {
            _ if path.starts_with('/') => (String::new(), path),
            (Some(rest), _) if rest.is_empty() || rest.starts_with('/') => {
                (self.home().await?, rest)
            }
            (_, Some(folder)) if self.user == self.facts.user => (folder.clone(), path),
            _ => (self.home().await?, path),
        };
        Ok(crate::text::clean_path(&start, rest))
    }
}
