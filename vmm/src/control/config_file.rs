//! Starts a VM from a config file, through the same requests that the API makes.

use std::path::Path;

use serde_json::Value;

use super::{Control, Error, Request, Setting};
use crate::config::{self, CpuConfig, Invalid, VmConfig, ensure};

impl Control {
    pub fn start_from(&mut self, path: &Path) -> Result<(), Error> {
        let started = self.configure_from(path).and_then(|()| self.handle(Request::Start));
        started.map(drop).inspect_err(|_| self.blueprint.remove_sockets())
    }

    fn configure_from(&mut self, path: &Path) -> Result<(), Error> {
        let (config, unknown_keys) = VmConfig::read(path)?;
        // The API lets a repeated id replace a device. In a file that would only lose one.
        check_unique("drive_id", config.drives.iter().map(|drive| &drive.drive_id))?;
        check_unique("iface_id", config.network_interfaces.iter().map(|nic| &nic.iface_id))?;

        let settings = (config.logger.map(Setting::Logger).into_iter())
            .chain(config.metrics.map(Setting::Metrics))
            .chain([Setting::Machine(config.machine_config), Setting::Boot(config.boot_source)])
            .chain(config.cpu_config.map(cpu_config).transpose()?.map(Setting::Cpu))
            .chain(config.drives.into_iter().map(Setting::Drive))
            .chain(config.network_interfaces.into_iter().map(Setting::Nic))
            .chain(config.vsock.map(Setting::Vsock))
            .chain(config.entropy.map(Setting::Entropy))
            .chain(config.balloon.map(Setting::Balloon))
            .chain(config.mmds_config.map(Setting::Mmds));
        for setting in settings {
            self.configure(setting)?;
        }
        for key in unknown_keys {
            log::warn!("{path:?}: the key {key:?} is unknown and has no effect");
        }
        Ok(())
    }
}

fn check_unique<'a>(field: &str, ids: impl Iterator<Item = &'a String>) -> Result<(), Invalid> {
    let mut seen = std::collections::BTreeSet::new();
    for id in ids {
        ensure!(seen.insert(id), "the {field} {id:?} appears twice; give each device its own");
    }
    Ok(())
}

fn cpu_config(value: Value) -> Result<CpuConfig, Error> {
    match value {
        Value::String(path) => Ok(config::read_json(Path::new(&path))?),
        inline => Ok(serde_json::from_value(inline)
            .map_err(|error| Invalid(format!("cpu-config: {error}")))?),
    }
}
