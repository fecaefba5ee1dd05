//! The calls of `filesystem.Filesystem`, but for watches.

use std::collections::VecDeque;

use bellglass_audit::Timestamp;
use bellglass_protocol::{Entry, Kind};
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{read_unary, unary};
use super::{Accounts, Visit, watch};
use crate::serve::body::Request;
use crate::serve::problem::{Outcome, Problem};
use crate::text::clean_path;

/// A listing is one message, of which a guest must not choose the size.
const LONGEST_LISTING: usize = 32 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Call {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

pub async fn answer(visit: Visit, call: &str, request: Request) -> Outcome {
    if !["Stat", "ListDir", "MakeDir", "Move", "Remove"].contains(&call) {
        return watch::answer(visit, call, request).await;
    }
    let Call { path: given, destination, depth } = read_unary(request).await?;
    // An empty path would be the user's whole folder.
    if ["Move", "Remove"].contains(&call)
        && (given.is_empty() || (call == "Move" && destination.is_empty()))
    {
        return Err(Problem::invalid("a path is empty"));
    }
    let (mut path, files) = (visit.resolve(&given).await?, visit.files());
    match call {
        "ListDir" => return Ok(unary(&json!({ "entries": list(&visit, path, depth).await? }))),
        "Remove" => {
            return match visit.ask(files.remove(path.as_bytes(), true)).await {
                Err(problem) if problem.status != StatusCode::NOT_FOUND => Err(problem),
                _ => Ok(unary(&json!({}))),
            };
        }
        "MakeDir" => match visit.ask(files.stat(path.as_bytes())).await.map(|entry| entry.kind) {
            Ok(Kind::Folder) => {
                return Err(Problem::new(StatusCode::CONFLICT, format!("{path} exists already")));
            }
            Ok(_) => return Err(Problem::invalid(format!("{path} exists, and is not a folder"))),
            Err(_) => visit.ask(files.make_folder(path.as_bytes())).await?,
        },
        "Move" => {
            let to = visit.resolve(&destination).await?;
            visit.ask(files.rename(path.as_bytes(), to.as_bytes())).await?;
            path = to;
        }
        _ => {}
    }
    let entry = visit.ask(files.stat(path.as_bytes())).await?;
    Ok(unary(&json!({ "entry": describe(&entry, &path, visit.accounts().await?) })))
}

/// Links below `path` are not followed.
async fn list(visit: &Visit, path: String, depth: u32) -> Outcome<Vec<Value>> {
    let (accounts, mut folders) = (visit.accounts().await?, VecDeque::from([(path, 1)]));
    let (mut found, mut len) = (Vec::new(), 0);
    while let Some((folder, level)) = folders.pop_front() {
        let mut entries = visit.ask(visit.files().list(folder.as_bytes())).await?;
        while let Some(entry) = visit.ask(entries.next()).await? {
            let path = clean_path(&folder, &String::from_utf8_lossy(&entry.name));
            // A name that is not UTF-8 cannot be asked for again.
            if entry.kind == Kind::Folder && level < depth && str::from_utf8(&entry.name).is_ok() {
                folders.push_back((path.clone(), level + 1));
            }
            let described = describe(&entry, &path, accounts);
            len += described.to_string().len();
            if len > LONGEST_LISTING {
                return Err(Problem::invalid(format!(
                    "the listing is over {LONGEST_LISTING} bytes; ask for less depth"
                )));
            }
            found.push((path, described));
        }
    }
    found.sort_by(|(a, _), (b, _)| a.split('/').cmp(b.split('/')));
    Ok(found.into_iter().map(|(_, described)| described).collect())
}

fn describe(Entry { kind, attributes, .. }: &Entry, path: &str, accounts: &Accounts) -> Value {
    let (name, letter, size, target) = match kind {
        Kind::Folder => ("DIRECTORY", 'd', 0, None),
        Kind::Symlink { target } => {
            ("SYMLINK", 'L', target.len() as u64, Some(String::from_utf8_lossy(target)))
        }
        Kind::File { size } => ("FILE", '-', *size, None),
        _ => ("FILE", '?', 0, None),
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
    json!({
        "name": path.rsplit('/').next(),
        "type": format!("FILE_TYPE_{name}"),
        "path": path,
        "size": size.min(i64::MAX.unsigned_abs()).to_string(),
        "mode": attributes.mode & 0o777,
        "permissions": String::from_iter([letter].into_iter().chain(rights)),
        "owner": owner,
        "group": group,
        "modifiedTime": Timestamp(modified),
        "isSymlink": target.is_some(),
        "symlinkTarget": target,
    })
}
