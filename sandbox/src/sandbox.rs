//! One microVM with an agent in it.

mod launch;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Error, Result, ensure};
use bellglass_protocol::{AGENT_PORT, Exec, Exit, Ready, Request};
use clap::ValueEnum;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

use self::launch::Boot;
use crate::Installation;
use crate::execution::{Connection, Execution};
use crate::jail::Jail;
use crate::machine::{Ending, Machine};
use crate::refresh::Persona;
use crate::run_dir::{RunDir, descriptor_path};
use crate::snapshot::{Recorder, Slot, Snapshot, paused};

/// `acpi=force` also tells the VMM to leave devices off the command line. On a ramfs the agent is
/// not copied out of its initrd, and a sandbox has no use for a keyboard.
pub const BOOT_ARGS: &str =
    "console=ttyS0 quiet reboot=k panic=-1 acpi=force rootfstype=ramfs i8042.nokbd i8042.noaux";

/// Far above any real boot, since a busy emulated host takes seconds.
const BOOT_LIMIT: Duration = Duration::from_secs(60);

/// For writing out all of a guest's memory and disk.
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(600);

/// The read-only image that a sandbox's root starts as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Template {
    /// BusyBox
    #[default]
    Minimal,
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("every template has a name").get_name())
    }
}

#[derive(Clone, Debug)]
pub struct SandboxConfig {
    pub template: Template,
    pub cpus: u8,
    pub memory_mib: u32,
    /// Boots the guest instead of restoring the template's snapshot.
    pub cold: bool,
    /// Without the jailer, a guest that subverts the VMM gains all of this user's rights.
    pub jailed: bool,
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self { template: Template::Minimal, cpus: 1, memory_mib: 128, cold: false, jailed: true }
    }
}

/// Dropping it ends the guest and deletes its disk. [`Sandbox::stop`] also waits for that.
pub struct Sandbox {
    vmm: Machine,
    ready: Ready,
    vsock: OwnedFd,
    /// Locked for a whole snapshot, so that no other resumes the guest in the middle of it.
    recorder: Arc<Mutex<Recorder>>,
    installation: Installation,
    memory_mib: u32,
    jailed: bool,
    _jail: Jail,
}

/// Why a sandbox could not be paused, and the sandbox, which is still running.
pub struct NotPaused {
    pub sandbox: Box<Sandbox>,
    pub cause: Error,
}

impl fmt::Display for NotPaused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot pause the sandbox: {:#}", self.cause)
    }
}

impl fmt::Debug for NotPaused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl error::Error for NotPaused {}

impl Sandbox {
    /// Starts a guest on this machine's KVM, and returns once it takes commands.
    ///
    /// Unless it is to start cold, the guest is a clone of the template's snapshot. If that is
    /// missing, outdated or does not restore, it is made first.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let boot = Boot::plan(installation, config)?;
        if config.cold {
            return boot.launch().await;
        }
        let slot = Slot::find(&installation.home, config, &boot.fingerprint()?);
        let restore = async |folder: &Path| {
            let snapshot =
                Snapshot { folder, image: boot.image.clone(), memory_mib: config.memory_mib };
            launch::restore(installation, &snapshot, config.jailed, Persona::New).await
        };

        // If the snapshot is not to blame for a failure, the boot below meets the same cause.
        let kept = slot.open();
        if let Some(kept) = kept.as_ref().filter(|kept| kept.is_intact())
            && let Ok(sandbox) = restore(slot.path()).await
        {
            // Otherwise its memory and its disk may have come from two snapshots.
            if slot.holds(kept) {
                return Ok(sandbox);
            }
            sandbox.stop().await;
        }

        let original = boot.launch().await?;
        let taken = original.take_warm_snapshot().await;
        original.stop().await;
        let folder = taken.context("cannot take the template's snapshot (--cold needs none)")?;
        let sandbox = restore(folder.path()).await?;
        // Only now, so that nothing is kept that does not restore.
        slot.fill(&folder, kept.as_ref()).context("cannot keep the template's snapshot")?;
        Ok(sandbox)
    }

    /// Moves the sandbox into `folder`, which must not exist, and ends its VMM.
    ///
    /// Commands that are running lose their connections, and run on after [`Sandbox::resume`].
    pub async fn pause(self, folder: &Path) -> Result<(), NotPaused> {
        let (folder, memory_mib) = (folder.to_owned(), self.memory_mib);
        match self.record(move |recorder| paused::write(recorder, &folder, memory_mib)).await {
            Ok(()) => {
                self.stop().await;
                Ok(())
            }
            Err(cause) => Err(NotPaused { sandbox: Box::new(self), cause }),
        }
    }

    /// Carries on from a folder that [`Sandbox::pause`] wrote, under the same identity.
    ///
    /// The folder is only read. It may then be deleted, but its files must not be written to.
    pub async fn resume(installation: &Installation, folder: &Path, jailed: bool) -> Result<Self> {
        let resume = async {
            let folder = std::path::absolute(folder)?;
            launch::restore(installation, &paused::read(&folder)?, jailed, Persona::Kept).await
        };
        resume.await.with_context(|| format!("cannot resume from {}", folder.display()))
    }

    /// Makes `count` copies of the sandbox as it is at one instant, each with its own identity.
    ///
    /// This one runs on with its connections, also after a failure, which leaves no child.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>> {
        let fork = async {
            let folder = RunDir::create(&self.installation.home)?;
            let folder = self.record(|recorder| {
                recorder.copy_and_run_on(folder.path())?;
                recorder.add_image(folder.path())?;
                Ok(folder)
            });
            let folder = folder.await?;
            let snapshot = Snapshot::with_own_image(folder.path(), self.memory_mib);
            let mut children = Vec::new();
            for _ in 0..count {
                let child =
                    launch::restore(&self.installation, &snapshot, self.jailed, Persona::New);
                children.push(child.await?);
            }
            anyhow::Ok(children)
        };
        fork.await.context("cannot fork the sandbox")
    }

    /// Starts a command, beside any that are running already.
    pub async fn exec(&self, exec: Exec) -> Result<Execution> {
        Execution::start(Connection::new(self.connect().await?), exec, self.ending()).await
    }

    /// What the agent said when it greeted us.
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

    /// Runs a command first, so that clones find in memory what running one takes.
    async fn take_warm_snapshot(&self) -> Result<RunDir> {
        let warm_up = Exec { time_limit: Some(BOOT_LIMIT), ..Exec::new(["sh", "-c", "echo"]) };
        let exit = self.exec(warm_up).await?.output(b"").await?.exit;
        ensure!(exit == Exit::Code(0), "the template's shell ended with {}", exit.status());
        let folder = RunDir::create(&self.installation.home)?;
        self.record(|recorder| {
            recorder.copy_and_hold(folder.path(), || Slot::seal(folder.path()))?;
            Ok(folder)
        })
        .await
    }

    /// Runs `job` on a thread, where it carries on if this is cancelled. So the guest is never
    /// left paused halfway.
    async fn record<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Recorder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _open_in_the_snapshot = self.ask(&Request::GreetAgain).await?;
        let recorder = self.recorder.clone();
        let job =
            spawn_blocking(move || job(&recorder.lock().unwrap_or_else(PoisonError::into_inner)));
        self.vmm.expect("the snapshot", SNAPSHOT_LIMIT, async { Ok(job.await?) }).await?
    }

    async fn ask(&self, request: &Request) -> Result<Connection> {
        let mut connection = Connection::new(self.connect().await?);
        self.vmm.expect("the agent's answer", BOOT_LIMIT, connection.ask(request)).await?;
        Ok(connection)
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
