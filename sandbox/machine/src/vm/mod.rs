//! One microVM with an agent in it. Nothing watches it, and its NIC leads nowhere, until a
//! sandbox takes it over.

mod adoption;
mod launch;
mod meters;
mod trial;

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::connection::Connection;
use bellglass_agent_client::refresh::{self, Identity};
use bellglass_core::limits::Limit;
use bellglass_core::run_dir::descriptor_path;
use bellglass_core::{VmSpec, in_place, report};
use bellglass_egress::{Bindings, NicConnector};
use bellglass_protocol::{AGENT_PORT, Ready, Request};
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{DISK, PASSWD, SnapshotCacheEntry, Snapshotter};
use bellglass_storage::working_set::WorkingSet;
use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub(crate) use self::adoption::OrphanedJail;
pub use self::launch::{Boot, BootDisk};
use self::meters::Meters;
pub use self::trial::warm_up;
use crate::backend::ServiceRunner;
use crate::jail::Jail;
use crate::process::VmmProcess;
use crate::snapshot_turn;
use crate::spec::SandboxSpec;
use crate::vmm_snapshotter::VmmSnapshotter;

/// The console is slow, so it gets only what is critical. `acpi=force` also tells the VMM to leave
/// devices off the command line. On a ramfs the agent is not copied out of its initrd. The TSC's
/// watchdog would wake an idle guest twice a second, and without an invariant TSC it uses kvmclock.
/// Free memory goes back to the host in blocks of 128 KiB.
pub const BOOT_ARGS: &str = "console=ttyS0 loglevel=3 reboot=k panic=-1 acpi=force \
    rootfstype=ramfs i8042.nokbd i8042.noaux tsc=nowatchdog page_reporting.page_reporting_order=5";

/// Far above any real boot, since a busy emulated host takes seconds.
const BOOT_LIMIT: Duration = Duration::from_secs(60);

/// The time for writing out all of a guest's memory and disk.
pub const SNAPSHOT_LIMIT: Duration = Duration::from_secs(600);

// Snapshots name the disks and these sockets, so every jail has them under the same names.
const VSOCK: &str = "vsock";
const NIC: &str = "nic";
const API: &str = "api";

/// The file in which a VMM says whether its disk's rate has been limited.
const METRICS: &str = "metrics";

/// The VMM's answer to a request for a connection is shorter than this.
const LONGEST_ANSWER: usize = 32;

/// How long a snapshot waits for the agent to promise a greeting after a restore.
const GREETING_PROMISE_LIMIT: Duration = Duration::from_secs(2);

/// A VM on this machine's KVM. Dropping it ends the guest and deletes its disk, and [`Vm::stop`]
/// also waits for that.
pub struct Vm {
    /// The process that runs it.
    pub vmm: VmmProcess,
    /// What the agent said when it greeted the host.
    pub ready: Ready,
    /// The client of its agent, which puts nothing on record.
    pub agent: AgentClient,
    /// The addresses for names that its guest has from its template's snapshot.
    pub(crate) bindings: Bindings,
    /// The guest's `/etc/passwd`, if its template's snapshot has a copy.
    pub(crate) passwd: Option<String>,
    vsock: Arc<OwnedFd>,
    nic: Arc<OwnedFd>,
    meters: Meters,
    /// Locked for a whole snapshot, so that no other resumes the guest in the middle of it.
    pub snapshotter: Arc<Mutex<VmmSnapshotter>>,
    /// The guest's private disk.
    pub disk: Arc<File>,
    jail: Jail,
}

/// A VMM that runs, with its sockets pinned.
struct Parts {
    vmm: VmmProcess,
    ready: Ready,
    vsock: OwnedFd,
    nic: OwnedFd,
    meters: Meters,
    snapshotter: VmmSnapshotter,
    jail: Jail,
}

impl Vm {
    fn of(
        Parts { vmm, ready, vsock, nic, meters, snapshotter, jail }: Parts,
        spec: &VmSpec,
    ) -> Self {
        let disk = snapshotter.disk.clone();
        let (vsock, snapshotter) = (Arc::new(vsock), Arc::new(Mutex::new(snapshotter)));
        let socket = vsock.clone();
        let agent = AgentClient::over(move || dial(socket.clone()));
        let agent = agent.of_sandbox(vmm.exit_watch(), spec.process.clone(), &spec.limits);
        let (bindings, nic) = (Bindings::new(), Arc::new(nic));
        Self {
            vmm,
            ready,
            agent,
            bindings,
            passwd: None,
            vsock,
            nic,
            meters,
            snapshotter,
            disk,
            jail,
        }
    }

    /// Boots a guest or clones its template's snapshot, which is made first if need be.
    pub async fn start(
        installation: &Installation,
        spec: &SandboxSpec,
        jailed: bool,
        runner: &dyn ServiceRunner,
    ) -> Result<Self> {
        if spec.cold {
            return in_place(|| Boot::plan(installation, spec, jailed))?.launch().await;
        }
        let (boot, entry, found) = in_place(|| {
            let boot = Boot::plan(installation, spec, jailed)?;
            let entry =
                SnapshotCacheEntry::find(installation, spec.snapshot_key(), &boot.fingerprint()?);
            let found = entry.open();
            anyhow::Ok((boot, entry, found))
        })?;
        let (cached, _turn) = snapshot_turn::take_if_missing(&entry, found).await;
        if cached.as_ref().is_some_and(|cached| cached.was_idle) {
            let folder = entry.path().to_owned();
            spawn_blocking(move || WorkingSet::warm(&folder)).await?;
        }
        if let Some(cached) = &cached
            && let Some(bindings) = in_place(|| cached.bindings_if_intact())
        {
            match boot.restore(entry.path()).await {
                Ok(vm) if in_place(|| entry.holds(cached)) => {
                    return Ok(Self { bindings, passwd: in_place(|| cached.passwd()), ..vm });
                }
                // Its memory and its disk may have come from two snapshots.
                Ok(vm) => vm.stop().await,
                // If the snapshot is not to blame, the boot below meets the same cause.
                Err(error) => report::error(&error.context(snapshot_turn::NOT_RESTORED)),
            }
        }

        let folder = in_place(|| installation.home.create_run_dir())?;
        let bindings = match spec.template.settings.service {
            Some(_) => runner.take_snapshot(folder.path()).await?,
            None => boot.take_snapshot(folder.path()).await.map(|()| Bindings::new())?,
        };
        boot.profile_working_set(folder.path()).await?;
        let folder = spawn_blocking(move || {
            SnapshotCacheEntry::seal(folder.path(), &bindings)?;
            WorkingSet::warm(folder.path());
            anyhow::Ok((folder, bindings))
        });
        let (folder, bindings) = folder.await??;
        let vm = boot.restore(folder.path()).await?;
        let passwd = in_place(|| fs::read_to_string(folder.path().join(PASSWD))).ok();
        // Only now, so that nothing is kept that does not restore.
        in_place(|| entry.fill(&folder, cached.as_ref()))
            .context("cannot keep the template's snapshot")?;
        Ok(Self { bindings, passwd, ..vm })
    }

    /// Lists the limits that have slowed the VMM down so far.
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        self.vmm.with_timeout("the VMM's answer", BOOT_LIMIT, self.meters.limits_reached()).await
    }

    /// Returns the path of the guest's private disk, in a daemon's jail.
    pub fn disk_path(&self) -> PathBuf {
        self.jail.host_only_path(DISK)
    }

    /// Stops its vCPUs until [`Vm::wake`].
    pub async fn pause_vcpus(&self) -> Result<()> {
        self.with_snapshotter(VmmSnapshotter::pause_vcpus).await
    }

    /// Lets the vCPUs run, and sets the guest's clock. It is no error if the guest is running.
    pub async fn wake(&self) -> Result<()> {
        self.with_snapshotter(VmmSnapshotter::resume_vcpus).await?;
        self.ask(&refresh::request(Identity::Preserve)?).await.map(drop)
    }

    /// Ends the guest, and waits until its process and its disk have gone.
    pub async fn stop(self) {
        let Self { vmm, snapshotter, disk, jail, .. } = self;
        vmm.stop().await;
        // Freeing a large disk takes long.
        let _ = spawn_blocking(move || drop((jail, snapshotter, disk))).await;
    }

    /// Kills the guest and removes its jail, without waiting for the kernel to free the VM or its disk.
    pub fn abandon(self) {
        let Self { vmm, snapshotter, disk, jail, .. } = self;
        drop((vmm, jail));
        spawn_blocking(move || drop((snapshotter, disk)));
    }

    /// Runs `job` on a thread, where it carries on if this is cancelled. So the guest is never
    /// left paused halfway.
    ///
    /// The agent is asked to greet whoever restores the snapshot, which makes a restore quicker. A
    /// snapshot needs no consent from the guest, so it is taken even if the agent does not answer.
    pub async fn run_snapshot_job<T: Send + 'static>(
        &self,
        job: impl FnOnce(&VmmSnapshotter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let promise = timeout(GREETING_PROMISE_LIMIT, self.ask(&Request::GreetAgain));
        let _open_in_the_snapshot = promise.await;
        self.with_snapshotter(job).await
    }

    /// Runs a job that takes no snapshot on a thread, without a word with the guest.
    pub async fn with_snapshotter<T: Send + 'static>(
        &self,
        job: impl FnOnce(&VmmSnapshotter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let snapshotter = self.snapshotter.clone();
        let job = spawn_blocking(move || {
            job(&snapshotter.lock().unwrap_or_else(PoisonError::into_inner))
        });
        // Each request to the VMM has a time limit. The job as a whole has none, since it cannot be
        // stopped, and would go on to pause a guest that its caller took for running.
        match job.await? {
            Err(_) if self.vmm.exit_watch().has_exited() => Err(self.vmm.exit_watch().wait().await),
            outcome => outcome,
        }
    }

    async fn ask(&self, request: &Request) -> Result<Connection> {
        let stream =
            self.vmm.with_timeout("connecting to the agent", BOOT_LIMIT, self.dial()).await?;
        let mut connection = Connection::new(stream);
        self.vmm.with_timeout("the agent's answer", BOOT_LIMIT, connection.ask(request)).await?;
        Ok(connection)
    }

    /// Makes a new connection to the agent, however long that takes.
    pub fn dial(&self) -> impl Future<Output = Result<UnixStream>> + use<> {
        dial(self.vsock.clone())
    }

    /// Connects to the host's end of the guest's network link.
    pub async fn nic(&self) -> Result<UnixStream> {
        connect_nic(self.nic.clone()).await
    }

    /// Returns a function that does what [`Vm::nic`] does.
    pub fn nic_connector(&self) -> NicConnector {
        let socket = self.nic.clone();
        Box::new(move || Box::pin(connect_nic(socket.clone())))
    }
}

async fn connect_nic(socket: Arc<OwnedFd>) -> Result<UnixStream> {
    let link = UnixStream::connect(descriptor_path(&socket)).await;
    let link = link.context("cannot reach the guest's NIC")?;
    // By default it holds only three full frames. The kernel caps this.
    rustix::net::sockopt::set_socket_send_buffer_size(&link, 512 << 10)?;
    Ok(link)
}

async fn dial(vsock: Arc<OwnedFd>) -> Result<UnixStream> {
    let mut stream = UnixStream::connect(descriptor_path(&vsock)).await?;
    stream.write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes()).await?;
    ensure!(
        read_line(&mut stream).await?.starts_with(b"OK "),
        "the VMM refused a connection to the agent"
    );
    Ok(stream)
}

/// Reads the VMM's answer to `CONNECT`, and leaves what follows it, which comes from the guest.
async fn read_line(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < LONGEST_ANSWER {
        let mut next = [0; LONGEST_ANSWER];
        let peek = || Ok(recv(&*stream, &mut next, RecvFlags::PEEK)?.0);
        let waiting = stream.async_io(Interest::READABLE, peek).await?;
        let end = next[..waiting].iter().position(|byte| *byte == b'\n');
        // At the stream's end nothing is waiting, and the read of one byte fails.
        let part = &mut next[..end.map_or(waiting.max(1), |end| end + 1)];
        stream.read_exact(part).await?;
        line.extend_from_slice(part);
    }
    Ok(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_guests_bytes_after_the_vmms_answer_stay_unread_wherever_the_stream_is_cut() {
        let sent = b"OK 1073741824\nguest\n";
        for cut in 0..sent.len() {
            let (mut ours, mut theirs) = UnixStream::pair().unwrap();
            let send = async move {
                theirs.write_all(&sent[..cut]).await.unwrap();
                tokio::task::yield_now().await;
                theirs.write_all(&sent[cut..]).await.unwrap();
            };
            let (line, ()) = tokio::join!(read_line(&mut ours), send);
            assert_eq!(line.unwrap(), b"OK 1073741824\n");
            let mut rest = Vec::new();
            ours.read_to_end(&mut rest).await.unwrap();
            assert_eq!(rest, b"guest\n");
        }
    }

    #[tokio::test]
    async fn an_answer_that_is_cut_short_is_an_error() {
        let (mut ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(b"OK").await.unwrap();
        drop(theirs);
        assert_eq!(read_line(&mut ours).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
