//! Boots, saves and restores a sandbox's guest on any VMM, through Firecracker's documented
//! interface.
//!
//! A [`VmFactory`] writes a VM's files, which gives a [`PreparedVm`]. That becomes a [`ReadyVm`]
//! just before its turn, and then a running [`Vm`]. Only the last step is timed.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellglass_agent_client::refresh::{self, Identity};
use bellglass_core::sparse;
use bellglass_machine::agent_initrd;
use bellglass_protocol::{Event, Exec, GREETING_PORT, Greeting, Ready, Request};
use bellglass_setup::{Artifact, Installation, blank_disk};
use bellglass_storage::working_set::WorkingSet;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::agent::Channel;
use super::api::{self, Api, Call, SocketWatch};
use super::trial::Trial;
use crate::plan::{Case, Plan, Vmm};
use crate::wait::first_is_ready;

// Snapshots name these, so every VM has them under the same names, in a folder of its own.
const VSOCK: &str = "vsock";
const DISK: &str = "disk";

/// The name of a snapshot's memory file.
pub const MEMORY: &str = "memory";
const STATE: &str = "state";

/// Makes the VMs of one case on one VMM.
pub struct VmFactory<'a> {
    pub installation: &'a Installation,
    pub plan: &'a Plan,
    pub vmm: &'a Vmm,
    pub case: Case,
    initrd: PathBuf,
    template: PathBuf,
    /// The snapshot that `restore` starts from.
    pub snapshot: OnceLock<Snapshot>,
}

/// How a VMM is told to boot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The VMM boots from a config file, and serves no API.
    File,
    /// The VMM boots from a config file, and serves the API for later requests.
    FileAndApi,
    /// The VMM is configured and started by API requests.
    Api,
}

impl<'a> VmFactory<'a> {
    /// Finds the images that the case's guests need.
    pub fn new(
        installation: &'a Installation,
        plan: &'a Plan,
        vmm: &'a Vmm,
        case: Case,
    ) -> Result<Self> {
        let initrd = agent_initrd(installation)?;
        let template = installation.cache.require(Artifact::MinimalTemplate)?;
        Ok(Self { installation, plan, vmm, case, initrd, template, snapshot: OnceLock::new() })
    }

    /// Returns a sandbox's config, less our additions to Firecracker's format.
    pub fn config(&self) -> Value {
        json!({
            "machine-config": { "vcpu_count": self.case.cpus, "mem_size_mib": self.case.memory_mib },
            "boot-source": {
                "kernel_image_path": self.vmm.kernel,
                "initrd_path": self.initrd,
                "boot_args": self.vmm.boot_args,
            },
            "drives": [drive("template", &self.template.to_string_lossy(), true), drive(DISK, DISK, false)],
            "network-interfaces": [],
            "vsock": { "guest_cid": 3, "uds_path": VSOCK },
        })
    }

    /// Prepares a VM that is to boot with this config.
    pub fn prepare_boot(&self, config: &Value, route: Route) -> Result<PreparedVm> {
        let mut prepared = self.prepare_vm()?;
        blank_disk::format(&self.installation.cache, &File::create_new(prepared.file(DISK))?)?;
        match if self.plan.api_only { Route::Api } else { route } {
            Route::File => prepared.give_file(&["--no-api", "--config-file"], config)?,
            Route::FileAndApi => {
                prepared.give_file(&["--api-sock", api::SOCKET, "--config-file"], config)?;
            }
            Route::Api => prepared.give_calls(calls_for(config)),
        }
        Ok(prepared)
    }

    /// Prepares a VM that is to restore a snapshot. Its VMM always serves the API, as a sandbox's
    /// does so that it can be paused.
    pub fn prepare_restore(&self, snapshot: &Snapshot) -> Result<PreparedVm> {
        self.prepare_load(snapshot, &snapshot.working_set, false)
    }

    fn prepare_load(
        &self,
        Snapshot { original, .. }: &Snapshot,
        working_set: &WorkingSet,
        track_dirty_pages: bool,
    ) -> Result<PreparedVm> {
        let mut prepared = self.prepare_vm()?;
        let disk = File::open(original.file(DISK))?;
        sparse::copy(&disk, &File::create_new(prepared.file(DISK))?, disk.metadata()?.len())?;
        let mut load = json!({
            "snapshot_path": original.file(STATE),
            "mem_backend": { "backend_type": "File", "backend_path": original.file(MEMORY) },
            "resume_vm": true,
            "track_dirty_pages": track_dirty_pages,
        });
        if self.vmm.loads_by_flag {
            load["prefault"] = json!(working_set.written);
            load["premap"] = json!(working_set.read);
            prepared.give_file(&["--api-sock", api::SOCKET, "--load-snapshot"], &load)?;
        } else {
            prepared.give_calls(vec![Call::new("PUT /snapshot/load", &load)]);
        }
        Ok(prepared)
    }

    fn prepare_vm(&self) -> Result<PreparedVm> {
        let folder = tempfile::tempdir_in(&self.plan.scratch)?;
        let greetings = UnixListener::bind(folder.path().join(format!("{VSOCK}_{GREETING_PORT}")))?;
        let mut command = Command::new(&self.vmm.program);
        command.args(&self.vmm.arguments).current_dir(&folder).env_clear();
        Ok(PreparedVm { command, calls: Vec::new(), greetings, folder })
    }

    /// Returns a guest that has booted and run one command.
    pub fn boot(&self, route: Route, trial: &mut Trial) -> Result<Vm> {
        let mut vm = self.prepare_boot(&self.config(), route)?.ready()?.start(trial)?;
        vm.first_command(|_| {})?;
        Ok(vm)
    }

    /// Takes a snapshot of a guest that has run one command. If the VMM is to have huge pages, two
    /// clones also learn the working set, as it does for a sandbox's template.
    pub fn new_snapshot(&self, trial: &mut Trial) -> Result<Snapshot> {
        let mut prepare = || {
            let mut snapshot = self.boot(Route::FileAndApi, trial)?.into_snapshot(|take| take())?;
            if !self.vmm.huge_cache {
                return Ok(snapshot);
            }
            let memory = File::open(snapshot.file(MEMORY))?;
            let mut dirty_pages = |prefault| {
                let mut working_set = WorkingSet::default();
                working_set.written = prefault;
                let prepared = self.prepare_load(&snapshot, &working_set, true)?;
                let mut clone = prepared.ready()?.start(trial)?;
                clone.first_command(|_| {})?;
                clone.save("Diff", |take| take())?;
                anyhow::Ok(File::open(clone.file(MEMORY))?)
            };
            let written = dirty_pages(Vec::new())?;
            let all_data = WorkingSet::spans_to_track_reads(&memory)?;
            let touched = all_data.map(&mut dirty_pages).transpose()?;
            snapshot.working_set = WorkingSet::learn(&memory, &written, touched.as_ref())?;
            anyhow::Ok(snapshot)
        };
        prepare().context("cannot take a snapshot")
    }
}

/// Returns the configuration of one drive.
pub fn drive(id: &str, path: &str, read_only: bool) -> Value {
    json!({ "drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": read_only })
}

/// Returns the requests that do what a config file does.
fn calls_for(config: &Value) -> Vec<Call> {
    let single = |key| Call::new(format!("PUT /{key}"), &config[key]);
    let mut calls = Vec::from(["machine-config", "boot-source", "vsock"].map(single));
    for (key, id) in [("drives", "drive_id"), ("network-interfaces", "iface_id")] {
        calls.extend(config[key].as_array().into_iter().flatten().map(|device| {
            Call::new(format!("PUT /{key}/{}", device[id].as_str().unwrap_or_default()), device)
        }));
    }
    calls.push(Call::new("PUT /actions", &json!({ "action_type": "InstanceStart" })));
    calls
}

/// A VM whose files are all written, so that writing them is not timed.
pub struct PreparedVm {
    command: Command,
    calls: Vec<Call>,
    greetings: UnixListener,
    folder: TempDir,
}

impl PreparedVm {
    /// Returns the path of a file in the VM's folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Listens where the guest arrives when it dials this vsock port.
    pub fn listen(&self, port: u32) -> Result<UnixListener> {
        Ok(UnixListener::bind(self.file(&format!("{VSOCK}_{port}")))?)
    }

    fn give_file(&mut self, flags: &[&str], json: &Value) -> Result<()> {
        self.command.args(flags).arg("vm.json");
        Ok(fs::write(self.file("vm.json"), json.to_string())?)
    }

    fn give_calls(&mut self, calls: Vec<Call>) {
        self.command.args(["--api-sock", api::SOCKET]);
        self.calls = calls;
    }

    /// Starts to watch for the API's socket. This is a step of its own because a user may watch
    /// only so many folders, and `density` prepares all its VMs in advance.
    pub fn ready(self) -> Result<ReadyVm> {
        let socket_watch = (!self.calls.is_empty()).then(|| SocketWatch::new(self.folder.path()));
        Ok(ReadyVm(self, socket_watch.transpose()?))
    }
}

/// A prepared VM that needs only to be started.
pub struct ReadyVm(PreparedVm, Option<SocketWatch>);

impl ReadyVm {
    /// Starts the trial's clock and the VMM, and returns once any requests have been answered.
    pub fn start(self, trial: &mut Trial) -> Result<Vm> {
        let Self(PreparedVm { command, calls, greetings, folder }, socket_watch) = self;
        let process = Process::new(trial.spawn(command)?)?;
        let mut vm = Vm { process, requests: None, api: None, socket_watch, greetings, folder };
        if let Some(socket_watch) = &vm.socket_watch {
            let Some(api) = socket_watch.connect(vm.process.ended.as_fd())? else {
                bail!("the VMM ended before it served its API ({})", vm.process.child.wait()?);
            };
            let api = vm.api.insert(api);
            let connected = trial.age();
            for call in &calls {
                vm.requests = Some(Requests { connected, last_sent: trial.age() });
                api.call(call)?;
            }
        }
        Ok(vm)
    }
}

/// A child process, which is killed when this is dropped.
pub struct Process {
    pub child: Child,
    /// A pidfd, which becomes readable once the process has ended.
    pub ended: OwnedFd,
}

impl Process {
    /// Takes charge of `child`.
    pub fn new(child: Child) -> Result<Self> {
        Ok(Self { ended: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?, child })
    }

    /// Kills the process, and returns once it has been reaped.
    pub fn kill(&mut self) -> Result<()> {
        self.child.kill()?;
        self.child.wait()?;
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// The VMM's age at two points of its set-up by API.
#[derive(Clone, Copy)]
pub struct Requests {
    pub connected: Duration,
    pub last_sent: Duration,
}

/// The steps from a VMM's start to its first command's exit.
pub enum Step {
    Greeted(Ready),
    Refreshed,
    Output,
    Exited,
}

/// A VMM that has been started, with its working directory.
pub struct Vm {
    pub process: Process,
    pub requests: Option<Requests>,
    api: Option<Api>,
    socket_watch: Option<SocketWatch>,
    greetings: UnixListener,
    folder: TempDir,
}

impl Vm {
    /// Returns one of the files in the VMM's working directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Does all that a sandbox does with a new guest, and runs `sh -c 'echo hi'` in it.
    pub fn first_command(&mut self, mut reached: impl FnMut(Step)) -> Result<()> {
        let Process { child, ended } = &mut self.process;
        if !first_is_ready(self.greetings.as_fd(), ended.as_fd(), "the agent's greeting")? {
            bail!("the VMM ended before the agent was ready ({})", child.wait()?);
        }
        // Closing a connection wakes the VMM, so each outlasts the reading that it ends.
        match Channel::new(self.greetings.accept()?.0)?.receive()? {
            Greeting::Ready(ready) => reached(Step::Greeted(ready)),
            Greeting::Failed(why) => bail!("the guest could not start: {why}"),
        }
        let connection = self.ask(&refresh::request(Identity::Regenerate)?)?;
        reached(Step::Refreshed);
        drop(connection);
        let mut command = self.exec("echo hi")?;
        let output = command.finish(|| reached(Step::Output))?;
        ensure!(output == b"hi\n", "`echo hi` gave {:?}", String::from_utf8_lossy(&output));
        reached(Step::Exited);
        Ok(())
    }

    /// Starts a shell script in the guest.
    pub fn exec(&self, script: &str) -> Result<Channel> {
        Channel::request(&self.file(VSOCK), &Request::Exec(Exec::new(["sh", "-c", script])))
    }

    /// Makes a request whose only answer is that it has been carried out.
    fn ask(&self, request: &Request) -> Result<Channel> {
        let mut channel = Channel::request(&self.file(VSOCK), request)?;
        match channel.receive()? {
            Event::Done => Ok(channel),
            event => bail!("the agent answered {event:?}"),
        }
    }

    /// Closes the connections that set the VM up, and returns its running process and its folder.
    pub fn detach(self) -> (Process, TempDir) {
        (self.process, self.folder)
    }

    /// Takes a full snapshot, and ends the VM. `around` gets a function that pauses and saves the
    /// VM, and must call it. That lets a scenario time just those requests.
    pub fn into_snapshot(
        mut self,
        around: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<()>,
    ) -> Result<Snapshot> {
        let _open_in_the_snapshot = self.ask(&Request::GreetAgain)?;
        self.save("Full", around)?;
        Ok(Snapshot { original: self, working_set: WorkingSet::default() })
    }

    fn save(
        &mut self,
        kind: &str,
        around: impl FnOnce(&mut dyn FnMut() -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let mut api = self.api.take().map_or_else(|| Api::connect(&self.file(api::SOCKET)), Ok)?;
        let create =
            json!({ "snapshot_type": kind, "snapshot_path": STATE, "mem_file_path": MEMORY });
        let calls = [
            Call::new("PATCH /vm", &json!({ "state": "Paused" })),
            Call::new("PUT /snapshot/create", &create),
        ];
        around(&mut || calls.iter().try_for_each(|call| api.call(call)))?;
        self.process.kill()
    }
}

/// The folder of a VM that has ended with a snapshot.
pub struct Snapshot {
    original: Vm,
    working_set: WorkingSet,
}

impl Snapshot {
    /// Returns the path of one of the snapshot's files.
    pub fn file(&self, name: &str) -> PathBuf {
        self.original.file(name)
    }
}
