//! A project's own secrets.

use crate::serve::body::Request;
use crate::serve::database::Project;
use crate::serve::fleet::Fleet;
use crate::serve::problem::{Outcome, Problem};

/// `route` is what follows `/secrets`.
pub async fn answer(
    _fleet: &Fleet,
    _project: &Project,
    _route: &[&str],
    _request: Request,
) -> Outcome {
    Err(Problem::unsupported("the secrets API"))
}
