//! An event, with its place in the log.

use serde::{Deserialize, Serialize};

use crate::{Event, Timestamp};

/// The version of the log's format.
pub const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// From 1, with no gaps.
    pub seq: u64,
    /// When the host wrote it.
    pub time: Timestamp,
    pub by: Observer,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Observer {
    Host,
    /// Root in the guest could have forged it.
    Guest,
}
