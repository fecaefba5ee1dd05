//! A [`Sandbox`](crate::Sandbox) on an emulated host of its own: both halves of starting it.
//!
//! That host sees no folder of this machine's. It gets the template's image as a read-only drive,
//! and the template's snapshot on another, which it may write to only while it makes that snapshot.
//! The policy, the secrets, the network stack and the audit log all stay on this side.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use bellglass_audit::EndReason;
use bellglass_protocol::Exec;
use rustix::mount::{MountFlags, mount, mount_remount};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::emulated::Drive;
use super::tunnel::{self, Socket, Tunnel};
use super::{EmulatedHost, Emulator, INSIDE};
use crate::Size;
use crate::guest::Guest;
use crate::installation::CLI;
use crate::limits::{DEFAULT_DISK_SIZE, Limit, Limits, blank_disk};
use crate::oversight::Overseer;
use crate::run_dir::RunDir;
use crate::setup::{Artifact, Tool};
use crate::snapshot::{STORE, Slot, fingerprint};
use crate::template::{Name, Settings, Template};
use crate::vm::Boot;
use crate::{Installation, SandboxConfig, disk};

/// What the emulated host needs for itself: its kernel, our files, and room to cache its disk.
const HOST_MIB: u32 = 512;

const ANSWER_LIMIT: Duration = Duration::from_secs(60);

// On the emulated host.
const IMAGE_DRIVE: &str = "/dev/vdb";
const STORE_DRIVE: &str = "/dev/vdc";
const STORE_FOLDER: &str = "/snapshot";
const BLANK_DISK: &str = "blank-disk";
const ORDER: &str = "order.json";

/// What the far end is to start.
#[derive(Serialize, Deserialize)]
struct Order {
    name: Name,
    settings: Settings,
    cpus: u8,
    memory_mib: u32,
    jailed: bool,
    limits: Limits,
    way: Way,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Way {
    Boot,
    TakeSnapshot,
    Restore,
}

/// Dropping it ends the emulated host.
pub struct RemoteSandbox {
    vm: RemoteVm,
    pub(crate) overseer: Overseer,
}

impl RemoteSandbox {
    /// As [`Sandbox::start`](crate::Sandbox::start). The snapshots are kept beside the native ones.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let mut overseer = Overseer::for_new(installation, config, true)?;
        let started = RemoteVm::start(installation, config).await;
        let mut vm = started.map_err(|error| overseer.fail(error))?;
        let nic = vm.tunnel.connect(Socket::Nic).await?;
        match overseer.begin(nic, vm.emulator.killer(), &mut vm.guest).await {
            Ok(()) => Ok(Self { vm, overseer }),
            Err(error) => {
                vm.emulator.stop().await;
                Err(overseer.fail(error.context("the sandbox did not start")))
            }
        }
    }

    pub fn guest(&self) -> &Guest {
        &self.vm.guest
    }

    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        self.overseer.oversight().note_limits(self.vm.limits_reached().await)
    }

    /// Fails if the log did.
    pub async fn end(self, reason: EndReason) -> Result<()> {
        let ended = self.overseer.end(reason, self.vm.limits_reached()).await;
        self.vm.emulator.stop().await;
        ended
    }
}

struct RemoteVm {
    emulator: Emulator,
    tunnel: Arc<Tunnel>,
    guest: Guest,
    limits: Limits,
}

impl RemoteVm {
    async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        if config.cold {
            return Self::launch(installation, config, Way::Boot, None).await;
        }
        let host = [installation.cache.require(Artifact::StockKernel)?, Tool::QEMU.require()?];
        let settings = Boot::plan(installation, config)?.fingerprint()?;
        let fingerprint = fingerprint::of(&[&host[0], &host[1]], &settings)?;
        let slot = Slot::find(installation, config, "-emulated", &fingerprint);

        let kept = slot.open();
        if kept.as_ref().is_some_and(|kept| kept.is_intact())
            && let Ok(vm) =
                Self::launch(installation, config, Way::Restore, Some(slot.path())).await
        {
            return Ok(vm);
        }
        let folder = RunDir::create(&installation.home)?;
        let store = File::create_new(folder.path().join(STORE))?;
        disk::format_from(&blank_disk::find(installation, Some(room(config)))?, &store)?;
        let vm = Self::launch(installation, config, Way::TakeSnapshot, Some(folder.path())).await?;
        let folder = spawn_blocking(move || Slot::seal(folder.path()).map(|()| folder)).await??;
        slot.fill(&folder, kept.as_ref()).context("cannot keep the template's snapshot")?;
        Ok(vm)
    }

    async fn launch(
        installation: &Installation,
        config: &SandboxConfig,
        way: Way,
        snapshot: Option<&Path>,
    ) -> Result<Self> {
        let SandboxConfig { ref template, cpus, memory_mib, jailed, limits, .. } = *config;
        let (name, settings) = (template.name().clone(), template.settings.clone());
        let order = Order { name, settings, cpus, memory_mib, jailed, limits, way };
        let image = Drive { path: template.image(&installation.cache)?, writable: false };
        let store = snapshot
            .map(|folder| Drive { path: folder.join(STORE), writable: way == Way::TakeSnapshot });
        let folder = RunDir::create(&installation.home)?;
        fs::write(folder.path().join(ORDER), serde_json::to_vec(&order)?)?;
        let blank_disk = blank_disk::find(installation, limits.disk_size)?;
        let host = EmulatedHost {
            // Its page tables and page descriptors grow with the guest.
            memory_mib: memory_mib + memory_mib / 16 + HOST_MIB,
            scratch_size: Some(room(config)),
            drives: [image].into_iter().chain(store).collect(),
            files: vec![(blank_disk, BLANK_DISK.into()), (folder.path().join(ORDER), ORDER.into())],
            ..EmulatedHost::default()
        };
        let (emulator, far_end) = host.run(installation, Exec::new([CLI, "tunnel"])).await?;
        let tunnel = match Tunnel::open(far_end).await {
            Ok(tunnel) => tunnel,
            Err(error) => {
                emulator.stop().await;
                return Err(error);
            }
        };
        let near_end = tunnel.clone();
        let guest = Guest::over(move || {
            let tunnel = near_end.clone();
            async move { tunnel.connect(Socket::Agent).await }
        });
        let guest = guest.of_sandbox(tunnel.ending.clone(), order.settings.process, &limits);
        Ok(Self { emulator, tunnel, guest, limits })
    }

    async fn limits_reached(&self) -> Result<Vec<Limit>> {
        if !self.limits.can_slow() {
            return Ok(Vec::new());
        }
        timeout(ANSWER_LIMIT, self.tunnel.limits_reached())
            .await
            .context("the emulated host is silent")?
    }
}

/// The size of a sparse disk that holds a full guest's disk and its memory.
fn room(config: &SandboxConfig) -> Size {
    let guest = config.limits.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0
        + (u64::from(config.memory_mib) << 20);
    Size((guest + guest / 16).next_multiple_of(1 << 30) + (1 << 30))
}

/// The half that runs on the emulated host. It returns only why the sandbox has ended.
pub async fn serve(installation: &Installation) -> Result<Error> {
    let order =
        fs::read(Path::new(INSIDE.files).join(ORDER)).context("this is not an emulated host")?;
    let Order { name, settings, cpus, memory_mib, jailed, limits, way } =
        serde_json::from_slice(&order)?;
    // The jailed VMM opens it as another user.
    fs::set_permissions(IMAGE_DRIVE, Permissions::from_mode(0o444))?;
    let template = Template::borrowed(name, IMAGE_DRIVE.into(), settings);
    let config = SandboxConfig { cpus, memory_mib, jailed, limits, ..SandboxConfig::of(template) };
    let mut boot = Boot::plan(installation, &config)?;
    boot.blank_disk = Some(PathBuf::from(INSIDE.files).join(BLANK_DISK));

    let store = Path::new(STORE_FOLDER);
    if way != Way::Boot {
        let flags = if way == Way::Restore { MountFlags::RDONLY } else { MountFlags::empty() };
        fs::create_dir(store)?;
        mount(STORE_DRIVE, store, "ext4", flags, c"noinit_itable")
            .context("cannot mount the snapshot's disk")?;
    }
    if way == Way::TakeSnapshot {
        boot.take_snapshot(store).await?;
        // That writes everything out. The near end seals the file as soon as we have started.
        mount_remount(store, MountFlags::RDONLY, "")?;
    }
    let vm = if way == Way::Boot { boot.launch().await? } else { boot.restore(store).await? };
    tunnel::serve(&vm).await
}
