//! Chooses the host and the clock for a plan, starts the worker there, and collects what it sends.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{env, io, mem};

use anyhow::{Context, Result, bail, ensure};
use bellglass_agent_client::{Execution, Progress};
use bellglass_core::child::die_with_parent;
use bellglass_machine::host::{Drive, EmulatedHost, Emulator, INSIDE, Kvm, probe};
use bellglass_protocol::{Exec, Exit, Stream};
use bellglass_setup::{Cache, Installation};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::message::Message;
use crate::plan::{BURST, Case, Clock, Host, Image, Plan, Scenario, distinct};

/// The longest that the worker may be silent, in real time. The worker's own limits are of no use
/// when its clock has all but stopped.
const SILENCE_LIMIT: Duration = Duration::from_secs(600);

impl Host {
    /// Resolves [`Host::Auto`] to a host on which guests can boot.
    pub async fn for_guests(self, installation: &Installation) -> Result<Self> {
        if self == Self::Emulated {
            return Ok(self);
        }
        match probe(installation).await? {
            Kvm::Works => Ok(Self::Native),
            Kvm::Unusable { .. } if self == Self::Auto => Ok(Self::Emulated),
            Kvm::Unusable { reason, fix } => bail!("{reason}: {fix}"),
        }
    }
}

/// The options that say where a plan runs, and on which clock.
#[derive(Clone, Copy, clap::Args)]
pub struct Placement {
    /// What times are measured in
    #[arg(long, value_enum, default_value_t = Clock::Wall, ignore_case = true)]
    pub clock: Clock,
    /// Whose KVM runs the guests
    #[arg(long, value_enum, default_value_t = Host::Auto, ignore_case = true)]
    #[arg(env = "BELLGLASS_HOST")]
    pub host: Host,
}

impl Placement {
    /// Resolves [`Host::Auto`], and refuses what this machine cannot do.
    pub async fn resolve(self, installation: &Installation, plan: &Plan) -> Result<Self> {
        let needs_no_boot = plan.cases.iter().all(|case| !case.scenario.needs_boot());
        let kvm_opens = || File::options().read(true).write(true).open("/dev/kvm").is_ok();
        let host = match (self.host, self.clock) {
            (Host::Native, Clock::Counted) => bail!("only the emulated host has a counted clock"),
            (Host::Emulated, _) | (_, Clock::Counted) => Host::Emulated,
            _ if needs_no_boot && kvm_opens() => Host::Native,
            (asked, Clock::Wall) => asked.for_guests(installation).await?,
        };
        Ok(Self { host, ..self })
    }

    /// Has a worker carry the plan out, and passes each of its messages to `receive`. The worker
    /// waits while `receive` runs.
    pub async fn run(
        self,
        installation: &Installation,
        plan: Plan,
        receive: impl FnMut(Message) -> Result<()>,
    ) -> Result<()> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut worker = None;
        let work = async {
            let started = match self.host {
                Host::Emulated => Worker::emulated(installation, plan, self.clock).await?,
                _ => Worker::native(plan)?,
            };
            worker.insert(started).collect(receive).await
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow::anyhow!("terminated")),
        };
        match worker {
            Some(Worker::Native { mut child, _scratch }) => _ = child.kill().await,
            Some(Worker::Emulated { emulator, .. }) => emulator.stop().await,
            None => {}
        }
        outcome
    }
}

/// The process that takes the measurements, on this machine or inside an emulated host.
enum Worker {
    Native { child: Child, _scratch: TempDir },
    Emulated { emulator: Emulator, execution: Box<Execution> },
}

impl Worker {
    fn native(mut plan: Plan) -> Result<Self> {
        let scratch = tempfile::Builder::new()
            .prefix("bellglass-bench.")
            .tempdir_in(&plan.scratch)
            .with_context(|| format!("cannot write in {}", plan.scratch.display()))?;
        plan.scratch = scratch.path().to_owned();
        let mut command = Command::new(env::current_exe()?);
        command.args(["worker", &serde_json::to_string(&plan)?]).env("BELLGLASS_HOME", home(&plan));
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        die_with_parent(command.as_std_mut());
        Ok(Self::Native { child: command.spawn()?, _scratch: scratch })
    }

    async fn emulated(installation: &Installation, mut plan: Plan, clock: Clock) -> Result<Self> {
        let this = env::current_exe()?;
        let program = Path::new(INSIDE.programs).join(this.file_name().unwrap_or_default());
        let mut host = EmulatedHost {
            memory_mib: plan.cases.iter().map(|case| memory_for(&plan, case)).max().unwrap_or(0),
            counted_clock: clock == Clock::Counted,
            programs: vec![this],
            ..EmulatedHost::default()
        };
        plan.host_is_new = true;
        if plan.cases.iter().any(|case| case.scenario.needs_tap()) {
            plan.modules = installation.cache.stock_modules(&["tun"])?;
        }
        let vmms = plan.vmms.iter_mut().flat_map(|vmm| [&mut vmm.program, &mut vmm.kernel]);
        for (index, path) in vmms.chain(&mut plan.modules).enumerate() {
            // Each file is copied to the emulated host once, and the plan gets its path there.
            let name = match host.files.iter().find(|(outside, _)| outside == path) {
                Some((_, name)) => name.clone(),
                None => {
                    let name =
                        Path::new(&index.to_string()).join(path.file_name().unwrap_or_default());
                    host.files.push((path.clone(), name.clone()));
                    name
                }
            };
            *path = Path::new(INSIDE.files).join(name);
        }

        let artifacts = plan.cases.iter().filter_map(|case| case.scenario.template().1);
        for (letter, artifact) in ('b'..).zip(distinct(&Vec::from_iter(artifacts))) {
            let [path, digest] = installation.cache.files(artifact);
            let len = path.metadata()?.len();
            // The image is in a tmpfs, which holds half of all memory.
            host.memory_mib += 2 * u32::try_from(len >> 20)?;
            host.drives.push(Drive { path, writable: false });
            plan.images.push(Image {
                drive: format!("/dev/vd{letter}").into(),
                len,
                digest: fs::read_to_string(digest)?,
                cached_as: Cache::at(INSIDE.cache).files(artifact),
            });
        }

        // The worker has no time limit: the counted clock races ahead whenever it waits for us.
        let exec = Exec {
            env: vec![("BELLGLASS_HOME".into(), home(&plan).to_string_lossy().as_bytes().into())],
            ..Exec::new([&*program.to_string_lossy(), "worker", &serde_json::to_string(&plan)?])
        };
        let (emulator, execution) = host.run(installation, exec).await?;
        Ok(Self::Emulated { emulator, execution: execution.into() })
    }

    /// Reads the worker's messages until it ends, and acknowledges each one.
    async fn collect(&mut self, mut receive: impl FnMut(Message) -> Result<()>) -> Result<()> {
        let mut line = Vec::new();
        loop {
            let read = timeout(SILENCE_LIMIT, self.read()).await;
            let read = read.with_context(|| format!("no run ended in {SILENCE_LIMIT:?}"))?;
            let Some(bytes) = read? else { return Ok(()) };
            line.extend(bytes);
            if line.ends_with(b"\n") {
                receive(serde_json::from_slice(&mem::take(&mut line))?)?;
                self.acknowledge().await?;
            }
        }
    }

    /// Returns more of the worker's output, or `None` once it has ended successfully.
    async fn read(&mut self) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Native { child, .. } => {
                let mut bytes = Vec::with_capacity(4096);
                if child.stdout.as_mut().context("no pipe")?.read_buf(&mut bytes).await? > 0 {
                    return Ok(Some(bytes));
                }
                let status = child.wait().await?;
                ensure!(status.success(), "the measuring process failed ({status})");
                Ok(None)
            }
            Self::Emulated { execution, .. } => {
                let mut stderr = Vec::new();
                loop {
                    match execution.events.next().await? {
                        Progress::Output(Stream::Stdout, bytes) => return Ok(Some(bytes)),
                        Progress::Output(Stream::Stderr, bytes) => stderr.extend(bytes),
                        Progress::Exited(Exit::Code(0)) => return Ok(None),
                        Progress::Exited(exit) => {
                            let stderr = String::from_utf8_lossy(&stderr);
                            bail!("on the emulated host ({exit:?}): {}", stderr.trim());
                        }
                    }
                }
            }
        }
    }

    async fn acknowledge(&mut self) -> io::Result<()> {
        match self {
            Self::Native { child: Child { stdin: Some(stdin), .. }, .. } => {
                stdin.write_all(b"\n").await?;
            }
            Self::Native { .. } => {}
            Self::Emulated { execution, .. } => execution.stdin.write(b"\n").await,
        }
        Ok(())
    }
}

/// Returns the worker's state folder. The user's own snapshots and state take no part.
fn home(plan: &Plan) -> PathBuf {
    plan.scratch.join("home")
}

/// Returns the emulated host's size, in MiB. QEMU takes only what is touched.
fn memory_for(plan: &Plan, case: &Case) -> u32 {
    const FOR_ITSELF: u32 = 1024;
    const FOR_A_CLONE: u32 = 16;
    let clones = match case.scenario {
        Scenario::Density | Scenario::Idle => plan.clones_of(case.scenario).into(),
        // The daemon's pool fills again while the sandboxes run.
        Scenario::Burst => 2 * u32::from(BURST),
        _ => 0,
    };
    // Each guest may have a memory file, and so may each VMM. A tmpfs holds half of all memory.
    let guests = 2 * (u32::from(case.concurrency) + 1) * case.guest_memory_mib();
    // Each guest's large files are in memory.
    let has_large_files = case.scenario == Scenario::Mounts;
    let large_files = if has_large_files { 1024 * u32::from(case.concurrency) } else { 0 };
    FOR_ITSELF + guests + clones * FOR_A_CLONE + large_files
}
