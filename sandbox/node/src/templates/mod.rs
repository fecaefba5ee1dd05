//! What a project's sandboxes start from: the operator's templates, and its own builds and snapshots.
//!
//! ```text
//! builds → recipe → runner → the store of templates     under names that `catalog` keeps from tenants
//!        → uploads
//! snapshots → a folder for each
//! ```
//!
//! The database says what a project has. Files are written before it does and removed after, so a
//! crash can only leave files that nothing names, which the next daemon sets aside.

mod builds;
mod catalog;
mod recipe;
mod runner;
mod snapshots;
mod transcript;
mod uploads;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use bellglass_core::limits::{CPUS, MEMORY_MIB};
use percent_encoding::percent_decode_str;
use serde_json::Value;

pub use self::catalog::{
    Found, find, folder_of, is_projects, note_start, remove_project, usual_process,
};
pub use self::snapshots::snapshot;
pub use self::uploads::upload;
use super::body::Request;
use super::database::Project;
use super::database::templates::{Status, TemplateRecord};
use super::error::{ApiError, ApiResult};
use super::node::Node;
use super::paging;

/// Uploads carry no key. Their paths start so.
pub const UPLOADS: &str = "/template-uploads/";

#[derive(Default)]
pub struct Templates {
    running: runner::Running,
    uploads: uploads::Uploads,
}

/// Clears up after the last daemon.
pub fn recover(node: &Arc<Node>) -> Result<()> {
    for build in node.database.unfinished_builds()? {
        let status = Status::Failed { message: runner::STOPPED.to_owned(), step: None };
        node.database.advance_build(&build, status, &[])?;
    }
    tokio::spawn(uploads::expire(Arc::downgrade(node)));
    catalog::sweep(&node.installation, &node.database)
}

/// `route` is without its version, and starts with `templates` or `snapshots`.
pub async fn answer(
    node: Arc<Node>,
    project: Project,
    route: &[&str],
    request: Request,
) -> ApiResult {
    let decoded = Vec::from_iter(route.iter().map(|it| percent_decode_str(it).decode_utf8_lossy()));
    let (route, method) =
        (Vec::from_iter(decoded.iter().map(|it| &**it)), request.method().clone());
    let own = |name| catalog::own(&node, &project, name);
    match (method.as_str(), &route[..]) {
        ("GET", ["snapshots"]) => snapshots::list(&node, &project, &request),
        ("GET", ["templates"]) => catalog::list(&node, &project, &request),
        ("POST", ["templates"]) => builds::announce(&node, &project, request).await,
        ("GET", ["templates", "aliases", name]) => catalog::exists(&node, &project, name),
        ("POST" | "DELETE", ["templates", "tags"]) | (_, ["templates", _, "tags", ..]) => {
            Err(ApiError::unsupported("a template's tags"))
        }
        ("DELETE", ["templates", name]) => catalog::delete(&node, &project, name).await,
        ("GET", ["templates", name, "files", hash]) => {
            uploads::offer(&node, &own(name)?, hash, &request)
        }
        ("POST", ["templates", name, "builds", build]) => {
            builds::start(&node, &project, &own(name)?, build, request).await
        }
        ("GET", ["templates", name, "builds", build, "status"]) => {
            builds::status(&node, &own(name)?, build, &request)
        }
        ("GET", ["templates", _]) => {
            Err(ApiError::unsupported("a template's info; list the templates"))
        }
        ("GET", ["templates", _, "builds"]) => {
            Err(ApiError::unsupported("listing a template's builds"))
        }
        _ => Err(ApiError::unsupported(format!("{method} /{}", route.join("/")))),
    }
}

pub fn check_shape(project: &Project, cpus: Option<u8>, memory_mib: Option<u32>) -> ApiResult<()> {
    let (least, most) = (*MEMORY_MIB.start(), project.max_memory_mib.min(*MEMORY_MIB.end()));
    if cpus.is_none_or(|it| CPUS.contains(&it))
        && memory_mib.is_none_or(|it| (least..=most).contains(&it))
    {
        return Ok(());
    }
    Err(ApiError::invalid(format!(
        "cpuCount must be from 1 to {}, and memoryMB from {least} to {most}",
        CPUS.end()
    )))
}

/// The part of `all` that the query asks for, the newest first.
fn page(
    all: impl Iterator<Item = TemplateRecord>,
    mut query: BTreeMap<String, String>,
    describe: impl Fn(&TemplateRecord) -> Result<Value>,
) -> ApiResult {
    let (last, limit) = (query.remove("nextToken"), paging::limit_of(query)?);
    // A place in the order, which stays one when its holding has gone.
    let placed = all.map(|it| (format!("{:020}{}", it.created_at.0, it.id), it));
    let mut found =
        Vec::from_iter(placed.filter(|(at, _)| last.as_ref().is_none_or(|last| at < last)));
    found.sort_by(|(a, _), (b, _)| b.cmp(a));
    paging::page(&found, limit, describe)
}
