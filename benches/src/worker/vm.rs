//! A sandbox's guest on any VMM, through Firecracker's documented interface.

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

pub const MEMORY: &str = "memory";
const STATE: &str = "state";

/// All that one VMM's guests are made from, in one case.
pub struct Rig<'a> {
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
    File,
    /// The VMM is configured by the file, with the API there for later.
    FileAndApi,
    Api,
}

impl<'a> Rig<'a> {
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

    pub fn stage_boot(&self, config: &Value, route: Route) -> Result<Staged> {
        let mut staged = self.stage()?;
        blank_disk::format(&self.installation.cache, &File::create_new(staged.file(DISK))?)?;
        match if self.plan.api_only { Route::Api } else { route } {
            Route::File => staged.give_file(&["--no-api", "--config-file"], config)?,
            Route::FileAndApi => {
                staged.give_file(&["--api-sock", api::SOCKET, "--config-file"], config)?;
            }
            Route::Api => staged.give_calls(calls_for(config)),
        }
        Ok(staged)
    }

    /// Stages a VMM that is to restore a snapshot. The VMM serves the API either way, as a
    /// sandbox's does so that it can be paused.
    pub fn stage_restore(&self, snapshot: &Snapshot) -> Result<Staged> {
        self.stage_load(snapshot, false)
    }

    fn stage_load(&self, snapshot: &Snapshot, track_dirty_pages: bool) -> Result<Staged> {
        let Snapshot { original, working_set } = snapshot;
        let mut staged = self.stage()?;
        let disk = File::open(original.file(DISK))?;
        sparse::copy(&disk, &File::create_new(staged.file(DISK))?, disk.metadata()?.len())?;
        let mut load = json!({
            "snapshot_path": original.file(STATE),
            "mem_backend": { "backend_type": "File", "backend_path": original.file(MEMORY) },
            "resume_vm": true,
            "track_dirty_pages": track_dirty_pages,
        });
        if self.vmm.loads_by_flag {
            load["prefault"] = json!(working_set.written);
            staged.give_file(&["--api-sock", api::SOCKET, "--load-snapshot"], &load)?;
        } else {
            staged.give_calls(vec![Call::new("PUT /snapshot/load", &load)]);
        }
        Ok(staged)
    }

    fn stage(&self) -> Result<Staged> {
        let folder = tempfile::tempdir_in(&self.plan.scratch)?;
        let greetings = UnixListener::bind(folder.path().join(format!("{VSOCK}_{GREETING_PORT}")))?;
        let mut command = Command::new(&self.vmm.program);
        command.args(&self.vmm.arguments).current_dir(&folder).env_clear();
        Ok(Staged { command, calls: Vec::new(), greetings, folder })
    }

    /// Returns a guest that has booted and run one command.
    pub fn boot(&self, route: Route, trial: &mut Trial) -> Result<Vm> {
        let mut vm = self.stage_boot(&self.config(), route)?.arm()?.start(trial)?;
        vm.first_command(|_| {})?;
        Ok(vm)
    }

    /// Returns a snapshot as a sandbox's template has, or as much of that as the VMM is to be
    /// given.
    pub fn new_snapshot(&self, trial: &mut Trial) -> Result<Snapshot> {
        let mut prepare = || {
            let mut snapshot = self.boot(Route::FileAndApi, trial)?.into_snapshot(|take| take())?;
            if !self.vmm.huge_cache {
                return Ok(snapshot);
            }
            let mut clone = self.stage_load(&snapshot, true)?.arm()?.start(trial)?;
            clone.first_command(|_| {})?;
            clone.save("Diff", |take| take())?;
            let memory = File::open(snapshot.file(MEMORY))?;
            snapshot.working_set = WorkingSet::learn(&memory, &File::open(clone.file(MEMORY))?)?;
            snapshot.working_set.gather_huge_pages(&memory);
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

/// A VM's files, all written, so that no clock runs while they are.
pub struct Staged {
    command: Command,
    calls: Vec<Call>,
    greetings: UnixListener,
    folder: TempDir,
}

impl Staged {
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

    /// Takes the last step before the start. The step is apart because a user may watch only so
    /// many folders.
    pub fn arm(self) -> Result<Armed> {
        let socket_watch = (!self.calls.is_empty()).then(|| SocketWatch::post(self.folder.path()));
        Ok(Armed(self, socket_watch.transpose()?))
    }
}

/// A staged VMM that is ready to be started.
pub struct Armed(Staged, Option<SocketWatch>);

impl Armed {
    /// Starts the trial's clock and the VMM, and returns once any requests have been answered.
    pub fn start(self, trial: &mut Trial) -> Result<Vm> {
        let Self(Staged { command, calls, greetings, folder }, socket_watch) = self;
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

/// Dropping it kills the process.
pub struct Process {
    pub child: Child,
    /// Readable once it has ended.
    pub ended: OwnedFd,
}

impl Process {
    pub fn new(child: Child) -> Result<Self> {
        Ok(Self { ended: pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?, child })
    }

    /// Returns once it has been reaped.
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
        self.ask(&refresh::request(Identity::Regenerate)?).map(|_open| reached(Step::Refreshed))?;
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

    /// Closes all that set the VM up, and leaves it running.
    pub fn let_be(self) -> (Process, TempDir) {
        (self.process, self.folder)
    }

    /// Ends the VM with a full snapshot. `around` is given the pause and the snapshot to run.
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
    pub fn file(&self, name: &str) -> PathBuf {
        self.original.file(name)
    }
}
