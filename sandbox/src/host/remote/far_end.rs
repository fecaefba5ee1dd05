//! `bellglass tunnel`: the half of a [`RemoteVm`](super::RemoteVm) that runs on the emulated host.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Error, Result};
use rustix::fs::syncfs;
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_remount, unmount};
use serde::{Deserialize, Serialize};

use crate::host::INSIDE;
use crate::host::tunnel::{self, Answer, Question};
use crate::refresh::Persona;
use crate::snapshot::{Record, Recorder, Snapshot, Traits};
use crate::template::{Name, Settings, Template};
use crate::vm::{Boot, Vm};
use crate::{Installation, SandboxConfig};

const IMAGE_DRIVE: &str = "/dev/vdb";
const RECORDING_DRIVE: &str = "/dev/vdc";
const STORE_DRIVE: &str = "/dev/vdd";

const RECORDING_FOLDER: &str = "/recording";
const STORE_FOLDER: &str = "/snapshot";

// Among the emulated host's files.
pub const BLANK_DISK: &str = "blank-disk";
pub const ORDER: &str = "order.json";

/// What the far end is to start.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub traits: Traits,
    pub jailed: bool,
    pub way: Way,
}

#[derive(Serialize, Deserialize)]
pub enum Way {
    Boot(Name, Settings),
    /// Fills the store with the template's snapshot, and restores that.
    TakeSnapshot(Name, Settings),
    Restore(Persona),
}

/// Returns only why the sandbox has ended.
pub async fn serve(installation: &Installation) -> Result<Error> {
    let order =
        fs::read(Path::new(INSIDE.files).join(ORDER)).context("this is not an emulated host")?;
    // The jailed VMM opens it as another user.
    fs::set_permissions(IMAGE_DRIVE, Permissions::from_mode(0o444))?;
    let vm = start(installation, serde_json::from_slice(&order)?).await?;
    tunnel::serve(&vm, async |question| answer(&vm, question).await).await
}

async fn start(installation: &Installation, Order { traits, jailed, way }: Order) -> Result<Vm> {
    let (store, is_cold) = (Path::new(STORE_FOLDER), matches!(way, Way::Boot(..)));
    let (name, settings) = match way {
        Way::Boot(name, settings) | Way::TakeSnapshot(name, settings) => (name, settings),
        Way::Restore(persona) => {
            mount_drive(STORE_DRIVE, store, MountFlags::RDONLY)?;
            let snapshot = Snapshot { folder: store, image: IMAGE_DRIVE.into(), traits };
            return Vm::restore(installation, &snapshot, jailed, persona).await;
        }
    };
    let Traits { cpus, memory_mib, limits, .. } = traits;
    let template = Template::borrowed(name, IMAGE_DRIVE.into(), settings);
    let config = SandboxConfig { cpus, memory_mib, jailed, limits, ..SandboxConfig::of(template) };
    let mut boot = Boot::plan(installation, &config)?;
    boot.blank_disk = Some(Path::new(INSIDE.files).join(BLANK_DISK));
    if is_cold {
        return boot.launch().await;
    }
    mount_drive(STORE_DRIVE, store, MountFlags::empty())?;
    boot.take_snapshot(store).await?;
    // That writes everything out. The near end seals the file as soon as we have started.
    mount_remount(store, MountFlags::RDONLY, "")?;
    boot.restore(store).await
}

async fn answer(vm: &Vm, question: Question) -> Result<Answer> {
    match question {
        Question::Ready => return Ok(Answer::Ready(vm.ready)),
        Question::Limits => return vm.limits_reached().await.map(Answer::Limits),
        Question::Record { hold } => vm.record(move |recorder| record(recorder, hold)).await?,
        Question::RunOn => vm.with_recorder(Recorder::run_on).await?,
        Question::Hold => vm.hold().await?,
        Question::Wake => vm.wake().await?,
    }
    Ok(Answer::Done)
}

/// Unmounting also makes this kernel forget the drive's blocks, which the near end then changes.
fn record(recorder: &Recorder, hold: bool) -> Result<()> {
    let folder = Path::new(RECORDING_FOLDER);
    mount_drive(RECORDING_DRIVE, folder, MountFlags::empty())?;
    let recorded = File::open(folder).map_err(Error::from).and_then(|root| {
        if hold { recorder.copy_and_stay(folder) } else { recorder.copy_and_run_on(folder) }?;
        // Unmounting would not tell us that the near end's disk is full.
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
