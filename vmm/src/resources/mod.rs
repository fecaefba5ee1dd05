//! Holds a VM's configuration, together with the files and sockets that it names, already opened.
//! `control` fills it in, and `vm` builds the guest from it.
//!
//! The API and the config file both go through these methods. Each either succeeds or changes
//! nothing.

mod saved;

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use self::saved::SavedConfig;
use crate::cmdline::{self, Cmdline};
use crate::config::{self, CpuTemplate, Invalid, VmConfig, ensure};
use crate::listener::{self, Listener};
use crate::mmds;
use crate::report::Sink;
use crate::virtio::block::Disk;
use crate::virtio::net::NetBackend;

/// The ways in which a change to the configuration can fail.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("cannot open the {what} {path:?}: {cause}")]
    Open { what: &'static str, path: PathBuf, cause: io::Error },
    #[error("interface {0:?}: {1}")]
    NetBackend(String, io::Error),
    #[error("cannot flush drive {0:?}: {1}")]
    Flush(String, io::Error),
    #[error("vsock: {0}")]
    Vsock(#[from] listener::Error),
}

/// Returns a function for `map_err` that names the file which could not be opened.
pub fn cannot_open(what: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Open { what, path: path.into(), cause }
}

/// The boot source, with its kernel and initrd opened and its command line parsed.
pub struct Boot {
    config: config::BootSource,
    pub kernel: File,
    pub initrd: Option<File>,
    pub cmdline: Cmdline,
}

/// The configuration and the open host resources from which a [`crate::vm::Vm`] is built.
#[derive(Default)]
pub struct VmResources {
    pub machine: config::Machine,
    pub cpu: Option<config::CpuConfig>,
    pub boot: Option<Boot>,
    /// The drives, with the root drive first.
    pub drives: Vec<(config::Drive, Arc<Disk>)>,
    pub nics: Vec<(config::Nic, NetBackend)>,
    pub vsock: Option<(config::Vsock, Arc<Listener>)>,
    pub entropy: Option<config::Entropy>,
    pub balloon: Option<config::Balloon>,
    pub mmds: Option<(config::Mmds, Arc<Mutex<mmds::Store>>)>,
    /// The serial console's output, and its rate limit.
    pub console: (Arc<Sink>, Option<config::TokenBucket>),
}

impl VmResources {
    /// Sets the vCPUs and the memory. A named CPU template replaces an earlier custom one.
    pub fn set_machine(&mut self, machine: config::Machine) -> Result<(), Error> {
        machine.check()?;
        if let Some(balloon) = &self.balloon {
            balloon.check(&machine)?;
        }
        if !machine.cpu_template.is_none() && self.cpu.take().is_some() {
            log::warn!("cpu_template {:?} replaces the earlier cpu-config", machine.cpu_template);
        }
        self.machine = machine;
        Ok(())
    }

    /// Sets a custom CPU template, which replaces an earlier named one.
    pub fn set_cpu(&mut self, cpu: config::CpuConfig) -> Result<(), Error> {
        cpu.check()?;
        let named = std::mem::take(&mut self.machine.cpu_template);
        if named != CpuTemplate::None {
            log::warn!("cpu-config replaces the earlier cpu_template {named:?}");
        }
        self.cpu = Some(cpu);
        Ok(())
    }

    /// Sets the boot source, and opens its kernel and initrd.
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
        if config.is_root_device
            && let Some(root) = self.root_drive()
        {
            let root_id = &root.drive_id;
            ensure!(
                root_id == id,
                "drive {id:?} cannot be the root device: {root_id:?} already is"
            );
        }
        let disk = open_disk(&config)?;
        match self.drives.iter_mut().find(|(old, _)| old.drive_id == *id) {
            Some(old) => *old = (config, disk),
            None => self.drives.push((config, disk)),
        }
        self.drives.sort_by_key(|(drive, _)| !drive.is_root_device);
        Ok(())
    }

    /// Changes a drive's file or rate limits. Returns the newly opened disk, if the file changed.
    pub fn patch_drive(&mut self, patch: &config::DrivePatch) -> Result<Option<Arc<Disk>>, Error> {
        let id = &patch.drive_id;
        let drive = self.drives.iter_mut().find(|(drive, _)| drive.drive_id == *id);
        let (config, disk) = drive.ok_or_else(|| Invalid(format!("there is no drive {id:?}")))?;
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
            NetBackend::open(config).map_err(|cause| Error::NetBackend(id.clone(), cause))
        };
        let Some((old, backend)) = self.nics.iter_mut().find(|(old, _)| old.iface_id == *id) else {
            let backend = open(&config)?;
            self.nics.push((config, backend));
            return Ok(());
        };
        if old.host_dev_name != config.host_dev_name || old.uds_path != config.uds_path {
            let replaced = std::mem::replace(backend, open(&config)?);
            if let NetBackend::Socket(listener) = replaced {
                listener.remove();
            }
        }
        *old = config;
        Ok(())
    }

    /// Changes a NIC's rate limits.
    pub fn patch_nic(&mut self, patch: &config::NicPatch) -> Result<(), Error> {
        let id = &patch.iface_id;
        let found = self.nics.iter_mut().find(|(nic, _)| nic.iface_id == *id);
        let (nic, _) = found.ok_or_else(|| Invalid(format!("there is no interface {id:?}")))?;
        nic.rx_rate_limiter =
            config::RateLimiter::patched(nic.rx_rate_limiter, patch.rx_rate_limiter);
        nic.tx_rate_limiter =
            config::RateLimiter::patched(nic.tx_rate_limiter, patch.tx_rate_limiter);
        Ok(())
    }

    /// Sets the vsock device and binds its socket. An earlier socket at another path is removed.
    pub fn set_vsock(&mut self, config: config::Vsock) -> Result<(), Error> {
        config.check()?;
        let listener = match self.vsock.as_ref().map(|(_, listener)| listener) {
            Some(same) if same.path() == config.uds_path => same.clone(),
            old => {
                let new = Listener::bind(&config.uds_path)?;
                if let Some(old) = old {
                    old.remove();
                }
                Arc::new(new)
            }
        };
        self.vsock = Some((config, listener));
        Ok(())
    }

    /// Sets the balloon device.
    pub fn set_balloon(&mut self, config: config::Balloon) -> Result<(), Error> {
        config.check(&self.machine)?;
        self.balloon = Some(config);
        Ok(())
    }

    /// Enables the metadata service on NICs that have already been added.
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
        let config = config::Mmds { ipv4_address: Some(config.address()), ..config };
        self.mmds = Some((config, store));
        Ok(())
    }

    /// Sets where the serial console's output goes, which by default is standard output.
    pub fn set_console(&mut self, config: config::Serial) -> Result<(), Error> {
        let open = |path| Sink::open(path).map_err(cannot_open("serial output", path));
        let sink = config.serial_out_path.as_deref().map(open).transpose()?;
        self.console = (Arc::new(sink.unwrap_or(Sink::STDOUT)), config.rate_limiter);
        Ok(())
    }

    /// Flushes every writable drive to the host's storage.
    pub fn flush_drives(&self) -> Result<(), Error> {
        for (config, disk) in &self.drives {
            if !config.is_read_only {
                disk.flush().map_err(|cause| Error::Flush(config.drive_id.clone(), cause))?;
            }
        }
        Ok(())
    }

    /// Removes the socket files of a VM that will never start, so that the same configuration can
    /// be tried again.
    pub fn remove_sockets(&self) {
        if let Some((_, listener)) = &self.vsock {
            listener.remove();
        }
        for (_, backend) in &self.nics {
            if let NetBackend::Socket(listener) = backend {
                listener.remove();
            }
        }
    }

    /// Returns the number of virtio devices, each of which needs an MMIO slot.
    pub fn device_count(&self) -> usize {
        let single = [self.vsock.is_some(), self.entropy.is_some(), self.balloon.is_some()];
        self.drives.len() + self.nics.len() + single.into_iter().filter(|&present| present).count()
    }

    /// Returns the metadata service, if it is enabled on this NIC.
    pub fn mmds_for(&self, iface_id: &String) -> Option<mmds::Service> {
        let (config, store) = self.mmds.clone()?;
        config.network_interfaces.contains(iface_id).then_some(mmds::Service { config, store })
    }

    fn root_drive(&self) -> Option<&config::Drive> {
        self.drives.first().map(|(drive, _)| drive).filter(|drive| drive.is_root_device)
    }

    /// Adds the root drive's parameters to the kernel's command line.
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

    /// Returns the configuration in the form of a config file.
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
            Err(io::Error::other("the path exists, but it is not a file"))
        }
    };
    open().map_err(cannot_open(what, path))
}
