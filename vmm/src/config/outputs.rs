//! The configuration of the VMM's outputs: the log, the metrics and the serial console.

use std::collections::BTreeMap;
use std::path::PathBuf;

use log::LevelFilter;
use serde::Deserialize;

use super::{TokenBucket, keywords, or_default};

keywords! {
    /// The least severe kind of message that is logged.
    Level {
        Off = "Off", Error = "Error", Warning = "Warning" | "Warn", Info = "Info",
        Debug = "Debug", Trace = "Trace",
    }
}

impl From<Level> for LevelFilter {
    fn from(level: Level) -> Self {
        match level {
            Level::Off => Self::Off,
            Level::Error => Self::Error,
            Level::Warning => Self::Warn,
            Level::Info => Self::Info,
            Level::Debug => Self::Debug,
            Level::Trace => Self::Trace,
        }
    }
}

/// The body of `PUT /logger`. A field that is absent keeps its earlier value.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Logger {
    pub log_path: Option<PathBuf>,
    pub level: Option<Level>,
    pub show_level: Option<bool>,
    pub show_log_origin: Option<bool>,
    pub module: Option<String>,
}

/// The body of `PUT /metrics`.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Metrics {
    pub metrics_path: PathBuf,
    #[serde(default, deserialize_with = "or_default")]
    pub emit_id: bool,
    pub properties: Option<BTreeMap<String, String>>,
}

/// The body of `PUT /serial`.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Serial {
    pub serial_out_path: Option<PathBuf>,
    pub rate_limiter: Option<TokenBucket>,
}
