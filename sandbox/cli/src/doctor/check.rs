//! Defines the result of one check of `bellglass doctor`.

use serde::Serialize;

/// What a check found. A bad finding comes with its fix.
pub type Finding = Result<String, (String, &'static str)>;

/// One row of the report. The fields' names are keys of `--json`.
#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub ok: bool,
    /// Whether `run` needs this check to pass, on the host that it would use.
    pub required: bool,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    /// Makes a required check from what was found, and from the fix if that is bad.
    pub fn new(name: &'static str, outcome: Result<String, (String, &str)>) -> Self {
        let (detail, fix) = match outcome {
            Ok(detail) => (detail, None),
            Err((detail, fix)) => (detail, Some(fix.to_owned())),
        };
        Self { name, ok: fix.is_none(), required: true, detail, fix }
    }
}
