//! The two ways to start a jailed VMM: booting a kernel, and restoring a snapshot.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bellglass_agent_client::connection::Connection;
use bellglass_agent_client::guest_events::unrecorded;
use bellglass_agent_client::refresh::{self, Identity};
use bellglass_core::limits::Limits;
use bellglass_core::{SaveMode, VmSpec, in_place, sparse};
use bellglass_egress::{GATEWAY, GUEST, MTU};
use bellglass_protocol::{GREETING_PORT, Ready, Request};
use bellglass_setup::installation::VMM;
use bellglass_setup::{Artifact, Installation, blank_disk, disk};
use bellglass_storage::snapshot::{
    DISK, IMAGE, MEMORY, STATE, SavedMemory, Snapshot, Snapshotter, fingerprint,
};
use bellglass_storage::template::{Settings, Template};
use bellglass_storage::working_set::WorkingSet;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::meters::{MeteredFiles, Meters};
use super::trial::{self, warm_up};
use super::{API, BOOT_ARGS, BOOT_LIMIT, METRICS, NIC, Parts, VSOCK, Vm, adoption, dial};
use crate::initrd::agent_initrd;
use crate::jail::Jail;
use crate::spec::{Resources, SandboxSpec};
use crate::vmm_api;
use crate::vmm_snapshotter::VmmSnapshotter;

/// How long a restore waits for the agent's greeting before it starts to dial the agent instead.
const GREETING_DELAY: Duration = Duration::from_millis(500);

/// A saved disk that holds at most this many bytes, as a template's does, is copied without the cost
/// of a change of threads.
const SMALL_DISK: u64 = 4 << 20;

/// The name in a jail of the layer that is laid over the memory file.
const LAYER: &str = "layer";

/// What a guest that boots finds on its private disk.
pub enum BootDisk {
    /// It finds an empty file system from the installation.
    Blank,
    /// It finds an empty file system that is unpacked from this file.
    Packed(PathBuf),
    /// It finds a copy of the disk at this path, which a guest has left.
    Saved(PathBuf, Identity),
}

/// All that a boot is made from.
pub struct Boot<'a> {
    installation: &'a Installation,
    spec: &'a SandboxSpec,
    jailed: bool,
    kernel: PathBuf,
    initrd: PathBuf,
    image: PathBuf,
    /// The private disk to start with.
    pub disk: BootDisk,
}

impl<'a> Boot<'a> {
    /// Finds the kernel, the initrd and the image of a boot. It blocks.
    pub fn plan(
        installation: &'a Installation,
        spec: &'a SandboxSpec,
        jailed: bool,
    ) -> Result<Self> {
        let Installation { cache, .. } = installation;
        Ok(Self {
            installation,
            spec,
            jailed,
            kernel: cache.require(spec.template.settings.kernel.into())?,
            initrd: agent_initrd(installation)?,
            image: spec.template.image(cache)?,
            disk: BootDisk::Blank,
        })
    }

    /// Changes whenever this boot could give another guest.
    pub fn fingerprint(&self) -> Result<String> {
        let blank_disk = self.installation.cache.require(Artifact::BlankDisk)?;
        let vmm = self.installation.program(VMM)?;
        fingerprint::of(
            &[&self.kernel, &self.initrd, &self.image, &blank_disk, &vmm],
            &self.description(self.spec.snapshot_limits()),
        )
    }

    /// Boots a guest.
    pub async fn launch(&self) -> Result<Vm> {
        self.launch_within(self.spec.limits).await
    }

    /// Boots a guest only to fill `folder` with its snapshot.
    pub async fn take_snapshot(&self, folder: &Path) -> Result<()> {
        let original = self.launch_within(self.spec.snapshot_limits()).await?;
        let folder = folder.to_owned();
        let taken = async {
            unrecorded(&original.agent, warm_up(&original.agent)).await?;
            // Every clone's start would be slower without the greeting, so this waits for its promise.
            let _open_in_the_snapshot = original.ask(&Request::GreetAgain).await?;
            original
                .with_snapshotter(move |it| {
                    it.snapshot_and_finish(&folder, SaveMode::Full, &|| Ok(()))
                })
                .await
        };
        let taken = taken.await;
        original.stop().await;
        taken.context("cannot take the template's snapshot (--cold needs none)")
    }

    /// Starts a clone of what [`Boot::take_snapshot`] left in `folder`.
    pub async fn restore(&self, folder: &Path) -> Result<Vm> {
        let snapshot = self.snapshot(folder, self.spec.limits);
        let vm = Vm::restore(
            self.installation,
            &snapshot,
            self.jailed,
            SaveMode::Full,
            Identity::Regenerate,
        )
        .await?;
        // The agent is part of the fingerprint, so no snapshot of another one is restored here.
        vm.agent.note_own_agent();
        Ok(vm)
    }

    /// Tries a clone of the snapshot in `folder`, and adds to it what makes later ones quicker.
    pub async fn profile_working_set(&self, folder: &Path) -> Result<()> {
        let snapshot = self.snapshot(folder, self.spec.snapshot_limits());
        let clone =
            |fields| load(self.installation, &snapshot, self.jailed, Identity::Regenerate, fields);
        let profiled = trial::profile(folder, clone).await;
        profiled.context("cannot try the template's snapshot (--cold needs none)")
    }

    fn snapshot<'b>(&self, folder: &'b Path, limits: Limits) -> Snapshot<'b> {
        let (image, spec) = (self.image.clone(), self.vm_spec(limits));
        Snapshot { folder, image, memory: SavedMemory::Template, spec }
    }

    async fn launch_within(&self, limits: Limits) -> Result<Vm> {
        let installation = self.installation;
        let (mut jail, disk) = create_jail(installation, self.jailed)?;
        jail.bind_readonly(self.kernel.clone(), "vmlinux");
        jail.bind_readonly(self.initrd.clone(), "initrd");
        let mut identity = Identity::Regenerate;
        match &self.disk {
            BootDisk::Blank => in_place(|| {
                disk::format_from(&blank_disk::find(installation, limits.disk_size)?, &disk)
            })?,
            BootDisk::Packed(packed) => in_place(|| disk::format_from(packed, &disk))?,
            BootDisk::Saved(saved, saved_identity) => {
                identity = *saved_identity;
                copy_disk(saved, &disk).await?;
            }
        }
        let spec = self.vm_spec(limits);
        let launch = Launch { installation, jail, image: &self.image, base: None, disk, spec };
        let vm = launch.run(StartMode::Boot, &self.description(limits), identity).await?;

        let settings = &self.spec.template.settings;
        let configured = async {
            if settings.own_run {
                vm.ask(&Request::UncoverRun).await?;
            }
            vm.ask(&Request::JoinNetwork { address: GUEST, gateway: GATEWAY }).await.map(drop)
        };
        match configured.await {
            Ok(()) => Ok(vm),
            Err(error) => {
                vm.stop().await;
                Err(error)
            }
        }
    }

    fn vm_spec(&self, limits: Limits) -> VmSpec {
        VmSpec { limits, ..in_place(|| self.spec.vm_spec(&self.installation.cache)) }
    }

    fn description(&self, limits: Limits) -> String {
        let SandboxSpec { cpus, memory_mib, .. } = self.spec;
        json!({
            "boot-source": {
                "kernel_image_path": "vmlinux",
                "initrd_path": "initrd",
                "boot_args": BOOT_ARGS,
            },
            "machine-config": {
                "vcpu_count": cpus,
                "mem_size_mib": memory_mib,
                "huge_pages": huge_pages(limits),
            },
            "drives": [
                {
                    "drive_id": "template",
                    "path_on_host": IMAGE,
                    "is_root_device": false,
                    "is_read_only": true,
                },
                {
                    "drive_id": "disk",
                    "path_on_host": DISK,
                    "is_root_device": false,
                    "discard": true,
                },
            ],
            "vsock": { "guest_cid": 3, "uds_path": VSOCK },
            // The balloon is never inflated. It only tells the host of the pages that the guest frees.
            "balloon": { "amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true },
            // Every guest has one, so that a snapshot serves any policy and each denial is on record.
            "network-interfaces": [
                {
                    "iface_id": "eth0",
                    "uds_path": NIC,
                    "guest_mac": "02:00:00:00:00:02",
                    "mtu": MTU,
                    "skip_checksums": true,
                },
            ],
        })
        .to_string()
    }
}

/// Returns the kind of huge pages that the VMM is to ask for.
fn huge_pages(limits: Limits) -> &'static str {
    if limits.huge_pages == Some(true) { "Transparent" } else { "None" }
}

impl Vm {
    /// Restores a saved guest, or boots it from its disk. Once this has returned, its files may be
    /// renamed or deleted.
    pub async fn restore(
        installation: &Installation,
        snapshot: &Snapshot<'_>,
        jailed: bool,
        mode: SaveMode,
        identity: Identity,
    ) -> Result<Self> {
        if mode == SaveMode::Filesystem {
            return Box::pin(Self::boot_disk(installation, snapshot, jailed, identity)).await;
        }
        let set = in_place(|| WorkingSet::of(snapshot.folder));
        let set = set.context("cannot read the snapshot's working set")?;
        let options = json!({ "prefault": set.written, "premap": set.read });
        load(installation, snapshot, jailed, identity, options).await
    }

    /// Boots a guest on a copy of a saved guest's disk.
    async fn boot_disk(
        installation: &Installation,
        Snapshot { folder, image, spec, .. }: &Snapshot<'_>,
        jailed: bool,
        identity: Identity,
    ) -> Result<Self> {
        let VmSpec { cpus, memory_mib, limits, own_run, kernel, .. } = *spec;
        let settings =
            Settings { process: spec.process.clone(), own_run, kernel, ..Settings::default() };
        let template = Template::borrowed(spec.template.parse()?, image.clone(), settings);
        let resources = Resources { cpus: Some(cpus), memory_mib: Some(memory_mib), limits };
        let spec = SandboxSpec::new(template, resources, Arc::default());
        let mut boot = in_place(|| Boot::plan(installation, &spec, jailed))?;
        boot.disk = BootDisk::Saved(folder.join(DISK), identity);
        boot.launch().await
    }
}

/// Makes a jail, and in it the empty file of the guest's private disk.
fn create_jail(installation: &Installation, jailed: bool) -> Result<(Jail, File)> {
    in_place(|| {
        let jail = Jail::create(installation, jailed)?;
        let disk = jail.create_file(DISK)?;
        Ok((jail, disk))
    })
}

/// Copies a saved disk into a new guest's, and keeps its holes.
async fn copy_disk(source: &Path, disk: &File) -> Result<()> {
    let copy = async {
        let large = in_place(|| {
            let source = File::open(source)?;
            let found = source.metadata()?;
            if found.blocks() * 512 > SMALL_DISK {
                return Ok(Some((source, found.len())));
            }
            sparse::copy(&source, disk, found.len()).map(|()| None)
        });
        let Some((source, len)) = large? else { return Ok(()) };
        let disk = disk.try_clone()?;
        spawn_blocking(move || sparse::copy(&source, &disk, len)).await?
    };
    copy.await.context("cannot copy the snapshot's disk")
}

/// Restores a snapshot in a new jail. `request` has more fields for the VMM's request.
pub(super) async fn load(
    installation: &Installation,
    snapshot: &Snapshot<'_>,
    jailed: bool,
    identity: Identity,
    mut request: Value,
) -> Result<Vm> {
    let Snapshot { folder, image, memory, spec } = snapshot;
    let (mut jail, disk) = create_jail(installation, jailed)?;
    jail.bind_readonly(folder.join(STATE), STATE);
    let mut base = None;
    if let SavedMemory::LayerOver(path) = memory {
        jail.bind_readonly(folder.join(MEMORY), LAYER);
        request["layer_path"] = LAYER.into();
        base = Some(path.clone());
    }
    let mapped = base.unwrap_or_else(|| folder.join(MEMORY));
    jail.bind_readonly(mapped.clone(), MEMORY);
    copy_disk(&folder.join(DISK), &disk).await?;
    vmm_api::complete_load_request(&mut request, STATE, MEMORY);
    request["huge_pages"] = huge_pages(spec.limits).into();
    let base = (*memory != SavedMemory::Whole).then_some(mapped.as_path());
    let launch = Launch { installation, jail, image, base, disk, spec: spec.clone() };
    launch.run(StartMode::Restore, &request.to_string(), identity).await
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StartMode {
    Boot,
    Restore,
}

/// Returns once the agent of a restored guest takes connections. An agent that was too busy to answer
/// when its guest was saved sends no greeting.
async fn reach_silent_agent(jail: &Jail) -> Ready {
    loop {
        sleep(GREETING_DELAY).await;
        if let Ok(vsock) = jail.pin_socket(VSOCK)
            && dial(vsock.into()).await.is_ok()
        {
            return Ready { init_at: Duration::ZERO, ready_at: Duration::ZERO };
        }
    }
}

struct Launch<'a> {
    installation: &'a Installation,
    jail: Jail,
    image: &'a Path,
    /// The template's memory file, if the guest runs from one.
    base: Option<&'a Path>,
    disk: File,
    spec: VmSpec,
}

impl Launch<'_> {
    /// Gives `json` to the VMM, and returns once the guest is fit to take commands.
    async fn run(self, mode: StartMode, json: &str, identity: Identity) -> Result<Vm> {
        let (what, flag) = match mode {
            StartMode::Boot => ("the guest's boot", "--config-file"),
            StartMode::Restore => ("the guest's restore", "--load-snapshot"),
        };
        let Self { installation, mut jail, image, base, disk, spec } = self;
        jail.bind_readonly(image.to_owned(), IMAGE);
        let (image, base, root, disk_len, metrics, greetings, vmm) = in_place(|| {
            jail.create_file("vm.json")?.write_all(json.as_bytes())?;
            // These are taken before the VMM can change them.
            let image_path = image;
            let image =
                File::open(image).with_context(|| format!("cannot read {}", image.display()))?;
            let base = base.map(File::open).transpose().context("cannot read the snapshot")?;
            let (root, disk_len) = (jail.open_root()?, disk.metadata()?.len());
            let metrics = spec.limits.limit_disk_rate().then(|| jail.create_file(METRICS));
            let metrics = metrics.transpose()?;
            if jail.is_detached {
                adoption::keep_files(&jail, &disk, (&image, image_path), metrics.as_ref())?;
                adoption::keep_base(&jail, base.as_ref());
            }

            let greetings = jail
                .listen(&format!("{VSOCK}_{GREETING_PORT}"))
                .context("cannot listen for the guest")?;
            let mut command = jail.command(installation)?;
            command.args(["--api-sock", API, flag, "vm.json"]);
            if metrics.is_some() {
                command.args(["--metrics-path", METRICS]);
            }
            let vmm = jail.spawn(command)?;
            anyhow::Ok((image, base, root, disk_len, metrics, greetings, vmm))
        })?;

        let disk = Arc::new(disk);
        let greeting = async {
            let greeting = async { Connection::new(greetings.accept().await?.0).greeting().await };
            let ready = tokio::select! {
                biased;
                ready = greeting => ready?,
                ready = reach_silent_agent(&jail), if mode == StartMode::Restore => ready,
            };
            let (vsock, api) = (jail.pin_socket(VSOCK)?, jail.pin_socket(API)?);
            let files = MeteredFiles { api: &api, disk: &disk, metrics };
            let meters = Meters::start(&spec, &vmm, files).await?;
            Ok((ready, vsock, jail.pin_socket(NIC)?, api, meters))
        };
        let (ready, vsock, nic, api, meters) =
            match vmm.with_timeout(what, BOOT_LIMIT, greeting).await {
                Ok(greeted) => greeted,
                Err(error) => {
                    vmm.stop().await;
                    return Err(error.context("the sandbox did not start"));
                }
            };
        let memory_len = u64::from(spec.memory_mib) << 20;
        let snapshotter = VmmSnapshotter { api, root, image, base, disk, disk_len, memory_len };
        let vm = Vm::of(Parts { vmm, ready, vsock, nic, meters, snapshotter, jail }, &spec);
        // Not on the greeting's connection, which any process in a restored guest could have made.
        if let Err(error) = vm.ask(&refresh::request(identity)?).await {
            vm.stop().await;
            return Err(error.context("the sandbox did not start"));
        }
        Ok(vm)
    }
}
