//! What both directions of `bellglass cp` know of the files that they copy.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use bellglass_audit::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::envd::Envd;

/// As the daemon describes it, from the guest's words.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    pub name: String,
    pub path: String,
    pub r#type: String,
    pub size: String,
    pub mode: u16,
    /// Its first letter is `?` for what is no file, folder or link.
    pub permissions: String,
    pub modified_time: Timestamp,
    pub symlink_target: Option<String>,
}

impl Described {
    pub fn at(envd: &Envd, path: &str) -> Result<Self> {
        let answer = envd.call("filesystem.Filesystem/Stat", &json!({ "path": path }))?;
        Ok(Self::deserialize(&answer["entry"])?)
    }

    pub fn leads_to_folder(&self) -> bool {
        self.r#type == "FILE_TYPE_DIRECTORY"
    }
}

/// What a copy is called inside a folder. `.`, `..` and `~` have no name, so their contents go there.
pub fn name_of(source: &Path) -> Option<&OsStr> {
    let is_contents = source.to_string_lossy().trim_end_matches('/').ends_with("/.");
    source.file_name().filter(|_| !is_contents && source != Path::new("~"))
}
