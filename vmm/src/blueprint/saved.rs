//! The part of a blueprint that a snapshot carries, and how a load may change it.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::{Blueprint, Error};
use crate::config::{self, HugePages, Invalid, PagesOnLoad, SnapshotLoad, ensure};
use crate::mmds::Store;

/// These are the API's own structures, which never lose a field.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Saved {
    pub machine: config::Machine,
    drives: Vec<config::Drive>,
    nics: Vec<config::Nic>,
    vsock: Option<config::Vsock>,
    entropy: Option<config::Entropy>,
    balloon: Option<config::Balloon>,
    mmds: Option<config::Mmds>,
}

impl Saved {
    pub fn adapt(&mut self, load: &SnapshotLoad) -> Result<(), Invalid> {
        let absent = |kind, id: &str| {
            Invalid(format!("there is an override for {kind} {id:?}, but the snapshot has none"))
        };
        for change in &load.drive_overrides {
            let drive = self.drives.iter_mut().find(|drive| drive.drive_id == change.drive_id);
            drive.ok_or_else(|| absent("drive", &change.drive_id))?.path_on_host =
                change.path_on_host.clone();
        }
        for change in &load.network_overrides {
            let id = &change.iface_id;
            let nic = self
                .nics
                .iter_mut()
                .find(|nic| nic.iface_id == *id)
                .ok_or_else(|| absent("interface", id))?;
            ensure!(
                nic.uds_path.is_some() == change.uds_path.is_some(),
                "interface {id:?} cannot move between a TAP device and a socket, whose offloads differ"
            );
            (nic.host_dev_name, nic.uds_path) =
                (change.host_dev_name.clone(), change.uds_path.clone());
        }
        if let Some(change) = &load.vsock_override {
            self.vsock.as_mut().ok_or_else(|| absent("device", "vsock"))?.uds_path =
                change.uds_path.clone();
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

impl Blueprint {
    pub fn save(&self) -> Saved {
        let all = self.describe();
        Saved {
            machine: all.machine_config,
            drives: all.drives,
            nics: all.network_interfaces,
            vsock: all.vsock,
            entropy: all.entropy,
            balloon: all.balloon,
            mmds: all.mmds_config,
        }
    }

    /// A state file is trusted no more than a request, so it passes the same checks.
    pub fn restore(&mut self, saved: Saved, metadata: &Arc<Mutex<Store>>) -> Result<(), Error> {
        let Saved { machine, drives, nics, vsock, entropy, balloon, mmds } = saved;
        self.set_machine(machine)?;
        drives.into_iter().try_for_each(|drive| self.put_drive(drive))?;
        nics.into_iter().try_for_each(|nic| self.put_nic(nic))?;
        vsock.map_or(Ok(()), |vsock| self.set_vsock(vsock))?;
        self.entropy = entropy;
        balloon.map_or(Ok(()), |balloon| self.set_balloon(balloon))?;
        mmds.map_or(Ok(()), |mmds| self.set_mmds(mmds, metadata.clone()))
    }
}
