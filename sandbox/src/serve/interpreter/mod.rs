//! `run_code`: the routes of the interpreter's port.

use super::body::Request;
use super::problem::{Outcome, Problem};
use super::visit::Visit;

pub const PORT: u16 = 49999;

pub async fn answer(_visit: Visit, _request: Request) -> Outcome {
    Err(Problem::unsupported("run_code"))
}
