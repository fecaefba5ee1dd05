//! `bellglass tunnel`: the half of a [`RemoteVm`](super::RemoteVm) that runs on the emulated host.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use bellglass_agent_client::refresh::Identity;
use bellglass_core::{SaveMode, VmSpec};
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{MEMORY, SavedMemory, Snapshot, Snapshotter};
use bellglass_storage::template::{Name, Settings, Template};
use rustix::fs::syncfs;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use serde::{Deserialize, Serialize};

use crate::host::emulated::INSIDE;
use crate::host::tunnel::{self, Request, Response};
use crate::spec::{Resources, SandboxSpec};
use crate::vm::{Boot, BootDisk, Vm};
use crate::vmm_snapshotter::VmmSnapshotter;

const IMAGE_DRIVE: &str = "/dev/vdb";
const RECORDING_DRIVE: &str = "/dev/vdc";
const STORE_DRIVE: &str = "/dev/vdd";
const BASE_DRIVE: &str = "/dev/vde";

const RECORDING_FOLDER: &str = "/recording";
const STORE_FOLDER: &str = "/snapshot";
const BASE_FOLDER: &str = "/base";

/// The name of the packed blank disk, among the emulated host's files.
pub const BLANK_DISK: &str = "blank-disk";
/// The name of the file that has the [`StartRequest`].
pub const START_REQUEST: &str = "order.json";

/// What the server is to start.
#[derive(Serialize, Deserialize)]
pub struct StartRequest {
    pub spec: VmSpec,
    pub jailed: bool,
    pub mode: StartMode,
}

/// How the server starts its VM.
#[derive(Serialize, Deserialize)]
pub enum StartMode {
    Boot(Name, Settings),
    /// Fills the store with the template's snapshot, and restores that.
    TakeSnapshot(Name, Settings),
    /// Starts from the snapshot in the store, or only from its disk.
    Restore(SaveMode, Identity, Stored),
}

/// What the memory in the store is, as in [`SavedMemory`].
#[derive(Serialize, Deserialize)]
pub enum Stored {
    Whole,
    Template,
    /// It is a layer over the memory in another store, which is the next drive.
    Layer,
}

/// Starts the VM and serves the tunnel to it. It returns only why the sandbox has ended.
pub async fn serve(installation: &Installation) -> Result<Error> {
    let request = fs::read(Path::new(INSIDE.files).join(START_REQUEST))
        .context("this is not an emulated host")?;
    // The jailed VMM opens it as another user.
    fs::set_permissions(IMAGE_DRIVE, Permissions::from_mode(0o444))?;
    let vm = start(installation, serde_json::from_slice(&request)?).await?;
    tunnel::serve(&vm, async |request| respond(&vm, request).await).await
}

async fn start(
    installation: &Installation,
    StartRequest { spec, jailed, mode }: StartRequest,
) -> Result<Vm> {
    let (store, is_cold) = (Path::new(STORE_FOLDER), matches!(mode, StartMode::Boot(..)));
    let (name, settings) = match mode {
        StartMode::Boot(name, settings) | StartMode::TakeSnapshot(name, settings) => {
            (name, settings)
        }
        StartMode::Restore(mode, identity, stored) => {
            mount_drive(STORE_DRIVE, store, MountFlags::RDONLY)?;
            let memory = match stored {
                Stored::Whole => SavedMemory::Whole,
                Stored::Template => SavedMemory::Template,
                Stored::Layer => {
                    mount_drive(BASE_DRIVE, Path::new(BASE_FOLDER), MountFlags::RDONLY)?;
                    SavedMemory::LayerOver(Path::new(BASE_FOLDER).join(MEMORY))
                }
            };
            let snapshot = Snapshot { folder: store, image: IMAGE_DRIVE.into(), memory, spec };
            return Vm::restore(installation, &snapshot, jailed, mode, identity).await;
        }
    };
    let VmSpec { cpus, memory_mib, limits, .. } = spec;
    let template = Template::borrowed(name, IMAGE_DRIVE.into(), settings);
    let resources = Resources { cpus: Some(cpus), memory_mib: Some(memory_mib), limits };
    let spec = SandboxSpec::new(template, resources, Arc::default());
    let mut boot = Boot::plan(installation, &spec, jailed)?;
    boot.disk = BootDisk::Packed(Path::new(INSIDE.files).join(BLANK_DISK));
    if is_cold {
        return boot.launch().await;
    }
    mount_drive(STORE_DRIVE, store, MountFlags::empty())?;
    boot.take_snapshot(store).await?;
    // That writes everything out. The client seals the file as soon as we have started.
    mount_remount(store, MountFlags::RDONLY, "")?;
    boot.restore(store).await
}

async fn respond(vm: &Vm, request: Request) -> Result<Response> {
    match request {
        Request::Ready => return Ok(Response::Ready(vm.ready)),
        Request::Limits => return vm.limits_reached().await.map(Response::Limits),
        Request::Snapshot { hold, mode } => {
            vm.run_snapshot_job(move |snapshotter| record(snapshotter, mode, hold)).await?
        }
        Request::Resume => vm.with_snapshotter(VmmSnapshotter::resume_vcpus).await?,
        Request::Pause => vm.pause_vcpus().await?,
        Request::Wake => vm.wake().await?,
    }
    Ok(Response::Done)
}

/// Unmounting also makes this kernel forget the drive's blocks, which the client then changes.
fn record(snapshotter: &VmmSnapshotter, mode: SaveMode, hold: bool) -> Result<()> {
    let folder = Path::new(RECORDING_FOLDER);
    mount_drive(RECORDING_DRIVE, folder, MountFlags::empty())?;
    let recorded = File::open(folder).map_err(Error::from).and_then(|root| {
        if hold {
            snapshotter.snapshot_and_stay_paused(folder, mode)
        } else {
            snapshotter.snapshot_and_resume(folder, mode)
        }?;
        // Unmounting would not tell us that the client's disk is full.
        syncfs(root).context("cannot write the snapshot under BELLGLASS_HOME")
    });
    recorded
        .and(unmount(folder, UnmountFlags::empty()).context("cannot unmount the snapshot's disk"))
}

fn mount_drive(drive: &str, folder: &Path, flags: MountFlags) -> Result<()> {
    fs::create_dir_all(folder)?;
    mount(drive, folder, "ext4", flags, c"noinit_itable")
        .context("cannot mount the snapshot's disk")
}
