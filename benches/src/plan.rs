//! Defines the scenarios, and the plan that says which of them to measure and how. A plan is
//! serialised, so that it can be sent to a worker on the emulated host.

use std::fmt;
use std::path::PathBuf;

use bellglass_setup::Artifact;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// How many creates `burst` sends at once.
pub const BURST: u8 = 50;

/// How much memory the guest of `reclaim` fills and frees. It has that much beyond the case's.
pub const FREED_MIB: u32 = 256;

/// The most traced or counted runs of one case. Phases and counts repeat closely, and a trace is slow to
/// read back.
const MAX_TRACED_RUNS: u32 = 5;

/// A thing to measure. Each variant's comment is its line in `--help`, and its description on the
/// page of figures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scenario {
    /// From the VMM's start to a command's exit, by booting a kernel
    Boot,
    /// From the VMM's start to a command's exit, by restoring a snapshot
    Restore,
    /// The whole of `bellglass run -- true`, jailed, from a snapshot
    Run,
    /// From the VMM's start to its answer to InstanceStart. The guest need not boot
    Start,
    /// A pause and a full snapshot of a guest that has just booted
    Snapshot,
    /// From SIGKILL to a reaped VMM
    Teardown,
    /// The host's memory for each of many live clones, and the last one's start beside the first's
    Density,
    /// Reading and writing 16 MiB of a drive, with direct I/O in requests of 64 KiB
    Block,
    /// Sending 8 MiB each way over vsock
    Vsock,
    /// Sending 8 MiB each way by TCP, through a TAP device
    Network,
    /// Arithmetic in the guest, and its first touch of memory
    Compute,
    /// A job that only starts programs, with no audit log and with one
    Audit,
    /// A download through a sandbox's network stack, plain and as inspected TLS, and through a TAP device
    Egress,
    /// `git status` on 10,000 files, and a copy of 100 MiB, in a shared folder and on the guest's disk
    Mounts,
    /// A template's first build, an unchanged rebuild, and one after an edit of the last copied file
    Build,
    /// From a create to the first command's result, by HTTP, with a warm pool and with none
    Serve,
    /// From 50 creates at once to their first results, and the daemon's memory for each idle
    /// sandbox
    Burst,
    /// A fork, a pause and a wake of an idle sandbox of the `base` template, by HTTP
    Pause,
    /// The whole host's CPU time and memory while many sandboxes do nothing
    Idle,
    /// The memory that the host gets back after a guest has freed 256 MiB
    Reclaim,
    /// From a create to the result of Python's first `run_code`, with a warm pool and with none
    Interpreter,
}

impl Scenario {
    /// Returns whether the scenario starts a process whose phases a trace can tell apart.
    pub fn has_phases(self) -> bool {
        matches!(self, Self::Boot | Self::Restore | Self::Run | Self::Start)
    }

    /// Returns whether the scenario measures a whole sandbox as it is installed, in which a peer
    /// has no part.
    pub fn measures_sandbox(self) -> bool {
        self.uses_daemon()
            || matches!(self, Self::Run | Self::Audit | Self::Egress | Self::Mounts | Self::Build)
    }

    /// Returns whether the scenario is a client of `bellglass serve`.
    pub fn uses_daemon(self) -> bool {
        use Scenario::*;
        matches!(self, Serve | Burst | Pause | Idle | Reclaim | Interpreter)
    }

    /// Returns whether the scenario decides for itself how many guests start at once.
    pub fn sets_concurrency(self) -> bool {
        self.uses_daemon() || matches!(self, Self::Density | Self::Build)
    }

    /// Returns whether a run takes so long that the scenario has few runs and no warm-up run.
    pub fn is_long(self) -> bool {
        matches!(self, Self::Density | Self::Build | Self::Burst | Self::Idle | Self::Reclaim)
    }

    /// Returns the name of the template that its sandboxes start from, and the artifact of its image
    /// unless that is `minimal`.
    pub fn template(self) -> (&'static str, Option<Artifact>) {
        match self {
            Self::Mounts | Self::Pause => ("base", Some(Artifact::BaseTemplate)),
            Self::Interpreter => ("code-interpreter-v1", Some(Artifact::InterpreterTemplate)),
            _ => ("minimal", None),
        }
    }

    /// Returns whether the scenario needs a TAP device.
    pub fn needs_tap(self) -> bool {
        matches!(self, Self::Network | Self::Egress)
    }

    /// Returns whether the scenario needs a KVM that can boot Linux.
    pub fn needs_boot(self) -> bool {
        self != Self::Start
    }

    /// Returns why the scenario's ratio to a peer is not trusted, if it is not. Such a ratio is left
    /// off the chart and the page of figures.
    pub fn reason_not_to_compare(self) -> Option<&'static str> {
        (self == Self::Block).then_some("the ratio varies widely between builds of the guest")
    }
    /// Returns the scenario's line of help.
    pub fn description(self) -> String {
        let help = self.to_possible_value().and_then(|value| value.get_help().cloned());
        help.unwrap_or_default().to_string()
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// One scenario with one size and number of guests, which is one point of a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Case {
    pub scenario: Scenario,
    pub cpus: u8,
    pub memory_mib: u32,
    pub concurrency: u8,
}

impl Case {
    /// Returns the memory that its guests have, which is at least what its template is made for.
    pub fn guest_memory_mib(&self) -> u32 {
        match self.scenario {
            Scenario::Reclaim => self.memory_mib + FREED_MIB,
            Scenario::Pause => self.memory_mib.max(512),
            Scenario::Interpreter => self.memory_mib.max(1024),
            _ => self.memory_mib,
        }
    }

    /// Describes the guests' CPUs, memory and concurrency.
    pub fn shape(&self) -> String {
        let Self { cpus, concurrency, .. } = *self;
        let memory_mib = self.guest_memory_mib();
        let plural = if cpus == 1 { "" } else { "s" };
        let together =
            if concurrency == 1 { String::new() } else { format!(", {concurrency} at once") };
        format!("{cpus} vCPU{plural}, {memory_mib} MiB{together}")
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.scenario, self.shape())
    }
}

/// One of the two VMMs in a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Ours,
    Peer,
}

impl Side {
    /// Both sides, with ours first.
    pub const BOTH: [Self; 2] = [Self::Ours, Self::Peer];
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Ours { "ours" } else { "peer" })
    }
}

/// Why a run was made. [`Purpose::Measured`] runs give the figures, and [`Purpose::Counted`] runs
/// only the counts of exits, page faults and system calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    WarmUp,
    Measured,
    Counted,
    Traced,
    Initcalls,
}

/// A VMM to measure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vmm {
    pub side: Side,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub kernel: PathBuf,
    pub boot_args: String,
    /// Whether it is given `--load-snapshot`, which saves it a request, and a working set.
    pub loads_by_flag: bool,
    /// Whether its snapshots' memory is cached in huge pages.
    pub huge_cache: bool,
}

/// Everything that the worker needs to know for one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub cases: Vec<Case>,
    pub vmms: Vec<Vmm>,
    pub api_only: bool,
    pub runs: Option<u32>,
    pub warm_ups: u8,
    /// How many guests `density` and `idle` keep, in place of their own numbers.
    pub clones: Option<u16>,
    /// How many files the repository of `mounts` has.
    pub files: u32,
    /// The images that the emulated host must first copy from its drives.
    pub images: Vec<Image>,
    pub counts: bool,
    pub phases: bool,
    /// The folder in which every file is written. It is in memory, because waiting for a disk makes
    /// the counted clock jump.
    pub scratch: PathBuf,
    /// Whether the host has only just booted, and is still at work on that.
    pub host_is_new: bool,
    /// The kernel modules that the emulated host must load first.
    pub modules: Vec<PathBuf>,
}

/// A template's image, on its way to an emulated host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub drive: PathBuf,
    pub len: u64,
    pub digest: String,
    /// The paths of the image and of its digest in that host's cache.
    pub cached_as: [PathBuf; 2],
}

/// The runs of one case that have one purpose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch {
    pub case: Case,
    pub purpose: Purpose,
    pub runs: u32,
}

impl Plan {
    /// Returns the batches in order. Tracing changes the host's kernel, so it starts when every
    /// figure has been taken.
    pub fn batches(&self) -> Vec<Batch> {
        let mut figures = Vec::new();
        let mut phases = Vec::new();
        for &case in &self.cases {
            let batch = |purpose, runs| Batch { case, purpose, runs };
            // A run of these scenarios is long, so it warms up with single guests instead.
            let is_long = case.scenario.is_long();
            let runs = self.runs.unwrap_or(if is_long { 3 } else { 20 });
            if !is_long && self.warm_ups > 0 {
                figures.push(batch(Purpose::WarmUp, self.warm_ups.into()));
            }
            figures.push(batch(Purpose::Measured, runs));
            if self.counts && !is_long && case.concurrency == 1 {
                phases.push(batch(Purpose::Counted, runs.min(MAX_TRACED_RUNS)));
            }
            if self.phases && case.scenario.has_phases() && case.concurrency == 1 {
                phases.push(batch(Purpose::Traced, runs.min(MAX_TRACED_RUNS)));
                if case.scenario == Scenario::Boot {
                    phases.push(batch(Purpose::Initcalls, 1));
                }
            }
        }
        [figures, phases].concat()
    }

    /// Returns the VMMs that take part in `case`.
    pub fn vmms_in(&self, case: Case) -> impl Iterator<Item = &Vmm> {
        self.vmms
            .iter()
            .filter(move |vmm| vmm.side == Side::Ours || !case.scenario.measures_sandbox())
    }

    /// Returns the number of samples that the whole plan yields.
    pub fn sample_count(&self) -> u64 {
        let count = |Batch { case, runs, .. }| {
            u64::from(runs) * u64::from(case.concurrency) * self.vmms_in(case).count() as u64
        };
        self.batches().into_iter().map(count).sum()
    }

    /// Returns how many live guests `scenario` keeps, if it is `density` or `idle`.
    pub fn clones_of(&self, scenario: Scenario) -> u16 {
        self.clones.unwrap_or(if scenario == Scenario::Idle { 200 } else { 100 })
    }

    /// Returns whether any case is of `scenario`.
    pub fn has(&self, scenario: Scenario) -> bool {
        self.cases.iter().any(|case| case.scenario == scenario)
    }
}

/// The clock that times are measured on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    /// Real time
    Wall,
    /// 1 ns for each instruction, on the emulated host. It repeats, but is no hardware's time
    Counted,
}

/// The machine whose KVM runs the guests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Host {
    /// This machine's if the scenarios and the clock allow, or else an emulated one's
    Auto,
    /// This machine's
    Native,
    /// An emulated machine's
    Emulated,
}

/// Returns each value once, in the order in which they first come.
pub fn distinct<'a, T: PartialEq + Copy + 'a>(values: impl IntoIterator<Item = &'a T>) -> Vec<T> {
    let mut kept = Vec::new();
    for value in values {
        if !kept.contains(value) {
            kept.push(*value);
        }
    }
    kept
}
