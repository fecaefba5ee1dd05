//! Describes a guest's file, for both directions of `bellglass cp`.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use bellglass_audit::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::envd::Envd;

/// A file as the daemon describes it. The values come from the guest, and may be hostile.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GuestEntry {
    pub name: String,
    pub path: String,
    pub r#type: String,
    pub size: String,
    pub mode: u16,
    /// The mode as text. The first letter is `?` for anything but a file, a folder or a link.
    pub permissions: String,
    pub modified_time: Timestamp,
    pub symlink_target: Option<String>,
}

impl GuestEntry {
    /// Asks the daemon to describe the guest's file at `path`.
    pub fn at(envd: &Envd, path: &str) -> Result<Self> {
        let answer = envd.call("filesystem.Filesystem/Stat", &json!({ "path": path }))?;
        Ok(Self::deserialize(&answer["entry"])?)
    }

    /// Returns whether the entry is a folder, or a link to one.
    pub fn leads_to_folder(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }
}

/// Returns the name that a copy gets inside a folder. `.`, `..` and `~` have no name, so their
/// contents go there.
pub fn name_of(source: &Path) -> Option<&OsStr> {
    let is_contents = source.to_string_lossy().trim_end_matches('/').ends_with("/.");
    source.file_name().filter(|_| !is_contents && source != Path::new("~"))
}
