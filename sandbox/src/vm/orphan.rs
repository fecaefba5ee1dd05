//! A VM that outlived the daemon that started it.
//!
//! All that the next one needs is beside its jail, where the VMM cannot change it.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::PoisonError;

use anyhow::{Context, Result};
use bellglass_protocol::Ready;
use rustix::fs::{AtFlags, CWD, linkat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::meters::Meters;
use super::{API, NIC, Parts, VSOCK, Vm};
use crate::Home;
use crate::child::Survivor;
use crate::jail::{self, Jail};
use crate::machine::Machine;
use crate::run_dir::descriptor_path;
use crate::snapshot::{DISK, IMAGE, Recorder, Traits};

const NOTE: &str = "sandbox.json";

#[derive(Serialize, Deserialize)]
struct Note<T> {
    ready: Ready,
    disk_len: u64,
    owners: T,
}

/// Dropping it ends the guest and deletes its disk.
pub struct Orphan {
    vmm: Survivor,
    jail: Jail,
    ready: Ready,
    disk_len: u64,
}

pub(super) fn keep_disks(
    jail: &Jail,
    disk: &File,
    (image, image_path): (&File, &Path),
) -> Result<()> {
    let link = |file, name| {
        linkat(CWD, descriptor_path(file), CWD, jail.beside(name), AtFlags::SYMLINK_FOLLOW)
    };
    link(disk, DISK).context("cannot link the guest's disk")?;
    // One on another file system is in the cache, from which nothing is removed.
    Ok(link(image, IMAGE).or_else(|_| symlink(image_path.canonicalize()?, jail.beside(IMAGE)))?)
}

impl Vm {
    /// Lets the next daemon adopt it, if it is a daemon's. `owners` comes back with its [`Orphan`].
    pub fn leave_note<T: Serialize>(&self, owners: impl FnOnce() -> T) -> Result<()> {
        if self.jail.is_lasting {
            let disk_len = self.recorder.lock().unwrap_or_else(PoisonError::into_inner).disk_len;
            let note = Note { ready: self.ready, disk_len, owners: owners() };
            fs::write(self.jail.beside(NOTE), serde_json::to_vec(&note)?)?;
        }
        Ok(())
    }
}

impl Orphan {
    /// Those with a note. Every other jail of `home`'s is cleared away, with its VMM.
    pub fn all<T: DeserializeOwned>(home: &Home) -> Result<Vec<(Self, T)>> {
        home.make_folder(&home.jails())?;
        let mut found = Vec::new();
        for folder in fs::read_dir(home.jails())? {
            let (jail, vmm) = Jail::inherit(folder?.path())?;
            let note = serde_json::from_slice(&fs::read(jail.beside(NOTE)).unwrap_or_default());
            if let (Some(vmm), Ok(Note { ready, disk_len, owners })) = (vmm, note) {
                found.push((Self { vmm, jail, ready, disk_len }, owners));
            }
        }
        Ok(found)
    }

    /// `traits` must have no limit that slows a VMM down, since that limit's meter is gone.
    pub async fn adopt(self, traits: &Traits) -> Result<Vm> {
        let Self { vmm, jail, ready, disk_len } = self;
        let recorder = Recorder {
            api: jail.pin_socket(API)?,
            root: jail.open_root()?,
            image: File::open(jail.beside(IMAGE)).context("its image is gone")?,
            disk: File::open(jail.beside(DISK))?,
            disk_len,
            memory_len: u64::from(traits.memory_mib) << 20,
        };
        let (vsock, nic) = (jail.pin_socket(VSOCK)?, jail.pin_socket(NIC)?);
        let (vmm, meters) = (Machine::adopt(jail::NAME, vmm)?, Meters::default());
        let vm = Vm::of(Parts { vmm, ready, vsock, nic, meters, recorder, jail }, traits);
        // The daemon may have died in the middle of a snapshot.
        vm.wake().await?;
        vm.recorder.lock().unwrap_or_else(PoisonError::into_inner).tidy();
        Ok(vm)
    }
}
