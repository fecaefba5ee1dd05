//! One microVM with an agent in it.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_protocol::{AGENT_PORT, Exec, GREETING_PORT, Ready};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::execution::{Connection, Execution};
use crate::initrd::agent_initrd;
use crate::jail::Jail;
use crate::machine::{Ending, Machine};
use crate::run_dir::descriptor_path;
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
    /// Without the jailer, a guest that subverts the VMM gains all of this user's rights.
    pub jailed: bool,
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self { template: Template::Minimal, cpus: 1, memory_mib: 128, jailed: true }
    }
}

/// Dropping it ends the guest and deletes its disk. [`Sandbox::stop`] also waits for that.
pub struct Sandbox {
    vmm: Machine,
    ready: Ready,
    vsock: OwnedFd,
    _jail: Jail,
}

impl Sandbox {
    /// Boots a guest on this machine's KVM, and returns once it takes commands.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let Installation { cache, .. } = installation;
        let template = match config.template {
            Template::Minimal => Artifact::MinimalTemplate,
        };
        let mut jail = Jail::create(installation, config.jailed)?;
        jail.show(cache.require(Artifact::Kernel)?, "vmlinux");
        jail.show(agent_initrd(installation)?, "initrd");
        jail.show(cache.require(template)?, "template");
        disk::format(cache, &jail.create_file("disk")?)?;
        let vm = json!({
            "boot-source": {
                "kernel_image_path": "vmlinux",
                "initrd_path": "initrd",
                "boot_args": BOOT_ARGS,
            },
            "machine-config": { "vcpu_count": config.cpus, "mem_size_mib": config.memory_mib },
            "drives": [
                {
                    "drive_id": "template",
                    "path_on_host": "template",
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
        jail.create_file("vm.json")?.write_all(vm.to_string().as_bytes())?;

        let greetings = jail
            .listen(&format!("{VSOCK}_{GREETING_PORT}"))
            .context("cannot listen for the guest")?;
        let mut command = jail.command(installation)?;
        command.args(["--no-api", "--config-file", "vm.json"]);
        let vmm = Machine::spawn("the VMM", command)?;

        let greeting = async {
            let ready = Connection::new(greetings.accept().await?.0).greeting().await?;
            Ok((ready, jail.pin_socket(VSOCK)?))
        };
        match vmm.expect("the guest's boot", BOOT_LIMIT, greeting).await {
            Ok((ready, vsock)) => Ok(Self { vmm, ready, vsock, _jail: jail }),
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
            let mut stream = UnixStream::connect(descriptor_path(&self.vsock)).await?;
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
