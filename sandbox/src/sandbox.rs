//! One microVM with an agent in it.

mod launch;
mod meters;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Error, Result, ensure};
use bellglass_protocol::{AGENT_PORT, Exec, Ready, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;

pub(crate) use self::launch::Boot;
use self::meters::Meters;
use crate::execution::{Connection, Execution};
use crate::jail::Jail;
use crate::limits::{Limit, Limits};
use crate::machine::Machine;
use crate::refresh::Persona;
use crate::run_dir::{RunDir, descriptor_path};
use crate::snapshot::{Recorder, Slot, Snapshot, Traits, paused};
use crate::template::Settings;
use crate::working_set::WorkingSet;
use crate::{Guest, Installation, Template};

/// The console is slow, so it gets only what is critical. `acpi=force` also tells the VMM to leave
/// devices off the command line. On a ramfs the agent is not copied out of its initrd.
pub const BOOT_ARGS: &str = "console=ttyS0 loglevel=3 reboot=k panic=-1 acpi=force rootfstype=ramfs i8042.nokbd i8042.noaux";

/// Far above any real boot, since a busy emulated host takes seconds.
const BOOT_LIMIT: Duration = Duration::from_secs(60);

/// For writing out all of a guest's memory and disk.
const SNAPSHOT_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct SandboxConfig {
    pub template: Template,
    pub cpus: u8,
    pub memory_mib: u32,
    /// Boots the guest instead of restoring the template's snapshot.
    pub cold: bool,
    /// Without the jailer, a guest that subverts the VMM gains all of this user's rights.
    pub jailed: bool,
    pub limits: Limits,
}

impl SandboxConfig {
    /// With the template's own CPUs, memory and disk.
    pub fn of(template: Template) -> Self {
        let Settings { cpus, memory_mib, disk_size, .. } = template.settings;
        let limits = Limits { disk_size, ..Limits::default() };
        Self { template, cpus, memory_mib, cold: false, jailed: true, limits }
    }
}

impl Default for SandboxConfig {
    fn default() -> Self {
        Self::of(Template::default())
    }
}

/// Dropping it ends the guest and deletes its disk. [`Sandbox::stop`] also waits for that.
pub struct Sandbox {
    vmm: Machine,
    ready: Ready,
    vsock: Arc<OwnedFd>,
    guest: Guest,
    meters: Meters,
    /// Locked for a whole snapshot, so that no other resumes the guest in the middle of it.
    recorder: Arc<Mutex<Recorder>>,
    installation: Installation,
    traits: Traits,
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
        let slot = Slot::find(installation, config, "", &boot.fingerprint()?);

        // If the snapshot is not to blame for a failure, the boot below meets the same cause.
        let kept = slot.open();
        if kept.as_ref().is_some_and(|kept| kept.was_idle) {
            let folder = slot.path().to_owned();
            spawn_blocking(move || WorkingSet::warm(&folder)).await?;
        }
        if let Some(kept) = kept.as_ref().filter(|kept| kept.is_intact())
            && let Ok(sandbox) = boot.restore(slot.path()).await
        {
            // Otherwise its memory and its disk may have come from two snapshots.
            if slot.holds(kept) {
                return Ok(sandbox);
            }
            sandbox.stop().await;
        }

        let folder = RunDir::create(&installation.home)?;
        boot.take_snapshot(folder.path()).await?;
        boot.rehearse(folder.path()).await?;
        let folder = spawn_blocking(move || {
            Slot::seal(folder.path())?;
            WorkingSet::warm(folder.path());
            anyhow::Ok(folder)
        });
        let folder = folder.await??;
        let sandbox = boot.restore(folder.path()).await?;
        // Only now, so that nothing is kept that does not restore.
        slot.fill(&folder, kept.as_ref()).context("cannot keep the template's snapshot")?;
        Ok(sandbox)
    }

    /// Moves the sandbox into `folder`, which must not exist, and ends its VMM.
    ///
    /// Commands that are running lose their connections, and run on after [`Sandbox::resume`].
    pub async fn pause(self, folder: &Path) -> Result<(), NotPaused> {
        let (folder, traits) = (folder.to_owned(), self.traits.clone());
        match self.record(move |recorder| paused::write(recorder, &folder, traits)).await {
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
            let snapshot = Snapshot::with_own_image(folder.path(), self.traits.clone());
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

    /// Its commands and its files.
    pub fn guest(&self) -> &Guest {
        &self.guest
    }

    /// As [`Guest::exec`].
    pub async fn exec(&self, exec: Exec) -> Result<Execution> {
        self.guest.exec(exec).await
    }

    /// The limits that have slowed it down so far. Those that end a command are in its
    /// [`Events`](crate::Events).
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        self.vmm.expect("the VMM's answer", BOOT_LIMIT, self.meters.limits_reached()).await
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
        self.vmm.expect("connecting to the agent", BOOT_LIMIT, dial(self.vsock.clone())).await
    }
}

async fn dial(vsock: Arc<OwnedFd>) -> Result<UnixStream> {
    let mut stream = UnixStream::connect(descriptor_path(&vsock)).await?;
    stream.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
    // Only the VMM's line is ours to read. What follows it comes from the guest.
    let mut answer = Vec::new();
    while answer.last() != Some(&b'\n') && answer.len() < 32 {
        answer.push(stream.read_u8().await?);
    }
    ensure!(answer.starts_with(b"OK "), "the VMM refused a connection to the agent");
    Ok(stream)
}
