//! What the fuzz targets reach into.

pub use bellglass_secrets::forms;
use bellglass_secrets::{Redacting, Redactor, Value};

pub use crate::connection::Connection;
pub use crate::dns::message as dns;
pub use crate::http::serve as serve_http;
pub use crate::http::websocket::Scrubber;
pub use crate::sniff::{FirstLine, Opening, Version, sniff};
pub use crate::stack::{packet, tcp, wire};
pub use crate::state::Gate;
pub use crate::testing;

pub fn redactor(patterns: &[String], values: &[&[u8]], is_given: bool) -> Redactor {
    let redactor = Redactor::new(patterns).expect("the patterns are valid");
    let values = Vec::from_iter(values.iter().map(|value| Value::named("TEST", *value)));
    values.iter().for_each(|value| redactor.learn(value));
    if is_given {
        redactor.note_given(&values);
    }
    redactor
}

pub fn scrubbing(redactor: &Redactor) -> Redacting {
    redactor.scrubbing()
}
