//! One microVM with an agent in it.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_protocol::{AGENT_PORT, Exec, GREETING_PORT, Ready};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::execution::{Connection, Execution};
use crate::initrd::agent_initrd;
use crate::installation::VMM;
use crate::machine::{Ending, Machine};
use crate::run_dir::RunDir;
use crate::setup::Artifact;
use crate::{Installation, disk};

/// `acpi=force` also tells the VMM to leave devices off the command line.
pub const BOOT_ARGS: &str = "console=ttyS0 quiet reboot=k panic=-1 acpi=force";

/// Far above any real boot, since a busy emulated host takes seconds.
const BOOT_LIMIT: Duration = Duration::from_secs(60);

const VSOCK: &str = "vsock";

/// The read-only image that a sandbox's root starts as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Template {
    /// BusyBox
    #[default]
    Minimal,
}

#[derive(Clone, Debug)]
pub struct SandboxConfig {
    pub template: Template,
    pub cpus: u8,
    pub memory_mib: u32,
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self { template: Template::Minimal, cpus: 1, memory_mib: 128 }
    }
}

/// Dropping it ends the guest and deletes its disk. [`Sandbox::stop`] also waits for that.
pub struct Sandbox {
    vmm: Machine,
    ready: Ready,
    folder: RunDir,
}

impl Sandbox {
    /// Boots a guest on this machine's KVM, and returns once it takes commands.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let Installation { cache, home, .. } = installation;
        let folder = RunDir::create(home).context("cannot make the sandbox's folder")?;
        disk::format(cache, &File::create_new(folder.path().join("disk"))?)?;
        let template = match config.template {
            Template::Minimal => Artifact::MinimalTemplate,
        };
        let vm = json!({
            "boot-source": {
                "kernel_image_path": cache.require(Artifact::Kernel)?,
                "initrd_path": agent_initrd(installation)?,
                "boot_args": BOOT_ARGS,
            },
            "machine-config": { "vcpu_count": config.cpus, "mem_size_mib": config.memory_mib },
            "drives": [
                {
                    "drive_id": "template",
                    "path_on_host": cache.require(template)?,
                    "is_root_device": false,
                    "is_read_only": true,
                },
                {
                    "drive_id": "disk",
                    "path_on_host": "disk",
                    "is_root_device": false,
                    "discard": true,
                },
            ],
            "vsock": { "guest_cid": 3, "uds_path": VSOCK },
        });
        fs::write(folder.path().join("vm.json"), vm.to_string())?;

        let greetings = UnixListener::bind(folder.short_path(&format!("{VSOCK}_{GREETING_PORT}")))
            .context("cannot listen for the guest")?;
        let mut command = Command::new(installation.program(VMM)?);
        command.args(["--no-api", "--config-file", "vm.json"]).current_dir(folder.path());
        let vmm = Machine::spawn("the VMM", command)?;

        let greeting = async { Connection::new(greetings.accept().await?.0).greeting().await };
        match vmm.expect("the guest's boot", BOOT_LIMIT, greeting).await {
            Ok(ready) => Ok(Self { vmm, ready, folder }),
            Err(error) => {
                vmm.stop().await;
                Err(error.context("the sandbox did not start"))
            }
        }
    }

    /// Starts a command, beside any that are running already.
    pub async fn exec(&self, exec: Exec) -> Result<Execution> {
        Execution::start(Connection::new(self.connect().await?), exec, self.ending()).await
    }

    /// What the agent says of its boot.
    pub fn ready(&self) -> Ready {
        self.ready
    }

    pub fn vmm_pid(&self) -> Option<u32> {
        self.vmm.pid()
    }

    pub async fn stop(self) {
        self.vmm.stop().await;
    }

    pub(crate) fn ending(&self) -> Ending {
        self.vmm.ending()
    }

    /// A new connection to the agent.
    pub(crate) async fn connect(&self) -> Result<UnixStream> {
        let handshake = async {
            let mut stream = UnixStream::connect(self.folder.short_path(VSOCK)).await?;
            stream.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
            // Only the VMM's line is ours to read. What follows it comes from the guest.
            let mut answer = Vec::new();
            while answer.last() != Some(&b'\n') && answer.len() < 32 {
                answer.push(stream.read_u8().await?);
            }
            ensure!(answer.starts_with(b"OK "), "the VMM refused a connection to the agent");
            Ok(stream)
        };
        self.vmm.expect("connecting to the agent", BOOT_LIMIT, handshake).await
    }
}
