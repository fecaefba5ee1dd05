//! The two ways to start a jailed VMM: booting a kernel, and restoring a snapshot.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bellglass_protocol::GREETING_PORT;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{BOOT_ARGS, BOOT_LIMIT, Sandbox, SandboxConfig, Template};
use crate::execution::Connection;
use crate::initrd::agent_initrd;
use crate::installation::VMM;
use crate::jail::Jail;
use crate::machine::Machine;
use crate::refresh::{self, Persona};
use crate::setup::Artifact;
use crate::snapshot::{DISK, IMAGE, MEMORY, Recorder, STATE, Snapshot, fingerprint};
use crate::{Installation, disk, sparse, vmm_api};

// Snapshots name the disks and this socket, so every jail has them under the same names.
const VSOCK: &str = "vsock";
const API: &str = "api";

/// All that a boot is made from.
pub struct Boot<'a> {
    installation: &'a Installation,
    config: &'a SandboxConfig,
    kernel: PathBuf,
    initrd: PathBuf,
    pub image: PathBuf,
}

impl<'a> Boot<'a> {
    pub fn plan(installation: &'a Installation, config: &'a SandboxConfig) -> Result<Self> {
        let Installation { cache, .. } = installation;
        let image = match config.template {
            Template::Minimal => Artifact::MinimalTemplate,
        };
        Ok(Self {
            installation,
            config,
            kernel: cache.require(Artifact::Kernel)?,
            initrd: agent_initrd(installation)?,
            image: cache.require(image)?,
        })
    }

    /// Changes whenever this boot could give another guest.
    pub fn fingerprint(&self) -> Result<String> {
        let blank_disk = self.installation.cache.require(Artifact::BlankDisk)?;
        let vmm = self.installation.program(VMM)?;
        fingerprint::of(&[&self.kernel, &self.initrd, &self.image, &blank_disk, &vmm], &self.vm())
    }

    pub async fn launch(&self) -> Result<Sandbox> {
        let Self { installation, config, .. } = *self;
        let mut jail = Jail::create(installation, config.jailed)?;
        jail.show(self.kernel.clone(), "vmlinux");
        jail.show(self.initrd.clone(), "initrd");
        let disk = jail.create_file(DISK)?;
        disk::format(&installation.cache, &disk)?;
        let SandboxConfig { memory_mib, jailed, .. } = *config;
        let launch = Launch { installation, jail, jailed, image: &self.image, disk, memory_mib };
        launch.run("the guest's boot", "--config-file", &self.vm(), Persona::New).await
    }

    fn vm(&self) -> String {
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
        })
        .to_string()
    }
}

/// Once this has returned, the snapshot's files may be renamed or deleted.
pub async fn restore(
    installation: &Installation,
    snapshot: &Snapshot<'_>,
    jailed: bool,
    persona: Persona,
) -> Result<Sandbox> {
    let Snapshot { folder, ref image, memory_mib } = *snapshot;
    let mut jail = Jail::create(installation, jailed)?;
    jail.show(folder.join(STATE), STATE);
    jail.show(folder.join(MEMORY), MEMORY);
    let (source, disk) = (folder.join(DISK), jail.create_file(DISK)?);
    let copy = spawn_blocking(move || {
        let source = File::open(source)?;
        sparse::copy(&source, &disk, source.metadata()?.len()).map(|()| disk)
    });
    let disk = copy.await?.context("cannot copy the snapshot's disk")?;
    let load = vmm_api::load_request(STATE.as_ref(), MEMORY.as_ref());
    let launch = Launch { installation, jail, jailed, image, disk, memory_mib };
    launch.run("the guest's restore", "--load-snapshot", &load, persona).await
}

struct Launch<'a> {
    installation: &'a Installation,
    jail: Jail,
    jailed: bool,
    image: &'a Path,
    disk: File,
    memory_mib: u32,
}

impl Launch<'_> {
    /// Gives `json` to the VMM under `flag`, and returns once the guest is fit to take commands.
    async fn run(self, what: &str, flag: &str, json: &str, persona: Persona) -> Result<Sandbox> {
        let Self { installation, mut jail, jailed, image, disk, memory_mib } = self;
        jail.show(image.to_owned(), IMAGE);
        jail.create_file("vm.json")?.write_all(json.as_bytes())?;
        // These are taken before the VMM can change them.
        let image =
            File::open(image).with_context(|| format!("cannot read {}", image.display()))?;
        let (root, disk_len) = (jail.open_root()?, disk.metadata()?.len());

        let greetings = jail
            .listen(&format!("{VSOCK}_{GREETING_PORT}"))
            .context("cannot listen for the guest")?;
        let mut command = jail.command(installation)?;
        command.args(["--api-sock", API, flag, "vm.json"]);
        let vmm = Machine::spawn("the VMM", command)?;

        let greeting = async {
            let ready = Connection::new(greetings.accept().await?.0).greeting().await?;
            Ok((ready, jail.pin_socket(VSOCK)?, jail.pin_socket(API)?))
        };
        let (ready, vsock, api) = match vmm.expect(what, BOOT_LIMIT, greeting).await {
            Ok(greeted) => greeted,
            Err(error) => {
                vmm.stop().await;
                return Err(error.context("the sandbox did not start"));
            }
        };
        let memory_len = u64::from(memory_mib) << 20;
        let recorder = Recorder { api, root, image, disk, disk_len, memory_len };
        let sandbox = Sandbox {
            vmm,
            ready,
            vsock,
            recorder: Arc::new(Mutex::new(recorder)),
            installation: installation.clone(),
            memory_mib,
            jailed,
            _jail: jail,
        };
        // Not on the greeting's connection, which any process in a restored guest could have made.
        if let Err(error) = sandbox.ask(&refresh::request(persona)?).await {
            sandbox.stop().await;
            return Err(error.context("the sandbox did not start"));
        }
        Ok(sandbox)
    }
}
