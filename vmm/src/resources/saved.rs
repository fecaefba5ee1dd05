//! The part of a VM's configuration that a snapshot carries, and the overrides that a load may
//! apply to it.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::{Error, VmResources};
use crate::config::{self, HugePages, Invalid, PagesOnLoad, SnapshotLoad, ensure};
use crate::mmds::Store;

/// The machine and device configuration in a snapshot. It is made of the API's own structures,
/// which never lose a field.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedConfig {
    pub machine: config::Machine,
    drives: Vec<config::Drive>,
    nics: Vec<config::Nic>,
    vsock: Option<config::Vsock>,
    entropy: Option<config::Entropy>,
    balloon: Option<config::Balloon>,
    mmds: Option<config::Mmds>,
}

impl SavedConfig {
    /// Applies the overrides and the memory options of a load request.
    pub fn adapt(&mut self, load: &SnapshotLoad) -> Result<(), Invalid> {
        let absent = |kind, id: &str| {
            Invalid(format!("there is an override for {kind} {id:?}, but the snapshot has none"))
        };
        for change in &load.drive_overrides {
            let drive = self.drives.iter_mut().find(|drive| drive.drive_id == change.drive_id);
            let drive = drive.ok_or_else(|| absent("drive", &change.drive_id))?;
            drive.path_on_host = change.path_on_host.clone();
        }
        for change in &load.network_overrides {
            let id = &change.iface_id;
            let nic = self.nics.iter_mut().find(|nic| nic.iface_id == *id);
            let nic = nic.ok_or_else(|| absent("interface", id))?;
            ensure!(
                nic.uds_path.is_some() == change.uds_path.is_some(),
                "interface {id:?} cannot move between a TAP device and a socket, whose offloads differ"
            );
            nic.host_dev_name = change.host_dev_name.clone();
            nic.uds_path = change.uds_path.clone();
        }
        if let Some(change) = &load.vsock_override {
            let vsock = self.vsock.as_mut().ok_or_else(|| absent("device", "vsock"))?;
            vsock.uds_path = change.uds_path.clone();
        }

        self.machine.track_dirty_pages = load.track_dirty_pages || load.enable_diff_snapshots;
        self.machine.huge_pages = match load.huge_pages {
            PagesOnLoad::Snapshot => self.machine.huge_pages,
            PagesOnLoad::None => HugePages::None,
            PagesOnLoad::Transparent => HugePages::Transparent,
            PagesOnLoad::Explicit => HugePages::Explicit,
        };
        ensure!(
            self.machine.huge_pages != HugePages::Explicit
                || load.memory()?.0 == config::BackendType::Uffd,
            "a file cannot be mapped in 2M huge pages; use the Uffd back end, or set huge_pages to None"
        );
        Ok(())
    }
}

impl VmResources {
    /// Returns the configuration to store in a snapshot.
    pub fn save(&self) -> SavedConfig {
        let all = self.describe();
        SavedConfig {
            machine: all.machine_config,
            drives: all.drives,
            nics: all.network_interfaces,
            vsock: all.vsock,
            entropy: all.entropy,
            balloon: all.balloon,
            mmds: all.mmds_config,
        }
    }

    /// Applies a snapshot's configuration, and opens the files and sockets that it names. A state
    /// file is trusted no more than a request, so it passes the same checks.
    pub fn restore(
        &mut self,
        saved: SavedConfig,
        metadata: &Arc<Mutex<Store>>,
    ) -> Result<(), Error> {
        let SavedConfig { machine, drives, nics, vsock, entropy, balloon, mmds } = saved;
        self.set_machine(machine)?;
        for drive in drives {
            self.put_drive(drive)?;
        }
        for nic in nics {
            self.put_nic(nic)?;
        }
        if let Some(vsock) = vsock {
            self.set_vsock(vsock)?;
        }
        self.entropy = entropy;
        if let Some(balloon) = balloon {
            self.set_balloon(balloon)?;
        }
        if let Some(mmds) = mmds {
            self.set_mmds(mmds, metadata.clone())?;
        }
        Ok(())
    }
}
