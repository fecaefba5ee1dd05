//! The two ways to start a jailed VMM: booting a kernel, and restoring a snapshot.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use bellglass_egress::{GATEWAY, GUEST, MTU};
use bellglass_protocol::{Exec, Failure, GREETING_PORT, Ready, Request};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::meters::Meters;
use super::{API, BOOT_ARGS, BOOT_LIMIT, METRICS, NIC, Parts, VSOCK, Vm, dial, orphan};
use crate::connection::Connection;
use crate::initrd::agent_initrd;
use crate::installation::VMM;
use crate::jail::Jail;
use crate::limits::{Limits, blank_disk};
use crate::oversight::unrecorded;
use crate::refresh::{self, Persona};
use crate::setup::Artifact;
use crate::snapshot::{
    DISK, IMAGE, MEMORY, Record, Recorder, STATE, Snapshot, Traits, fingerprint,
};
use crate::working_set::WorkingSet;
use crate::{Installation, SandboxConfig, disk, sparse, vmm_api};

/// How long a restore waits for the agent's greeting before it starts to dial the agent instead.
const GREETING_DELAY: Duration = Duration::from_millis(500);

/// All that a boot is made from.
pub struct Boot<'a> {
    installation: &'a Installation,
    config: &'a SandboxConfig,
    kernel: PathBuf,
    initrd: PathBuf,
    image: PathBuf,
    /// The packed disk to start from, if it is not to be found in the installation.
    pub blank_disk: Option<PathBuf>,
}

impl<'a> Boot<'a> {
    pub fn plan(installation: &'a Installation, config: &'a SandboxConfig) -> Result<Self> {
        let Installation { cache, .. } = installation;
        Ok(Self {
            installation,
            config,
            kernel: cache.require(Artifact::Kernel)?,
            initrd: agent_initrd(installation)?,
            image: config.template.image(cache)?,
            blank_disk: None,
        })
    }

    /// Changes whenever this boot could give another guest.
    pub fn fingerprint(&self) -> Result<String> {
        let blank_disk = self.installation.cache.require(Artifact::BlankDisk)?;
        let vmm = self.installation.program(VMM)?;
        fingerprint::of(
            &[&self.kernel, &self.initrd, &self.image, &blank_disk, &vmm],
            &self.description(),
        )
    }

    /// Boots a guest, and starts its template's service.
    pub async fn launch(&self) -> Result<Vm> {
        self.launch_within(self.config.limits).await
    }

    /// Boots a guest only to fill `folder` with its snapshot.
    pub async fn take_snapshot(&self, folder: &Path) -> Result<()> {
        let original = self.launch_within(self.unlimited_rates()).await?;
        let folder = folder.to_owned();
        let taken = async {
            warm_up(&original).await?;
            // Every clone's start would be slower without the greeting, so this waits for its promise.
            let _open_in_the_snapshot = original.ask(&Request::GreetAgain).await?;
            original.with_recorder(move |it| it.copy_and_hold(&folder, &|| Ok(()))).await
        };
        let taken = taken.await;
        original.stop().await;
        taken.context("cannot take the template's snapshot (--cold needs none)")
    }

    /// Starts a clone of what [`Boot::take_snapshot`] left in `folder`.
    pub async fn restore(&self, folder: &Path) -> Result<Vm> {
        let snapshot =
            Snapshot { folder, image: self.image.clone(), traits: self.traits(self.config.limits) };
        Vm::restore(self.installation, &snapshot, self.config.jailed, Persona::New).await
    }

    /// Tries a clone of the snapshot in `folder`, and adds to it what makes later ones quicker.
    pub async fn rehearse(&self, folder: &Path) -> Result<()> {
        let traits = self.traits(self.unlimited_rates());
        let snapshot = Snapshot { folder, image: self.image.clone(), traits };
        let tracking = ("track_dirty_pages", true.into());
        let clone =
            load(self.installation, &snapshot, self.config.jailed, Persona::New, tracking).await?;
        let folder = folder.to_owned();
        let rehearsed = async {
            warm_up(&clone).await?;
            clone
                .record(move |recorder| Ok(WorkingSet::add_to(&folder, &recorder.changes()?)?))
                .await
        };
        let rehearsed = rehearsed.await;
        clone.stop().await;
        rehearsed.context("cannot try the template's snapshot (--cold needs none)")
    }

    /// A rate would be saved with the VM, and so bind every clone.
    fn unlimited_rates(&self) -> Limits {
        Limits { disk_rate: None, disk_iops: None, output: None, ..self.config.limits }
    }

    async fn launch_within(&self, limits: Limits) -> Result<Vm> {
        let Self { installation, config, .. } = *self;
        let blank_disk = self
            .blank_disk
            .clone()
            .map_or_else(|| blank_disk::find(installation, limits.disk_size), Ok)?;
        let mut jail = Jail::create(installation, config.jailed)?;
        jail.show(self.kernel.clone(), "vmlinux");
        jail.show(self.initrd.clone(), "initrd");
        let disk = jail.create_file(DISK)?;
        disk::format_from(&blank_disk, &disk)?;
        let traits = self.traits(limits);
        let launch = Launch { installation, jail, image: &self.image, disk, traits };
        let vm = launch.run(Way::Boot, &self.description(), Persona::New).await?;

        let settings = &config.template.settings;
        let furnished = async {
            if settings.own_run {
                vm.ask(&Request::UncoverRun).await?;
            }
            vm.ask(&Request::JoinNetwork { address: GUEST, gateway: GATEWAY }).await?;
            let Some(service) = &settings.service else { return Ok(()) };
            let mut guest = vm.guest.clone();
            guest.output_limit = None;
            service.start(&guest).await
        };
        match furnished.await {
            Ok(()) => Ok(vm),
            Err(error) => {
                vm.stop().await;
                Err(error)
            }
        }
    }

    fn traits(&self, limits: Limits) -> Traits {
        Traits { limits, ..Traits::of(self.config, &self.installation.cache) }
    }

    fn description(&self) -> String {
        let SandboxConfig { cpus, memory_mib, .. } = self.config;
        json!({
            "boot-source": {
                "kernel_image_path": "vmlinux",
                "initrd_path": "initrd",
                "boot_args": BOOT_ARGS,
            },
            "machine-config": { "vcpu_count": cpus, "mem_size_mib": memory_mib },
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

/// Runs a command, so that clones find in memory what running one takes. An image may have no shell.
async fn warm_up(vm: &Vm) -> Result<()> {
    let exec = Exec { time_limit: Some(BOOT_LIMIT), ..Exec::new(["sh", "-c", "echo"]) };
    let command = async {
        match vm.guest.exec(exec).await {
            Err(error) if error.is::<Failure>() => Ok(()),
            execution => execution?.output(b"").await.map(drop),
        }
    };
    unrecorded(&vm.guest, command).await
}

impl Vm {
    /// Once this has returned, the snapshot's files may be renamed or deleted.
    pub async fn restore(
        installation: &Installation,
        snapshot: &Snapshot<'_>,
        jailed: bool,
        persona: Persona,
    ) -> Result<Self> {
        let set =
            WorkingSet::of(snapshot.folder).context("cannot read the snapshot's working set")?;
        load(installation, snapshot, jailed, persona, ("prefault", json!(set.written))).await
    }
}

/// The last argument is one more field for the VMM's request.
async fn load(
    installation: &Installation,
    snapshot: &Snapshot<'_>,
    jailed: bool,
    persona: Persona,
    (field, value): (&str, Value),
) -> Result<Vm> {
    let Snapshot { folder, image, traits } = snapshot;
    let mut jail = Jail::create(installation, jailed)?;
    jail.show(folder.join(STATE), STATE);
    jail.show(folder.join(MEMORY), MEMORY);
    let (source, disk) = (folder.join(DISK), jail.create_file(DISK)?);
    let copy = spawn_blocking(move || {
        let source = File::open(source)?;
        sparse::copy(&source, &disk, source.metadata()?.len()).map(|()| disk)
    });
    let disk = copy.await?.context("cannot copy the snapshot's disk")?;
    let mut request = vmm_api::load_request(STATE, MEMORY);
    request[field] = value;
    let launch = Launch { installation, jail, image, disk, traits: traits.clone() };
    launch.run(Way::Restore, &request.to_string(), persona).await
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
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
    disk: File,
    traits: Traits,
}

impl Launch<'_> {
    /// Gives `json` to the VMM, and returns once the guest is fit to take commands.
    async fn run(self, way: Way, json: &str, persona: Persona) -> Result<Vm> {
        let (what, flag) = match way {
            Way::Boot => ("the guest's boot", "--config-file"),
            Way::Restore => ("the guest's restore", "--load-snapshot"),
        };
        let Self { installation, mut jail, image, disk, traits } = self;
        jail.show(image.to_owned(), IMAGE);
        jail.create_file("vm.json")?.write_all(json.as_bytes())?;
        // These are taken before the VMM can change them.
        let image_path = image;
        let image =
            File::open(image).with_context(|| format!("cannot read {}", image.display()))?;
        let (root, disk_len) = (jail.open_root()?, disk.metadata()?.len());
        let metrics = traits.limits.limit_disk_rate().then(|| jail.create_file(METRICS));
        let metrics = metrics.transpose()?;
        if jail.is_lasting {
            orphan::keep_files(&jail, &disk, (&image, image_path), metrics.as_ref())?;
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

        let greeting = async {
            let greeting = async { Connection::new(greetings.accept().await?.0).greeting().await };
            let ready = tokio::select! {
                biased;
                ready = greeting => ready?,
                ready = reach_silent_agent(&jail), if way == Way::Restore => ready,
            };
            let (vsock, api) = (jail.pin_socket(VSOCK)?, jail.pin_socket(API)?);
            let meters = Meters::start(traits.limits, &vmm, &api, metrics).await?;
            Ok((ready, vsock, jail.pin_socket(NIC)?, api, meters))
        };
        let (ready, vsock, nic, api, meters) = match vmm.expect(what, BOOT_LIMIT, greeting).await {
            Ok(greeted) => greeted,
            Err(error) => {
                vmm.stop().await;
                return Err(error.context("the sandbox did not start"));
            }
        };
        let memory_len = u64::from(traits.memory_mib) << 20;
        let recorder = Recorder { api, root, image, disk: disk.into(), disk_len, memory_len };
        let vm = Vm::of(Parts { vmm, ready, vsock, nic, meters, recorder, jail }, &traits);
        // Not on the greeting's connection, which any process in a restored guest could have made.
        if let Err(error) = vm.ask(&refresh::request(persona)?).await {
            vm.stop().await;
            return Err(error.context("the sandbox did not start"));
        }
        Ok(vm)
    }
}
