//! A VM's configuration, together with the files and sockets that it names, already opened.
//!
//! The API and the config file both go through these methods. Each either succeeds or changes
//! nothing.

mod saved;

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use self::saved::Saved;
use crate::cmdline::{self, Cmdline};
use crate::config::{self, CpuTemplate, Invalid, VmConfig, ensure};
use crate::listener::{self, Listener};
use crate::mmds;
use crate::report::Sink;
use crate::virtio::block::Disk;
use crate::virtio::net::Port;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("cannot open the {what} {path:?}: {cause}")]
    Open { what: &'static str, path: PathBuf, cause: io::Error },
    #[error("interface {0:?}: {1}")]
    Port(String, io::Error),
    #[error("cannot flush drive {0:?}: {1}")]
    Flush(String, io::Error),
    #[error("vsock: {0}")]
    Vsock(#[from] listener::Error),
}

pub fn cannot_open(what: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Open { what, path: path.into(), cause }
}

pub struct Boot {
    config: config::BootSource,
    pub kernel: File,
    pub initrd: Option<File>,
    pub cmdline: Cmdline,
}

#[derive(Default)]
pub struct Blueprint {
    pub machine: config::Machine,
    pub cpu: Option<config::CpuConfig>,
    pub boot: Option<Boot>,
    /// The root drive is first.
    pub drives: Vec<(config::Drive, Arc<Disk>)>,
    pub nics: Vec<(config::Nic, Port)>,
    pub vsock: Option<(config::Vsock, Arc<Listener>)>,
    pub entropy: Option<config::Entropy>,
    pub balloon: Option<config::Balloon>,
    pub mmds: Option<(config::Mmds, Arc<Mutex<mmds::Store>>)>,
    pub console: (Arc<Sink>, Option<config::TokenBucket>),
}

impl Blueprint {
    pub fn set_machine(&mut self, machine: config::Machine) -> Result<(), Error> {
        machine.check()?;
        self.balloon.iter().try_for_each(|balloon| balloon.check(&machine))?;
        if !machine.cpu_template.is_none() && self.cpu.take().is_some() {
            log::warn!("cpu_template {:?} replaces the earlier cpu-config", machine.cpu_template);
        }
        self.machine = machine;
        Ok(())
    }

    pub fn set_cpu(&mut self, cpu: config::CpuConfig) -> Result<(), Error> {
        cpu.check()?;
        let named = std::mem::take(&mut self.machine.cpu_template);
        if named != CpuTemplate::None {
            log::warn!("cpu-config replaces the earlier cpu_template {named:?}");
        }
        self.cpu = Some(cpu);
        Ok(())
    }

    pub fn set_boot(&mut self, config: config::BootSource) -> Result<(), Error> {
        let cmdline = Cmdline::parse(config.boot_args.as_deref().unwrap_or(cmdline::DEFAULT))?;
        let kernel = open_image("kernel image", &config.kernel_image_path)?;
        let initrd =
            config.initrd_path.as_ref().map(|path| open_image("initrd", path)).transpose()?;
        self.boot = Some(Boot { config, kernel, initrd, cmdline });
        Ok(())
    }

    /// Adds a drive, or replaces the one with the same id.
    pub fn put_drive(&mut self, config: config::Drive) -> Result<(), Error> {
        config.check()?;
        let id = &config.drive_id;
        if let Some(root) =
            self.root_drive().filter(|root| config.is_root_device && root.drive_id != *id)
        {
            let root = &root.drive_id;
            return Err(Invalid(format!(
                "drive {id:?} cannot be the root device: {root:?} already is"
            ))
            .into());
        }
        let disk = open_disk(&config)?;
        match self.drives.iter_mut().find(|(old, _)| old.drive_id == *id) {
            Some(old) => *old = (config, disk),
            None => self.drives.push((config, disk)),
        }
        self.drives.sort_by_key(|(drive, _)| !drive.is_root_device);
        Ok(())
    }

    /// Returns the drive's new disk, if it has one.
    pub fn patch_drive(&mut self, patch: &config::DrivePatch) -> Result<Option<Arc<Disk>>, Error> {
        let id = &patch.drive_id;
        let (config, disk) = (self.drives.iter_mut().find(|(drive, _)| drive.drive_id == *id))
            .ok_or_else(|| Invalid(format!("there is no drive {id:?}")))?;
        if let Some(path) = &patch.path_on_host {
            let changed = config::Drive { path_on_host: path.clone(), ..config.clone() };
            *disk = open_disk(&changed)?;
            *config = changed;
        }
        config.rate_limiter = config::RateLimiter::patched(config.rate_limiter, patch.rate_limiter);
        Ok(patch.path_on_host.is_some().then(|| disk.clone()))
    }

    /// Adds a NIC, or replaces the one with the same id.
    pub fn put_nic(&mut self, config: config::Nic) -> Result<(), Error> {
        config.check()?;
        let id = &config.iface_id;
        for (other, _) in self.nics.iter().filter(|(other, _)| other.iface_id != *id) {
            ensure!(
                config.guest_mac.is_none() || config.guest_mac != other.guest_mac,
                "interface {id:?} has the same guest_mac as {:?}",
                other.iface_id
            );
        }
        let open = |config: &config::Nic| {
            Port::open(config).map_err(|cause| Error::Port(id.clone(), cause))
        };
        let Some((old, port)) = self.nics.iter_mut().find(|(old, _)| old.iface_id == *id) else {
            let port = open(&config)?;
            self.nics.push((config, port));
            return Ok(());
        };
        if (&old.host_dev_name, &old.uds_path) != (&config.host_dev_name, &config.uds_path)
            && let Port::Socket(replaced) = std::mem::replace(port, open(&config)?)
        {
            replaced.remove();
        }
        *old = config;
        Ok(())
    }

    pub fn patch_nic(&mut self, patch: &config::NicPatch) -> Result<(), Error> {
        let id = &patch.iface_id;
        let (nic, _) = (self.nics.iter_mut().find(|(nic, _)| nic.iface_id == *id))
            .ok_or_else(|| Invalid(format!("there is no interface {id:?}")))?;
        nic.rx_rate_limiter =
            config::RateLimiter::patched(nic.rx_rate_limiter, patch.rx_rate_limiter);
        nic.tx_rate_limiter =
            config::RateLimiter::patched(nic.tx_rate_limiter, patch.tx_rate_limiter);
        Ok(())
    }

    pub fn set_vsock(&mut self, config: config::Vsock) -> Result<(), Error> {
        config.check()?;
        let listener = match self.vsock.as_ref().map(|(_, listener)| listener) {
            Some(same) if same.path() == config.uds_path => same.clone(),
            old => {
                let new = Listener::bind(&config.uds_path)?;
                old.inspect(|old| old.remove());
                Arc::new(new)
            }
        };
        self.vsock = Some((config, listener));
        Ok(())
    }

    pub fn set_balloon(&mut self, config: config::Balloon) -> Result<(), Error> {
        config.check(&self.machine)?;
        self.balloon = Some(config);
        Ok(())
    }

    pub fn set_mmds(
        &mut self,
        config: config::Mmds,
        store: Arc<Mutex<mmds::Store>>,
    ) -> Result<(), Error> {
        config.check()?;
        for id in &config.network_interfaces {
            ensure!(
                self.nics.iter().any(|(nic, _)| nic.iface_id == *id),
                "network_interfaces names {id:?}, but there is no such interface; add it first"
            );
        }
        self.mmds = Some((config::Mmds { ipv4_address: Some(config.address()), ..config }, store));
        Ok(())
    }

    pub fn set_console(&mut self, config: config::Serial) -> Result<(), Error> {
        let open = |path| Sink::open(path).map_err(cannot_open("serial output", path));
        let sink = config.serial_out_path.as_deref().map(open).transpose()?;
        self.console = (Arc::new(sink.unwrap_or(Sink::STDOUT)), config.rate_limiter);
        Ok(())
    }

    pub fn flush_drives(&self) -> Result<(), Error> {
        let mut writable = self.drives.iter().filter(|(config, _)| !config.is_read_only);
        writable.try_for_each(|(config, disk)| {
            disk.flush().map_err(|cause| Error::Flush(config.drive_id.clone(), cause))
        })
    }

    /// For a VM that will never start, so that the same configuration can be tried again.
    pub fn remove_sockets(&self) {
        self.vsock.iter().for_each(|(_, listener)| listener.remove());
        for (_, port) in &self.nics {
            if let Port::Socket(listener) = port {
                listener.remove();
            }
        }
    }

    pub fn device_count(&self) -> usize {
        let single = [self.vsock.is_some(), self.entropy.is_some(), self.balloon.is_some()];
        self.drives.len() + self.nics.len() + single.into_iter().filter(|&present| present).count()
    }

    pub fn mmds_for(&self, iface_id: &String) -> Option<mmds::Service> {
        let (config, store) = self.mmds.clone()?;
        config.network_interfaces.contains(iface_id).then_some(mmds::Service { config, store })
    }

    fn root_drive(&self) -> Option<&config::Drive> {
        self.drives.first().map(|(drive, _)| drive).filter(|drive| drive.is_root_device)
    }

    pub fn with_root_device(&self, mut cmdline: Cmdline) -> Cmdline {
        if let Some(root) = self.root_drive() {
            cmdline.push(match &root.partuuid {
                Some(uuid) => format!("root=PARTUUID={uuid}"),
                None => "root=/dev/vda".into(),
            });
            cmdline.push(if root.is_read_only { "ro" } else { "rw" }.into());
        }
        cmdline
    }

    pub fn describe(&self) -> VmConfig {
        VmConfig {
            boot_source: self.boot.as_ref().map(|boot| boot.config.clone()).unwrap_or_default(),
            machine_config: self.machine.clone(),
            cpu_config: self.cpu.as_ref().map(|cpu| serde_json::json!(cpu)),
            drives: self.drives.iter().map(|(config, _)| config.clone()).collect(),
            network_interfaces: self.nics.iter().map(|(config, _)| config.clone()).collect(),
            vsock: self.vsock.as_ref().map(|(config, _)| config.clone()),
            entropy: self.entropy.clone(),
            balloon: self.balloon.clone(),
            mmds_config: self.mmds.as_ref().map(|(config, _)| config.clone()),
            ..VmConfig::default()
        }
    }
}

fn open_disk(config: &config::Drive) -> Result<Arc<Disk>, Error> {
    let path = &config.path_on_host;
    Disk::open(path, config.is_read_only).map(Arc::new).map_err(cannot_open("drive", path))
}

fn open_image(what: &'static str, path: &Path) -> Result<File, Error> {
    let open = || {
        // Without O_NONBLOCK, a FIFO would hang the call.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is not a file"))
        }
    };
    open().map_err(cannot_open(what, path))
}
