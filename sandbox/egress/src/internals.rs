//! What the fuzz targets reach into.

pub use crate::connection::Connection;
pub use crate::dns::message as dns;
pub use crate::gate::Gate;
pub use crate::http::{Scrubber, Version, serve as serve_http};
pub use crate::redact::forms;
pub use crate::sniff::{FirstLine, Opening, sniff};
pub use crate::stack::{packet, tcp, wire};
use crate::{Redacting, Redactor, Value};

pub mod testing {
    pub use crate::testing::*;
}

pub fn redactor(patterns: &[String], values: &[&[u8]], is_given: bool) -> Redactor {
    let redactor = Redactor::new(patterns).expect("the patterns are valid");
    let values = Vec::from_iter(values.iter().map(|value| Value::new(*value)));
    values.iter().for_each(|value| redactor.learn(value));
    if is_given {
        redactor.note_given(&values);
    }
    redactor
}

pub fn scrubbing(redactor: &Redactor) -> Redacting {
    redactor.scrubbing()
}
