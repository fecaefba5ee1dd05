//! Records the host kernel's tracepoints, which show the phases of any VMM's start without its
//! help. `phases` reads the trace.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process;

use anyhow::{Context, Result};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::phases;

const PREFIX: &str = "bellglass-bench.";

/// A trace buffer of its own, which follows only this process and its children.
pub struct Tracer {
    instance: PathBuf,
    _mount: OwnedFd,
}

impl Tracer {
    /// Sets up the tracing of a VMM's phases, which needs root.
    pub fn start() -> Result<Self> {
        let tracer = Self::create("phases")?;
        for (file, value) in [("trace_clock", "mono"), ("options/overwrite", "0")] {
            tracer.set(file, value)?;
        }
        for (event, filter) in phases::events() {
            if let Some(filter) = filter {
                tracer.set(&format!("events/{event}/filter"), &filter)?;
            }
            tracer.set(&format!("events/{event}/enable"), "1")?;
        }
        Ok(tracer)
    }

    /// Starts to trace one event into a buffer that overwrites itself, and whose statistics count it.
    pub fn counting(event: &str) -> Result<Self> {
        let tracer = Self::create(&event.replace('/', "-"))?;
        tracer.set("options/overwrite", "1")?;
        tracer.set(&format!("events/{event}/enable"), "1")?;
        tracer.set("tracing_on", "1").map(|()| tracer)
    }

    fn create(name: &str) -> Result<Self> {
        let mount = mount().context("tracing needs root, and a kernel with tracefs")?;
        let instances = PathBuf::from(format!("/proc/self/fd/{}/instances", mount.as_raw_fd()));
        sweep(&instances);
        let instance = instances.join(format!("{PREFIX}{}.{name}", process::id()));
        fs::create_dir(&instance).context("cannot make a trace buffer")?;
        let tracer = Self { instance, _mount: mount };
        for (file, value) in [
            ("tracing_on", "0"),
            ("options/irq-info", "0"),
            ("options/event-fork", "1"),
            ("set_event_pid", &process::id().to_string()),
        ] {
            tracer.set(file, value)?;
        }
        Ok(tracer)
    }

    /// Returns the path of one of the buffer's files.
    pub fn path(&self, file: &str) -> PathBuf {
        self.instance.join(file)
    }

    /// Runs `work`, and returns its trace.
    pub fn record(&self, work: impl FnOnce() -> Result<()>) -> Result<String> {
        self.set("trace", "")?;
        self.set("tracing_on", "1")?;
        work().and(self.set("tracing_on", "0"))?;
        Ok(String::from_utf8_lossy(&fs::read(self.instance.join("trace"))?).into_owned())
    }

    fn set(&self, file: &str, value: &str) -> Result<()> {
        let path = self.instance.join(file);
        anyhow::ensure!(path.exists(), "the host's kernel has no {file} in tracefs");
        fs::write(path, value).with_context(|| format!("the host's kernel refuses {file}"))
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.instance);
    }
}

/// Returns a mount that has no place in any folder, and so ends with its descriptor.
fn mount() -> rustix::io::Result<OwnedFd> {
    let tracefs = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&tracefs)?;
    fsmount(&tracefs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}

/// Removes the buffers of workers that were killed.
fn sweep(instances: &Path) {
    for entry in fs::read_dir(instances).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let pid = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split('.').next());
        let Some(pid) = pid else { continue };
        if fs::metadata(format!("/proc/{pid}"))
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
