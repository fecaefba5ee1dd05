//! Taking and loading snapshots.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Invalid, keywords, or_default};

keywords! {
    #[derive(Default)]
    SnapshotType { #[default] Full = "Full", Diff = "Diff" }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotCreate {
    pub snapshot_path: PathBuf,
    pub mem_file_path: PathBuf,
    #[serde(default, deserialize_with = "or_default")]
    pub snapshot_type: SnapshotType,
    /// On unless it is turned off.
    pub sync_snapshot_files: Option<bool>,
}

keywords! {
    BackendType { File = "File", Uffd = "Uffd" }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    pub backend_type: BackendType,
    pub backend_path: PathBuf,
}

keywords! {
    #[derive(Default)]
    PagesOnLoad { #[default] Snapshot = "Snapshot", None = "None", Transparent = "Transparent", Explicit = "2M" }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotLoad {
    pub snapshot_path: PathBuf,
    pub mem_backend: Option<MemoryBackend>,
    /// The older way to name a `File` back end.
    pub mem_file_path: Option<PathBuf>,
    #[serde(default, deserialize_with = "or_default")]
    pub resume_vm: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub track_dirty_pages: bool,
    /// The older name of `track_dirty_pages`.
    #[serde(default, deserialize_with = "or_default")]
    pub enable_diff_snapshots: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub clock_realtime: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub huge_pages: PagesOnLoad,
    #[serde(default, deserialize_with = "or_default")]
    pub network_overrides: Vec<NicOverride>,
    #[serde(default, deserialize_with = "or_default")]
    pub drive_overrides: Vec<DriveOverride>,
    pub vsock_override: Option<VsockOverride>,
    /// Offsets and lengths in the memory file.
    #[serde(default, deserialize_with = "or_default")]
    pub prefault: Vec<(u64, u64)>,
}

impl SnapshotLoad {
    pub fn memory(&self) -> Result<(BackendType, &Path), Invalid> {
        match (&self.mem_backend, &self.mem_file_path) {
            (Some(backend), None) => Ok((backend.backend_type, &backend.backend_path)),
            (None, Some(path)) => Ok((BackendType::File, path)),
            _ => Err(Invalid("give exactly one of mem_backend and mem_file_path".into())),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NicOverride {
    pub iface_id: String,
    pub host_dev_name: Option<String>,
    pub uds_path: Option<PathBuf>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveOverride {
    pub drive_id: String,
    pub path_on_host: PathBuf,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VsockOverride {
    pub uds_path: PathBuf,
}
