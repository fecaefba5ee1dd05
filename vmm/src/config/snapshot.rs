//! The bodies of the requests that create and load snapshots.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Invalid, keywords, or_default};

keywords! {
    /// Whether a snapshot holds all of the guest's memory, the pages changed since the last snapshot,
    /// or those that differ from the memory file that the guest was restored from.
    #[derive(Default)]
    SnapshotType { #[default] Full = "Full", Diff = "Diff", Layer = "Layer" }
}

/// The body of `PUT /snapshot/create`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnapshotCreate {
    pub snapshot_path: PathBuf,
    pub mem_file_path: PathBuf,
    #[serde(default, deserialize_with = "or_default")]
    pub snapshot_type: SnapshotType,
    /// Whether the snapshot and the drives are synced to storage. The default is true.
    pub sync_snapshot_files: Option<bool>,
}

keywords! {
    /// Whether a restored guest's memory is a mapped file, or is served through userfaultfd.
    BackendType { File = "File", Uffd = "Uffd" }
}

/// The source of a restored guest's memory: a file, or the socket of a page fault handler.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    pub backend_type: BackendType,
    pub backend_path: PathBuf,
}

keywords! {
    /// The kind of huge pages for a restored guest. `Snapshot` keeps the kind that was saved.
    #[derive(Default)]
    PagesOnLoad { #[default] Snapshot = "Snapshot", None = "None", Transparent = "Transparent", Explicit = "2M" }
}

/// The body of `PUT /snapshot/load`.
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
    /// Whether the guest's clock moves on by the time since the snapshot was taken.
    #[serde(default, deserialize_with = "or_default")]
    pub clock_realtime: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub huge_pages: PagesOnLoad,
    #[serde(default, deserialize_with = "or_default")]
    pub network_overrides: Vec<NicOverride>,
    #[serde(default, deserialize_with = "or_default")]
    pub drive_overrides: Vec<DriveOverride>,
    pub vsock_override: Option<VsockOverride>,
    /// The spans to populate before the guest runs, as offsets and lengths in the memory file.
    #[serde(default, deserialize_with = "or_default")]
    pub prefault: Vec<(u64, u64)>,
    /// The spans that the guest will only read, which KVM maps before it runs.
    #[serde(default, deserialize_with = "or_default")]
    pub premap: Vec<(u64, u64)>,
    /// The memory layer to lay over the memory file.
    pub layer_path: Option<PathBuf>,
}

impl SnapshotLoad {
    /// Returns the memory back end and its path, from whichever of the two fields names them.
    pub fn memory(&self) -> Result<(BackendType, &Path), Invalid> {
        match (&self.mem_backend, &self.mem_file_path) {
            (Some(MemoryBackend { backend_type: BackendType::Uffd, .. }), None)
                if self.layer_path.is_some() =>
            {
                Err(Invalid("layer_path needs the File back end, with the layer's base".into()))
            }
            (Some(backend), None) => Ok((backend.backend_type, &backend.backend_path)),
            (None, Some(path)) => Ok((BackendType::File, path)),
            _ => Err(Invalid("give exactly one of mem_backend and mem_file_path".into())),
        }
    }
}

/// A new host end for one of a snapshot's network interfaces.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NicOverride {
    pub iface_id: String,
    pub host_dev_name: Option<String>,
    pub uds_path: Option<PathBuf>,
}

/// A new file for one of a snapshot's drives.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriveOverride {
    pub drive_id: String,
    pub path_on_host: PathBuf,
}

/// A new socket path for a snapshot's vsock device.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VsockOverride {
    pub uds_path: PathBuf,
}
