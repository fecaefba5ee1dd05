//! Defines a record, which is one line of a log.

use serde::{Deserialize, Serialize};

use crate::{Event, Observer, Timestamp};

/// The version of the log's format.
pub const FORMAT: u32 = 1;

/// An event, with its place in the log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The record's number. Numbers start at 1 and have no gaps.
    pub seq: u64,
    /// When the host wrote the record.
    pub time: Timestamp,
    pub by: Observer,
    #[serde(flatten)]
    pub event: Event,
}
