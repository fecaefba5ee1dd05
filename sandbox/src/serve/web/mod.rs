//! The web page, at `/ui`.

use std::sync::Arc;

use super::body::Request;
use super::fleet::Fleet;
use super::problem::{Outcome, Problem};

#[derive(Default)]
pub struct Web {}

pub async fn answer(_fleet: &Arc<Fleet>, _request: Request) -> Outcome {
    Err(Problem::unsupported("a web page"))
}
