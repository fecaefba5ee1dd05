//! Classifies hyper's errors, for both versions of HTTP.

use std::{error, io, iter};

use crate::stop::Stop;

/// The first of an error's causes that has this type.
pub fn cause<T: error::Error + 'static>(error: &hyper::Error) -> Option<&T> {
    let mut causes = iter::successors(error::Error::source(error), |&cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref())
}

/// Clients often leave with a reset, or without waiting for our last words.
pub fn is_hang_up(error: &hyper::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    cause::<io::Error>(error).is_some_and(|it| matches!(it.kind(), ConnectionReset | BrokenPipe))
}

pub fn failure(error: hyper::Error) -> Stop {
    Stop::Failed(format!("{:#}", anyhow::Error::new(error)))
}
