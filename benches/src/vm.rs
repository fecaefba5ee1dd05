//! A sandbox's guest on any VMM, driven with blocking calls so that no scheduler blurs the times.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, bail, ensure};
use bellglass_sandbox::child::die_with_parent;
use bellglass_sandbox::protocol::{
    AGENT_PORT, Decoder, Event, GREETING_PORT, Greeting, Ready, Request, encode,
};
use bellglass_sandbox::{BOOT_ARGS, Installation, disk};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

/// For each step. A run that takes longer has failed.
const LIMIT: Duration = Duration::from_secs(60);

pub struct Recipe<'a> {
    pub installation: &'a Installation,
    pub vmm: PathBuf,
    pub kernel: PathBuf,
    pub initrd: PathBuf,
    pub template: PathBuf,
    pub cpus: u8,
    pub memory_mib: u32,
}

impl Recipe<'_> {
    pub fn boot(&self, flags: &[&str]) -> Result<Vm> {
        let flags = [flags, &["--config-file"]].concat();
        self.start(&flags, &self.config(), |disk| disk::format(&self.installation.cache, disk))
    }

    /// Writes the VM's files, and only then starts the clock and the VMM. The last of `flags` is
    /// given the name of a file that holds `json`.
    pub fn start(
        &self,
        flags: &[&str],
        json: &str,
        fill_disk: impl FnOnce(&File) -> Result<()>,
    ) -> Result<Vm> {
        let folder = tempfile::tempdir()?;
        let create = |name| File::create_new(folder.path().join(name));
        fill_disk(&create("disk")?)?;
        create("vm.json")?.write_all(json.as_bytes())?;
        let greetings = UnixListener::bind(folder.path().join(format!("vsock_{GREETING_PORT}")))?;

        let log = create("log")?;
        let mut vmm = Command::new(&self.vmm);
        vmm.args(flags).arg("vm.json").current_dir(folder.path());
        vmm.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        die_with_parent(&mut vmm);
        let started = Instant::now();
        let process = vmm.spawn().with_context(|| format!("cannot run {}", self.vmm.display()))?;
        Ok(Vm { process, started, greetings, folder })
    }

    /// A sandbox's config, less our additions to Firecracker's format.
    fn config(&self) -> String {
        let drive = |id, path: PathBuf, read_only| json!({ "drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": read_only });
        let Self { kernel, initrd, .. } = self;
        json!({
            "boot-source": { "kernel_image_path": kernel, "initrd_path": initrd, "boot_args": BOOT_ARGS },
            "machine-config": { "vcpu_count": self.cpus, "mem_size_mib": self.memory_mib },
            "drives": [drive("template", self.template.clone(), true), drive("disk", "disk".into(), false)],
            "vsock": { "guest_cid": 3, "uds_path": "vsock" },
        })
        .to_string()
    }
}

/// Dropping it kills the VMM.
pub struct Vm {
    process: Child,
    started: Instant,
    greetings: UnixListener,
    folder: TempDir,
}

impl Vm {
    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// One of the files in the VMM's working directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn await_ready(&mut self) -> Result<Ready> {
        let ended = pidfd_open(Pid::from_child(&self.process), PidfdFlags::empty())?;
        let mut either =
            [PollFd::new(&self.greetings, PollFlags::IN), PollFd::new(&ended, PollFlags::IN)];
        ensure!(poll(&mut either, Some(&LIMIT.try_into()?))? > 0, "no greeting in {LIMIT:?}");
        if either[0].revents().is_empty() {
            bail!("the VMM ended before the agent was ready ({})", self.process.wait()?);
        }
        match Channel::new(self.greetings.accept()?.0)?.receive()? {
            Greeting::Ready(ready) => Ok(ready),
            Greeting::Failed(why) => bail!("the guest could not start: {why:?}"),
        }
    }

    pub fn request(&self, request: &Request) -> Result<Channel> {
        let mut channel = Channel::new(UnixStream::connect(self.file("vsock"))?)?;
        channel.stream.get_mut().write_all(format!("CONNECT {AGENT_PORT}\n").as_bytes())?;
        let mut answer = String::new();
        channel.stream.read_line(&mut answer)?;
        ensure!(answer.starts_with("OK "), "the VMM refused a connection to the agent");
        channel.stream.get_mut().write_all(&encode(request)?)?;
        Ok(channel)
    }

    /// Makes a request whose only answer is that it has been carried out.
    pub fn ask(&self, request: &Request) -> Result<Channel> {
        let mut channel = self.request(request)?;
        match channel.receive()? {
            Event::Done => Ok(channel),
            event => bail!("the agent answered {event:?}"),
        }
    }

    /// Returns once the VMM has been reaped.
    pub fn kill(&mut self) -> io::Result<()> {
        self.process.kill().and_then(|()| self.process.wait()).map(drop)
    }

    /// Adds what the VMM and the guest last printed.
    pub fn explain(&self, error: Error) -> Error {
        let log = fs::read(self.file("log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log).replace(|c: char| c.is_control() && c != '\n', "");
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(10)..].iter();
        Error::msg(last.fold(format!("{error:#}"), |text, line| text + "\n  " + line))
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// A connection to the agent.
pub struct Channel {
    stream: BufReader<UnixStream>,
    decoder: Decoder,
}

impl Channel {
    fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(LIMIT))?;
        Ok(Self { stream: BufReader::new(stream), decoder: Decoder::default() })
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            if let Some(message) = self.decoder.pop()? {
                return Ok(message);
            }
            let bytes = self.stream.fill_buf().context("the agent did not answer")?;
            let len = bytes.len();
            ensure!(len > 0, "the agent's connection closed");
            self.decoder.push(bytes);
            self.stream.consume(len);
        }
    }
}
