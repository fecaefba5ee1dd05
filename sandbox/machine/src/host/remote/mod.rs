//! A VM on an emulated host of its own, as this machine sees it.
//!
//! That host sees no folder of this machine's, only drives: the template's image, a blank one to
//! record the VM on, the snapshot to start from, and the template's snapshot if the other is a layer
//! over that. It may write to a snapshot only while it makes a template's.
//! The policy, the secrets, the network stack and the audit log all stay on this side.

mod nic;
mod server;
mod snapshotter;

use std::fs::{self, File};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellglass_agent_client::AgentClient;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::limits::{DEFAULT_DISK_SIZE, Limit, Limits};
use bellglass_core::run_dir::descriptor_path;
use bellglass_core::{Kernel, SaveMode, VmSpec, in_place, report};
use bellglass_egress::{Bindings, NicConnector};
use bellglass_policy::Size;
use bellglass_protocol::{Exec, Ready};
use bellglass_setup::installation::CLI;
use bellglass_setup::{Artifact, Installation, blank_disk, disk, qemu};
use bellglass_storage::snapshot::{
    STORE, SavedMemory, Snapshot, SnapshotCacheEntry, SnapshotKey, Snapshotter, fingerprint,
};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub use self::server::serve;
use self::server::{BLANK_DISK, START_REQUEST, StartMode, StartRequest, Stored};
use self::snapshotter::RemoteSnapshotter;
use super::emulated::{Drive, EmulatedHost, Emulator};
use super::tunnel::{Request, Response, Socket, Tunnel};
use crate::backend::ServiceRunner;
use crate::process::Killer;
use crate::snapshot_turn;
use crate::spec::SandboxSpec;
use crate::vm::{Boot, SNAPSHOT_LIMIT};

/// What the emulated host needs for itself: its kernel, our files, and room to cache its disk.
const HOST_MIB: u32 = 512;

const ANSWER_LIMIT: Duration = Duration::from_secs(60);

const OUT_OF_TURN: &str = "the emulated host answered another question";

/// A VM with the emulated host that it runs on. Dropping it ends both.
pub struct RemoteVm {
    pub ready: Ready,
    pub agent: AgentClient,
    /// The addresses for names that its guest has from its template's snapshot.
    pub(crate) bindings: Bindings,
    emulator: Emulator,
    tunnel: Arc<Tunnel>,
    limits: Limits,
    /// Locked for a whole snapshot, since there is one drive for them all.
    pub(crate) snapshotter: Arc<Mutex<RemoteSnapshotter>>,
}

impl RemoteVm {
    /// Returns what a VM that starts from `spec` on an emulated host keeps through a pause.
    pub fn describe(installation: &Installation, spec: &SandboxSpec) -> VmSpec {
        VmSpec { emulated: true, ..spec.vm_spec(&installation.cache) }
    }

    /// Boots a guest or clones its template's snapshot, which is kept beside the native ones.
    pub async fn start(
        installation: &Installation,
        sandbox: &SandboxSpec,
        jailed: bool,
        runner: &dyn ServiceRunner,
    ) -> Result<Self> {
        let (template, cache) = (&sandbox.template, &installation.cache);
        let spec = in_place(|| Self::describe(installation, sandbox));
        let image = in_place(|| template.image(cache))?;
        let request = |mode| StartRequest { spec: spec.clone(), jailed, mode };
        let (name, settings) = (template.name().clone(), template.settings.clone());
        if sandbox.cold {
            let boot = request(StartMode::Boot(name, settings));
            return Self::launch(installation, boot, &image, None).await;
        }
        let fingerprint = in_place(|| {
            let host = [cache.require(Artifact::StockKernel)?, qemu::require(cache)?];
            let boot = Boot::plan(installation, sandbox, jailed)?.fingerprint()?;
            fingerprint::of(&[&host[0], &host[1]], &boot)
        })?;
        let key = SnapshotKey { emulated: true, ..sandbox.snapshot_key() };
        let entry = SnapshotCacheEntry::find(installation, key, &fingerprint);

        let (cached, _turn) =
            snapshot_turn::take_if_missing(&entry, in_place(|| entry.open())).await;
        let restore =
            || request(StartMode::Restore(SaveMode::Full, Identity::Regenerate, Stored::Template));
        if let Some(bindings) = in_place(|| cached.as_ref()?.bindings_if_intact()) {
            match Self::launch(
                installation,
                restore(),
                &image,
                Some((entry.path(), SavedMemory::Template)),
            )
            .await
            {
                Ok(vm) => return Ok(Self { bindings, ..vm }),
                Err(error) => report::error(&error.context(snapshot_turn::NOT_RESTORED)),
            }
        }
        let folder = in_place(|| installation.home.create_run_dir())?;
        let (first_start, bindings) = if settings.service.is_some() {
            (restore(), runner.take_snapshot(folder.path()).await?)
        } else {
            in_place(|| {
                let store = File::create_new(folder.path().join(STORE))?;
                disk::format_from(&blank_disk::find(installation, Some(room(&spec)))?, &store)
            })?;
            (request(StartMode::TakeSnapshot(name, settings)), Bindings::new())
        };
        let vm = Self::launch(
            installation,
            first_start,
            &image,
            Some((folder.path(), SavedMemory::Template)),
        )
        .await?;
        let seal =
            move || SnapshotCacheEntry::seal(folder.path(), &bindings).map(|()| (folder, bindings));
        let (folder, bindings) = spawn_blocking(seal).await??;
        in_place(|| entry.fill(&folder, cached.as_ref()))
            .context("cannot keep the template's snapshot")?;
        Ok(Self { bindings, ..vm })
    }

    /// Restores a guest from a folder that holds a store.
    pub async fn restore(
        installation: &Installation,
        Snapshot { folder, image, memory, spec }: &Snapshot<'_>,
        jailed: bool,
        mode: SaveMode,
        identity: Identity,
    ) -> Result<Self> {
        // A guest that boots has no use for its memory.
        let memory = if mode == SaveMode::Full { memory.clone() } else { SavedMemory::Whole };
        let stored = match memory {
            SavedMemory::Whole => Stored::Whole,
            SavedMemory::Template => Stored::Template,
            SavedMemory::LayerOver(_) => Stored::Layer,
        };
        let mode = StartMode::Restore(mode, identity, stored);
        let request = StartRequest { spec: spec.clone(), jailed, mode };
        Self::launch(installation, request, image, Some((folder, memory))).await
    }

    async fn launch(
        installation: &Installation,
        request: StartRequest,
        image: &Path,
        snapshot: Option<(&Path, SavedMemory)>,
    ) -> Result<Self> {
        let StartRequest { spec, mode, .. } = &request;
        let VmSpec { memory_mib, limits, .. } = *spec;
        let room = room(spec);
        let (image, recording, blank) = in_place(|| {
            let image =
                File::open(image).with_context(|| format!("cannot read {}", image.display()))?;
            let recording = tempfile::tempfile_in(installation.home.runs())?;
            recording.set_len(room.0)?;
            anyhow::Ok((image, recording, blank_disk::find(installation, Some(room))?))
        })?;
        let mut drives = vec![
            Drive { path: descriptor_path(&image), writable: false },
            Drive { path: descriptor_path(&recording), writable: true },
        ];
        let writable = matches!(mode, StartMode::TakeSnapshot(..));
        let mut base = None;
        if let Some((folder, memory)) = snapshot {
            // A drive is given by its descriptor, so that it is the very file that a pause names.
            let mut store = folder.join(STORE);
            let mut under = None;
            match memory {
                SavedMemory::Whole => {}
                SavedMemory::Template => {
                    store = descriptor_path(base.insert(in_place(|| File::open(&store))?));
                }
                SavedMemory::LayerOver(path) => {
                    under = Some(descriptor_path(base.insert(in_place(|| File::open(path))?)));
                }
            }
            drives.push(Drive { path: store, writable });
            drives.extend(under.map(|path| Drive { path, writable: false }));
        }

        let folder = in_place(|| installation.home.create_run_dir())?;
        let json = serde_json::to_vec(&request)?;
        in_place(|| fs::write(folder.path().join(START_REQUEST), json))?;
        let mut files = vec![(folder.path().join(START_REQUEST), START_REQUEST.into())];
        if matches!(mode, StartMode::Boot(..) | StartMode::TakeSnapshot(..)) {
            let packed = in_place(|| blank_disk::find(installation, limits.disk_size))?;
            files.push((packed, BLANK_DISK.into()));
        }
        let host = EmulatedHost {
            // Its page tables and page descriptors grow with the guest.
            memory_mib: memory_mib + memory_mib / 16 + HOST_MIB,
            jailed: request.jailed,
            scratch_size: Some(room),
            drives,
            files,
            full_kernel: spec.kernel == Kernel::Full
                && !matches!(mode, StartMode::Restore(SaveMode::Full, ..)),
            ..EmulatedHost::default()
        };
        let (emulator, server) = host.run(installation, Exec::new([CLI, "tunnel"])).await?;
        let tunnel = Tunnel::open(server);
        let ready = match tunnel.ask(Request::Ready).await {
            Ok(Response::Ready(ready)) => ready,
            other => {
                emulator.stop().await;
                return other.and_then(|_| bail!(OUT_OF_TURN));
            }
        };
        let client = tunnel.clone();
        let agent = AgentClient::over(move || {
            let tunnel = client.clone();
            async move { tunnel.connect(Socket::Agent).await }
        });
        let agent = agent.of_sandbox(tunnel.exit_watch.clone(), request.spec.process, &limits);
        let runtime = Handle::current();
        let snapshotter =
            RemoteSnapshotter { tunnel: tunnel.clone(), runtime, image, base, recording, blank };
        Ok(Self {
            ready,
            agent,
            bindings: Bindings::new(),
            emulator,
            tunnel,
            limits,
            snapshotter: Arc::new(snapshotter.into()),
        })
    }

    /// Returns a function that connects to the host's end of the guest's network link.
    pub fn nic_connector(&self) -> NicConnector {
        let tunnel = self.tunnel.clone();
        Box::new(move || Box::pin(nic::connect(tunnel.clone())))
    }

    /// Returns the emulated host's own disk, which holds the guest's.
    pub fn disk(&self) -> &Arc<File> {
        self.emulator.scratch()
    }

    /// Returns a handle that ends the emulated host at once.
    pub fn killer(&self) -> Killer {
        self.emulator.killer()
    }

    /// Asks which limits have slowed the VMM down so far.
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        if !self.limits.can_slow() {
            return Ok(Vec::new());
        }
        match self.ask(Request::Limits).await? {
            Response::Limits(limits) => Ok(limits),
            _ => bail!(OUT_OF_TURN),
        }
    }

    /// Stops the guest's vCPUs until [`RemoteVm::wake`].
    pub async fn pause_vcpus(&self) -> Result<()> {
        self.ask(Request::Pause).await.map(drop)
    }

    /// Lets the guest's vCPUs run, and sets its clock.
    pub async fn wake(&self) -> Result<()> {
        self.ask(Request::Wake).await.map(drop)
    }

    async fn ask(&self, request: Request) -> Result<Response> {
        timeout(ANSWER_LIMIT, self.tunnel.ask(request))
            .await
            .context("the emulated host is silent")?
    }

    /// Runs `job` on a thread, where it carries on if this is cancelled.
    pub async fn run_snapshot_job<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Snapshotter) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let snapshotter = self.snapshotter.clone();
        let job = spawn_blocking(move || {
            job(&*snapshotter.lock().unwrap_or_else(PoisonError::into_inner))
        });
        // The server's own limit comes first, since it can say more.
        timeout(SNAPSHOT_LIMIT + ANSWER_LIMIT, job)
            .await
            .context("the emulated host is silent")??
    }

    /// Ends the emulated host, and waits until it has gone.
    pub async fn stop(self) {
        self.emulator.stop().await;
    }
}

/// Returns the size of a sparse disk that holds a full guest's disk and its memory.
fn room(VmSpec { limits, memory_mib, .. }: &VmSpec) -> Size {
    let guest = limits.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0 + (u64::from(*memory_mib) << 20);
    Size((guest + guest / 16).next_multiple_of(1 << 30) + (1 << 30))
}
