//! Starts fake guests, and finds those that an earlier process left.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use bellglass_agent_client::auditor::BoxFuture;
use bellglass_agent_client::refresh::Identity;
use bellglass_core::run_dir::RunDir;
use bellglass_core::{SaveMode, VmSpec};
use bellglass_machine::{HostProfile, MicroVm, OrphanedVm, SandboxSpec, ServiceRunner, VmBackend};
use bellglass_setup::Installation;
use bellglass_storage::snapshot::{DISK, IMAGE, MEMORY, Snapshot};

use crate::guest::{Faults, read_if_present, read_marker, write_marker};
use crate::vm::{FakeVm, NOTE};

type Starting<'a> = BoxFuture<'a, Result<Box<dyn MicroVm>>>;

/// The host of fake guests.
pub struct FakeHost {
    /// What goes wrong on it.
    pub faults: Arc<dyn Faults>,
}

impl FakeHost {
    /// Makes a jail with a guest that has these markers.
    fn launch(
        &self,
        installation: &Installation,
        spec: &VmSpec,
        image: &Path,
        memory: u64,
        disk: u64,
    ) -> Result<Box<dyn MicroVm>> {
        self.faults.attempt("make a jail")?;
        let jail = RunDir::create_in(&installation.home.jails())?;
        fs::hard_link(image, jail.path().join(IMAGE))?;
        write_marker(&jail.path().join(DISK), disk)?;
        self.faults.attempt("start the VMM")?;
        write_marker(&jail.path().join(MEMORY), memory)?;
        FakeVm::connect(jail, true, spec, self.faults.clone())
    }
}

impl VmBackend for FakeHost {
    fn profile(&self) -> HostProfile {
        HostProfile {
            is_emulated: false,
            is_jailed: false,
            can_adopt: true,
            copies_while_saving: 1,
            is_spare_costly: false,
        }
    }

    fn check_saved(&self, _: &VmSpec) -> Result<()> {
        self.faults.attempt("read a saved guest")
    }

    fn start<'a>(
        &'a self,
        installation: &'a Installation,
        spec: &'a SandboxSpec,
        _: &'a dyn ServiceRunner,
    ) -> Starting<'a> {
        Box::pin(async move {
            let image = spec.template.image(&installation.cache)?;
            self.launch(installation, &self.describe(installation, spec), &image, 0, 0)
        })
    }

    fn restore<'a>(
        &'a self,
        installation: &'a Installation,
        Snapshot { folder, image, spec, .. }: &'a Snapshot<'a>,
        mode: SaveMode,
        _: Identity,
    ) -> Starting<'a> {
        Box::pin(async move {
            let disk = read_marker(&folder.join(DISK))?;
            let memory = match mode {
                SaveMode::Full => read_marker(&folder.join(MEMORY))?,
                SaveMode::Filesystem => disk,
            };
            self.launch(installation, spec, image, memory, disk)
        })
    }

    fn open_orphan(&self, folder: PathBuf) -> Result<Arc<dyn OrphanedVm>> {
        self.faults.reach("open a jail");
        Ok(Arc::new(FakeOrphan { folder, faults: self.faults.clone() }))
    }
}

struct FakeOrphan {
    folder: PathBuf,
    faults: Arc<dyn Faults>,
}

impl OrphanedVm for FakeOrphan {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn disk(&self) -> PathBuf {
        self.folder.join(DISK)
    }

    fn has_vmm(&self) -> bool {
        self.folder.join(MEMORY).exists()
    }

    fn sandbox_state(&self) -> Result<Option<serde_json::Value>> {
        ensure!(self.faults.can_read_jail(), "the fake host cannot read the jail");
        let note = read_if_present(&self.folder.join(NOTE))?;
        Ok(note.map(|note| serde_json::from_str(&note)).transpose()?)
    }

    /// A fake guest does nothing unasked, so there is nothing to stop.
    fn freeze(&self) {}

    fn destroy(&self) -> Result<()> {
        self.faults.reach("destroy an orphan");
        let _ = fs::remove_file(self.folder.join(MEMORY));
        self.faults.reach("delete an orphan's jail");
        Ok(fs::remove_dir_all(&self.folder)?)
    }

    fn adopt<'a>(&'a self, spec: &'a VmSpec) -> Starting<'a> {
        Box::pin(async move {
            self.faults.attempt("adopt")?;
            ensure!(self.has_vmm(), "the fake VMM has ended");
            let jail = RunDir::inherit(self.folder.clone())?;
            FakeVm::connect(jail, false, spec, self.faults.clone())
        })
    }
}
