//! What a project's sandboxes start from: the operator's templates, and its own builds and snapshots.

use std::sync::Arc;

use anyhow::Result;

use super::body::Request;
use super::database::Project;
use super::entry::Entry;
use super::fleet::Fleet;
use super::problem::{Outcome, Problem};

/// Uploads carry no key. Their paths start so.
pub const UPLOADS: &str = "/template-uploads/";

#[derive(Default)]
pub struct Templates {}

/// Clears up after the last daemon.
pub fn recover(_fleet: &Arc<Fleet>) -> Result<()> {
    Ok(())
}

/// `route` is without its version, and starts with `templates` or `snapshots`.
pub async fn answer(
    _fleet: Arc<Fleet>,
    _project: Project,
    route: &[&str],
    _request: Request,
) -> Outcome {
    Err(Problem::unsupported(format!("the {} API", route[0])))
}

pub async fn snapshot(
    _fleet: Arc<Fleet>,
    _project: Project,
    _entry: Arc<Entry>,
    _request: Request,
) -> Outcome {
    Err(Problem::unsupported("a sandbox's snapshots"))
}

pub async fn upload(_fleet: &Arc<Fleet>, _request: Request) -> Outcome {
    Err(Problem::unsupported("the templates API"))
}
