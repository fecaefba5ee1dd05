//! The jails that an earlier daemon left, and the VMMs that may still run in them.
//!
//! All that the next daemon needs is beside each jail, where the VMM cannot change it. Nothing here
//! ends a VMM or deletes its disk except [`OrphanedJail::destroy`].

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::PoisonError;

use anyhow::{Context, Result};
use bellglass_core::child::DetachedProcess;
use bellglass_core::run_dir::descriptor_path;
use bellglass_core::{VmSpec, in_place, versioned};
use bellglass_protocol::Ready;
use bellglass_storage::snapshot::{BASE, DISK, IMAGE};
use rustix::fs::{AtFlags, CWD, linkat};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::meters::{MeteredFiles, Meters};
use super::{API, METRICS, NIC, Parts, VSOCK, Vm};
use crate::jail::{self, Jail};
use crate::process::VmmProcess;
use crate::vmm_snapshotter::VmmSnapshotter;

const NOTE: &str = "sandbox.json";
const NOTE_FORMAT: u32 = 1;

/// The file that makes a VM adoptable. The sandbox layer's own part of it is `sandbox_state`.
#[derive(Serialize, Deserialize)]
pub struct AdoptionRecord {
    ready: Ready,
    disk_len: u64,
    #[serde(rename = "owners")]
    pub sandbox_state: Value,
}

/// A jail whose daemon has gone.
pub struct OrphanedJail {
    folder: PathBuf,
    /// The VMM, unless it has ended.
    vmm: Option<DetachedProcess>,
}

/// Links the VMM's files beside its jail, so that the next daemon need not trust what is inside.
pub(super) fn keep_files(
    jail: &Jail,
    disk: &File,
    (image, image_path): (&File, &Path),
    metrics: Option<&File>,
) -> Result<()> {
    let link = |file, name| {
        linkat(CWD, descriptor_path(file), CWD, jail.host_only_path(name), AtFlags::SYMLINK_FOLLOW)
    };
    link(disk, DISK).context("cannot link the guest's disk")?;
    if let Some(metrics) = metrics {
        link(metrics, METRICS).context("cannot link the VMM's metrics")?;
    }
    // An image on another file system is in the cache, from which `setup` removes nothing that a
    // VMM has open.
    Ok(link(image, IMAGE)
        .or_else(|_| symlink(image_path.canonicalize()?, jail.host_only_path(IMAGE)))?)
}

/// Links the memory file that the VMM runs from beside its jail. If that fails, the next daemon saves
/// all of the guest's memory instead of a layer.
pub(super) fn keep_base(jail: &Jail, base: Option<&File>) {
    let link = |base| {
        linkat(CWD, descriptor_path(base), CWD, jail.host_only_path(BASE), AtFlags::SYMLINK_FOLLOW)
    };
    let _ = base.map(link);
}

impl Vm {
    /// Lets the next daemon adopt this VM. `sandbox_state` comes back from [`OrphanedJail::note`].
    pub fn write_adoption_record(&self, sandbox_state: Value) -> Result<()> {
        let disk_len = self.disk.metadata()?.len();
        let note = versioned::to_json(
            NOTE_FORMAT,
            &AdoptionRecord { ready: self.ready, disk_len, sandbox_state },
        )?;
        let partial = self.jail.host_only_path("sandbox.partial");
        fs::write(&partial, note)?;
        Ok(fs::rename(partial, self.jail.host_only_path(NOTE))?)
    }

    /// Completes an adoption. From now on, dropping this VM ends it and deletes its disk.
    pub fn take_ownership(&mut self) {
        self.vmm.take_ownership();
        self.jail.take_ownership();
    }
}

impl OrphanedJail {
    /// Opens a jail's folder, and looks for its VMM.
    pub fn open(folder: PathBuf) -> Result<Self> {
        let vmm = Jail::inherit(folder.clone())?.find_vmm()?;
        Ok(Self { folder, vmm })
    }

    /// Returns the jail's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the path of the guest's private disk.
    pub fn disk(&self) -> PathBuf {
        self.folder.join(DISK)
    }

    /// Says whether the VMM still exists.
    pub fn has_vmm(&self) -> bool {
        self.vmm.as_ref().is_some_and(|vmm| !vmm.has_ended())
    }

    /// Reads the adoption record. A jail has none until its sandbox is in the database, so no
    /// client knows of such a one.
    pub fn note(&self) -> Result<Option<AdoptionRecord>> {
        let json = match fs::read(self.folder.join(NOTE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            json => json?,
        };
        let note = versioned::from_json(NOTE_FORMAT, &json);
        note.map(Some).with_context(|| format!("cannot read its {NOTE}"))
    }

    /// Stops the VMM until a daemon adopts it, since nothing holds it to its limits meanwhile.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    /// Ends the VMM and deletes its disk. Blocks.
    pub fn destroy(&self) -> Result<()> {
        self.signal(Signal::KILL);
        fs::remove_dir_all(&self.folder)
            .with_context(|| format!("cannot remove {}", self.folder.display()))
    }

    /// Connects to the VM. Until [`Vm::take_ownership`], dropping the result leaves the VM as it is.
    pub async fn adopt(&self, spec: &VmSpec) -> Result<Vm> {
        let process = self.vmm.as_ref().context("the VMM has ended")?.try_clone()?;
        process.signal(Signal::CONT);
        let (jail, ready, snapshotter, metrics) = in_place(|| {
            let note = self.note()?.with_context(|| format!("its {NOTE} is gone"))?;
            let jail = Jail::inherit(self.folder.clone())?;
            let open = |name| File::open(jail.host_only_path(name));
            let snapshotter = VmmSnapshotter {
                api: jail.pin_socket(API)?,
                root: jail.open_root()?,
                image: open(IMAGE).context("the guest's image is gone")?,
                base: open(BASE).ok(),
                disk: open(DISK).context("the guest's disk is gone")?.into(),
                disk_len: note.disk_len,
                memory_len: u64::from(spec.memory_mib) << 20,
            };
            let metrics = spec.limits.limit_disk_rate().then(|| open(METRICS)).transpose()?;
            anyhow::Ok((jail, note.ready, snapshotter, metrics))
        })?;
        let (vsock, nic) = (jail.pin_socket(VSOCK)?, jail.pin_socket(NIC)?);
        let vmm = VmmProcess::adopt(jail::NAME, process)?;
        let files = MeteredFiles { api: &snapshotter.api, disk: &snapshotter.disk, metrics };
        let meters = Meters::start(spec, &vmm, files).await?;
        let vm = Vm::of(Parts { vmm, ready, vsock, nic, meters, snapshotter, jail }, spec);
        // The daemon may have died while the guest was frozen, or in the middle of a snapshot.
        vm.wake().await?;
        in_place(|| vm.snapshotter.lock().unwrap_or_else(PoisonError::into_inner).tidy());
        Ok(vm)
    }

    fn signal(&self, signal: Signal) {
        if let Some(vmm) = &self.vmm {
            vmm.signal(signal);
        }
    }
}
