//! Starts a VM from a config file, through the same requests that the API makes.

use std::path::Path;

use serde_json::Value;

use super::{Control, Error, Request, Setting};
use crate::config::{self, CpuConfig, Invalid, VmConfig, ensure};

impl Control {
    /// Configures and boots a VM from the config file at `path`. A failure removes the sockets that
    /// it bound.
    pub fn start_from(&mut self, path: &Path) -> Result<(), Error> {
        let started = self.configure_from(path).and_then(|()| self.handle(Request::Start));
        if started.is_err() {
            self.resources.remove_sockets();
        }
        started.map(drop)
    }

    fn configure_from(&mut self, path: &Path) -> Result<(), Error> {
        let (config, unknown_keys) = VmConfig::read(path)?;
        // The API lets a repeated id replace a device. In a file that would only lose one.
        check_unique("drive_id", config.drives.iter().map(|drive| &drive.drive_id))?;
        check_unique("iface_id", config.network_interfaces.iter().map(|nic| &nic.iface_id))?;

        let mut settings = Vec::new();
        settings.extend(config.logger.map(Setting::Logger));
        settings.extend(config.metrics.map(Setting::Metrics));
        settings.push(Setting::Machine(config.machine_config));
        settings.push(Setting::Boot(config.boot_source));
        if let Some(value) = config.cpu_config {
            settings.push(Setting::Cpu(cpu_config(value)?));
        }
        settings.extend(config.drives.into_iter().map(Setting::Drive));
        settings.extend(config.network_interfaces.into_iter().map(Setting::Nic));
        settings.extend(config.vsock.map(Setting::Vsock));
        settings.extend(config.entropy.map(Setting::Entropy));
        settings.extend(config.balloon.map(Setting::Balloon));
        settings.extend(config.mmds_config.map(Setting::Mmds));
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

/// Reads the `cpu-config` section, which is a template or the path of a file that holds one.
fn cpu_config(value: Value) -> Result<CpuConfig, Error> {
    match value {
        Value::String(path) => Ok(config::read_json(Path::new(&path))?),
        inline => Ok(serde_json::from_value(inline)
            .map_err(|error| Invalid(format!("cpu-config: {error}")))?),
    }
}
