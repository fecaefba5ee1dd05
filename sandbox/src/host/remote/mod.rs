//! A VM on an emulated host of its own, as this machine sees it.
//!
//! That host sees no folder of this machine's, only drives: the template's image, a blank one to
//! record the VM on, and the snapshot to start from. It may write to the last only while it makes a
//! template's. The policy, the secrets, the network stack and the audit log all stay on this side.

mod far_end;
mod recorder;

use std::fs::{self, File};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellglass_protocol::{Exec, Ready};
use tokio::io::DuplexStream;
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub use self::far_end::serve;
use self::far_end::{BLANK_DISK, ORDER, Order, Way};
use self::recorder::RemoteRecorder;
use super::emulated::Drive;
use super::tunnel::{Answer, Question, Socket, Tunnel};
use super::{EmulatedHost, Emulator};
use crate::guest::Guest;
use crate::installation::CLI;
use crate::limits::{DEFAULT_DISK_SIZE, Limit, Limits, blank_disk};
use crate::machine::Killer;
use crate::refresh::Persona;
use crate::run_dir::{RunDir, descriptor_path};
use crate::setup::{Artifact, qemu};
use crate::snapshot::{Record, STORE, Slot, Snapshot, Traits, fingerprint};
use crate::vm::{Boot, SNAPSHOT_LIMIT};
use crate::{Installation, SandboxConfig, Size, disk};

/// What the emulated host needs for itself: its kernel, our files, and room to cache its disk.
const HOST_MIB: u32 = 512;

const ANSWER_LIMIT: Duration = Duration::from_secs(60);

const OUT_OF_TURN: &str = "the emulated host answered another question";

/// Dropping it ends the emulated host.
pub struct RemoteVm {
    pub ready: Ready,
    pub guest: Guest,
    emulator: Emulator,
    tunnel: Arc<Tunnel>,
    limits: Limits,
    /// Locked for a whole snapshot, since there is one drive for them all.
    pub(super) recorder: Arc<Mutex<RemoteRecorder>>,
}

impl RemoteVm {
    /// As [`Vm::start`](crate::vm::Vm::start). The snapshots are kept beside the native ones.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        let (template, cache) = (&config.template, &installation.cache);
        let (traits, image) = (Traits::of(config, cache), template.image(cache)?);
        let order = |way| Order { traits: traits.clone(), jailed: config.jailed, way };
        let (name, settings) = (template.name().clone(), template.settings.clone());
        if config.cold {
            return Self::launch(installation, order(Way::Boot(name, settings)), &image, None)
                .await;
        }
        let host = [cache.require(Artifact::StockKernel)?, qemu::require(cache)?];
        let boot = Boot::plan(installation, config)?.fingerprint()?;
        let slot =
            Slot::find(installation, config, &fingerprint::of(&[&host[0], &host[1]], &boot)?);

        let (kept, restore) = (slot.open(), order(Way::Restore(Persona::New)));
        if kept.as_ref().is_some_and(|kept| kept.is_intact())
            && let Ok(vm) = Self::launch(installation, restore, &image, Some(slot.path())).await
        {
            return Ok(vm);
        }
        let folder = RunDir::create(&installation.home)?;
        let store = File::create_new(folder.path().join(STORE))?;
        disk::format_from(&blank_disk::find(installation, Some(room(&traits)))?, &store)?;
        let take = order(Way::TakeSnapshot(name, settings));
        let vm = Self::launch(installation, take, &image, Some(folder.path())).await?;
        let folder = spawn_blocking(move || Slot::seal(folder.path()).map(|()| folder)).await??;
        slot.fill(&folder, kept.as_ref()).context("cannot keep the template's snapshot")?;
        Ok(vm)
    }

    /// As [`Vm::restore`](crate::vm::Vm::restore), from a folder that holds a store.
    pub async fn restore(
        installation: &Installation,
        Snapshot { folder, image, traits }: &Snapshot<'_>,
        jailed: bool,
        persona: Persona,
    ) -> Result<Self> {
        let order = Order { traits: traits.clone(), jailed, way: Way::Restore(persona) };
        Self::launch(installation, order, image, Some(folder)).await
    }

    async fn launch(
        installation: &Installation,
        order: Order,
        image: &Path,
        snapshot: Option<&Path>,
    ) -> Result<Self> {
        let Order { traits, way, .. } = &order;
        let Traits { memory_mib, limits, .. } = *traits;
        let image =
            File::open(image).with_context(|| format!("cannot read {}", image.display()))?;
        let (room, recording) = (room(traits), tempfile::tempfile_in(installation.home.runs())?);
        recording.set_len(room.0)?;
        let blank = blank_disk::find(installation, Some(room))?;
        let mut drives = vec![
            Drive { path: descriptor_path(&image), writable: false },
            Drive { path: descriptor_path(&recording), writable: true },
        ];
        let writable = matches!(way, Way::TakeSnapshot(..));
        drives.extend(snapshot.map(|folder| Drive { path: folder.join(STORE), writable }));

        let folder = RunDir::create(&installation.home)?;
        fs::write(folder.path().join(ORDER), serde_json::to_vec(&order)?)?;
        let mut files = vec![(folder.path().join(ORDER), ORDER.into())];
        if !matches!(way, Way::Restore(_)) {
            files.push((blank_disk::find(installation, limits.disk_size)?, BLANK_DISK.into()));
        }
        let host = EmulatedHost {
            // Its page tables and page descriptors grow with the guest.
            memory_mib: memory_mib + memory_mib / 16 + HOST_MIB,
            jailed: order.jailed,
            scratch_size: Some(room),
            drives,
            files,
            ..EmulatedHost::default()
        };
        let (emulator, far_end) = host.run(installation, Exec::new([CLI, "tunnel"])).await?;
        let tunnel = Tunnel::open(far_end);
        let ready = match tunnel.ask(Question::Ready).await {
            Ok(Answer::Ready(ready)) => ready,
            other => {
                emulator.stop().await;
                return other.and_then(|_| bail!(OUT_OF_TURN));
            }
        };
        let near_end = tunnel.clone();
        let guest = Guest::over(move || {
            let tunnel = near_end.clone();
            async move { tunnel.connect(Socket::Agent).await }
        });
        let guest = guest.of_sandbox(tunnel.ending.clone(), order.traits.process, &limits);
        let runtime = Handle::current();
        let recorder = RemoteRecorder { tunnel: tunnel.clone(), runtime, image, recording, blank };
        Ok(Self { ready, guest, emulator, tunnel, limits, recorder: Arc::new(recorder.into()) })
    }

    pub async fn nic(&self) -> Result<DuplexStream> {
        self.tunnel.connect(Socket::Nic).await
    }

    /// The emulated host's own disk, which holds the guest's.
    pub fn disk(&self) -> &Arc<File> {
        self.emulator.scratch()
    }

    pub fn killer(&self) -> Killer {
        self.emulator.killer()
    }

    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        if !self.limits.can_slow() {
            return Ok(Vec::new());
        }
        match self.ask(Question::Limits).await? {
            Answer::Limits(limits) => Ok(limits),
            _ => bail!(OUT_OF_TURN),
        }
    }

    /// As [`Vm::hold`](crate::vm::Vm::hold).
    pub async fn hold(&self) -> Result<()> {
        self.ask(Question::Hold).await.map(drop)
    }

    pub async fn wake(&self) -> Result<()> {
        self.ask(Question::Wake).await.map(drop)
    }

    async fn ask(&self, question: Question) -> Result<Answer> {
        timeout(ANSWER_LIMIT, self.tunnel.ask(question))
            .await
            .context("the emulated host is silent")?
    }

    /// As [`Vm::record`](crate::vm::Vm::record).
    pub async fn record<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Record) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let recorder = self.recorder.clone();
        let job =
            spawn_blocking(move || job(&*recorder.lock().unwrap_or_else(PoisonError::into_inner)));
        // The far end's own limit comes first, since it can say more.
        timeout(SNAPSHOT_LIMIT + ANSWER_LIMIT, job)
            .await
            .context("the emulated host is silent")??
    }

    pub async fn stop(self) {
        self.emulator.stop().await;
    }
}

/// The size of a sparse disk that holds a full guest's disk and its memory.
fn room(Traits { limits, memory_mib, .. }: &Traits) -> Size {
    let guest = limits.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0 + (u64::from(*memory_mib) << 20);
    Size((guest + guest / 16).next_multiple_of(1 << 30) + (1 << 30))
}
