//! The calls of `filesystem.Filesystem`, but for watches.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use bellglass_audit::Timestamp;
use bellglass_core::text::clean_path;
use bellglass_protocol::{Attributes, Entry, Failure, FailureKind, Kind};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::coop::consume_budget;

use bellglass_http::body::{Request, json_array};
use bellglass_http::{ApiError, ApiResult, Ticket};
use bellglass_node::{ServiceError, Session};

use super::connect::{read_unary, unary};
use super::watch;

/// A listing is one message, of which a guest must not choose the size.
const LONGEST_LISTING: usize = 16 << 20;

/// A listing up to this long needs no memory reserved for it.
const SHORT_LISTING: usize = 256 << 10;

/// The most levels that a listing goes down. A greater depth may be asked of a tree that has fewer.
const MAX_DEPTH: u32 = 128;

/// About what an entry takes beside its path.
const ENTRY_COST: usize = 384;

const FOLDER: &str = "FILE_TYPE_DIRECTORY";
const FILE: &str = "FILE_TYPE_FILE";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

/// Answers a call of `filesystem.Filesystem`.
pub async fn answer(session: Session, call: &str, request: Request) -> ApiResult {
    if !["Stat", "ListDir", "MakeDir", "Move", "Remove"].contains(&call) {
        return watch::answer(session, call, request).await;
    }
    let ticket = Ticket::of(&request)?;
    let Call { path: given, destination, depth } = read_unary(request).await?;
    // An empty path would be the user's whole folder.
    if ["Move", "Remove"].contains(&call)
        && (given.is_empty() || (call == "Move" && destination.is_empty()))
    {
        return Err(ApiError::invalid("a path is empty"));
    }
    let (mut path, files) = (session.resolve(&given).await?, session.files());
    match call {
        "ListDir" => return list(&session, &ticket, path, depth).await,
        "Remove" => {
            return match session.ask(files.remove(path.as_bytes(), true)).await {
                Ok(()) | Err(ServiceError::NotFound(_)) => Ok(unary(&json!({}))),
                Err(error) => Err(error.into()),
            };
        }
        "MakeDir" => match leads_to(&session, &path).await {
            Some(FOLDER) => {
                return Err(ApiError::new(StatusCode::CONFLICT, format!("{path} exists already")));
            }
            Some(_) => {
                return Err(ApiError::invalid(format!(
                    "{path} is, or is below, something other than a folder"
                )));
            }
            None => session.ask(files.make_folder(path.as_bytes())).await?,
        },
        "Move" => {
            let to = session.resolve(&destination).await?;
            session.ask(files.rename(path.as_bytes(), to.as_bytes())).await?;
            path = to;
        }
        _ => {}
    }
    let entry = files.stat(path.as_bytes()).await.map_err(|error| match is_wrong_type(&error) {
        true => ApiError::not_found(format!("{path} leads through a file")),
        false => session.live.classify(error).into(),
    })?;
    Ok(unary(&json!({ "entry": describe(&session, &entry, &path).await? })))
}

/// Lists a folder down to `depth`. Links below `path` are not followed.
async fn list(session: &Session, ticket: &Ticket, path: String, depth: u32) -> ApiResult {
    let _turn = session.live.listings.acquire().await;
    let mut folders = VecDeque::from([(path, 1)]);
    let (mut found, mut len, mut memory) = (BTreeMap::new(), 0, None);
    while let Some((folder, level)) = folders.pop_front() {
        if level > MAX_DEPTH {
            return Err(ApiError::invalid(format!(
                "a listing may be at most {MAX_DEPTH} levels deep; ask for less depth"
            )));
        }
        let mut entries = session.ask(session.files().list(folder.as_bytes())).await?;
        // All of them first: on an emulated host, a connection that is not read holds up the others.
        let mut all = Vec::new();
        while let Some(entry) = session.ask(entries.next()).await? {
            len += ENTRY_COST
                + folder.len()
                + entry.name.len()
                + target_of(&entry).map_or(0, |it| it.len());
            if len > LONGEST_LISTING {
                return Err(ApiError::invalid(format!(
                    "the listing is over {LONGEST_LISTING} bytes; ask for less depth"
                )));
            }
            if len > SHORT_LISTING && memory.is_none() {
                memory = Some(ticket.reserve_answer(LONGEST_LISTING).await?);
            }
            all.push(Entry {
                attributes: Attributes { xattrs: Vec::new(), ..entry.attributes },
                ..entry
            });
        }
        for entry in all {
            let path = clean_path(&folder, &String::from_utf8_lossy(&entry.name));
            // A name that is not UTF-8 cannot be asked for again.
            if entry.kind == Kind::Folder && level < depth && str::from_utf8(&entry.name).is_ok() {
                folders.push_back((path.clone(), level + 1));
            }
            let described = describe(session, &entry, &path).await?;
            // NUL sorts first, so each folder is followed by all that is in it. The number keeps apart
            // two names that differ only in bytes that are not UTF-8.
            found.insert((path.replace('/', "\0"), found.len()), described.to_string());
            consume_budget().await;
        }
    }
    Ok(json_array(r#"{"entries":"#, found.into_values(), "}"))
}

/// Returns the type of what is at the end of any links, if anything is.
async fn leads_to(session: &Session, path: &str) -> Option<&'static str> {
    match session.files().stat(format!("{path}/.").as_bytes()).await {
        Ok(_) => Some(FOLDER),
        Err(error) => is_wrong_type(&error).then_some(FILE),
    }
}

fn is_wrong_type(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<Failure>()
        .is_some_and(|failure| failure.kind == FailureKind::WrongFileType)
}

fn target_of(entry: &Entry) -> Option<Cow<'_, str>> {
    if let Kind::Symlink { target } = &entry.kind {
        Some(String::from_utf8_lossy(target))
    } else {
        None
    }
}

async fn describe(session: &Session, entry: &Entry, path: &str) -> ApiResult<Value> {
    let (accounts, attributes, target) =
        (session.accounts().await?, &entry.attributes, target_of(entry));
    let (kind, letter, size) = match &entry.kind {
        Kind::Folder => (FOLDER, 'd', 0),
        Kind::Symlink { target } => {
            (leads_to(session, path).await.unwrap_or("FILE_TYPE_SYMLINK"), 'L', target.len() as u64)
        }
        Kind::File { size } => (FILE, '-', *size),
        _ => (FILE, '?', 0),
    };
    let rights = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(it, bit)| if attributes.mode >> bit & 1 == 1 { it } else { '-' });
    let ((owner, group), (seconds, nanos)) =
        (accounts.owner(attributes.uid, attributes.gid), attributes.modified);
    let modified = u64::try_from(seconds)
        .unwrap_or(0)
        .saturating_mul(1_000_000_000)
        .saturating_add(nanos.into());
    Ok(json!({
        "name": path.rsplit('/').next(),
        "type": kind,
        "path": path,
        "size": size.min(i64::MAX.unsigned_abs()).to_string(),
        "mode": attributes.mode & 0o777,
        "permissions": String::from_iter([letter].into_iter().chain(rights)),
        "owner": owner,
        "group": group,
        "modifiedTime": Timestamp(modified),
        "isSymlink": target.is_some(),
        "symlinkTarget": target,
    }))
}
