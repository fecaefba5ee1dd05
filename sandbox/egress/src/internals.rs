//! Exposes private items to the fuzz targets in `fuzz/`. Only the `fuzzing` feature builds this
//! module.

pub use bellglass_secrets::forms;
use bellglass_secrets::{Redactor, StreamScrubber, Value};

pub use crate::connection::Connection;
pub use crate::dns::message as dns;
pub use crate::http::serve as serve_http;
pub use crate::http::websocket::Scrubber;
pub use crate::sniff::{FirstLine, Opening, Version, sniff};
pub use crate::stack::{packet, tcp, wire};
pub use crate::state::EgressState;
pub use crate::testing;

/// Returns a redactor that hides `patterns` and `values`. With `is_given`, its guest has those
/// values.
pub fn redactor(patterns: &[String], values: &[&[u8]], is_given: bool) -> Redactor {
    let redactor = Redactor::new(patterns).expect("the patterns are valid");
    let values = Vec::from_iter(values.iter().map(|value| Value::named("TEST", *value)));
    for value in &values {
        redactor.learn(value);
    }
    if is_given {
        redactor.note_given(&values);
    }
    redactor
}

/// Begins to scrub a stream with `redactor`.
pub fn scrubbing(redactor: &Redactor) -> StreamScrubber {
    redactor.scrubbing()
}
