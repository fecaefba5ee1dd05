//! Defines the command line of `bellglass-bench`. The comments on its items are the text of
//! `--help`.

use std::path::PathBuf;

use bellglass_machine::vm::BOOT_ARGS;
use clap::{Args, Parser, Subcommand, value_parser};

use crate::host::Placement;
use crate::plan::Scenario;
use crate::report::Outputs;
use crate::{stress, workload};

/// Measures microVMs, alone or beside any VMM with Firecracker's interface
///
/// Exits with 1 if a run fails, `compare` finds a regression or `stress` a fault, and with 2 for
/// any
/// other trouble.
#[derive(Parser)]
#[command(name = "bellglass-bench", version, arg_required_else_help = true)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    /// What to measure
    #[arg(value_name = "SCENARIO", required = true, ignore_case = true, value_delimiter = ',')]
    pub scenarios: Vec<Scenario>,
    #[command(flatten)]
    pub options: Options,
}

// The subcommands. Without one, the program measures the named scenarios.
#[derive(Subcommand)]
pub enum Command {
    /// Measure every scenario that the options allow
    All(Box<Options>),
    /// Print saved runs again, or write them in other forms
    Report {
        /// Files that --jsonl wrote. Only --markdown and --svg take more than one
        #[arg(required = true)]
        saved: Vec<PathBuf>,
        #[command(flatten)]
        outputs: Outputs,
    },
    /// Set two saved runs side by side, and fail if the second is worse
    Compare {
        before: PathBuf,
        after: PathBuf,
        /// The least change that counts
        #[arg(long, value_name = "PERCENT", default_value_t = 3.0, value_parser = percentage)]
        threshold: f64,
    },
    /// Put the sandbox under load and faults, and check that nothing is lost
    Stress(stress::Options),
    /// Run stress scenarios inside the emulated host that `stress` has started
    #[command(hide = true)]
    StressInside { options: String },
    /// Take the measurements of a plan, on the host that runs the guests
    #[command(hide = true)]
    Worker { plan: String },
    /// Carry out the timed tasks inside a guest
    #[command(hide = true)]
    Workload(workload::Options),
}

// The options of a measurement. A doc comment here would replace the text of `all --help`.
#[derive(Args)]
pub struct Options {
    /// Another VMM, to take turns with ours. The emulated host needs a static one
    #[arg(long, value_name = "PATH")]
    pub peer: Option<PathBuf>,
    /// One more argument for the peer, such as --no-seccomp. Repeatable
    #[arg(long, value_name = "ARGUMENT", requires = "peer", allow_hyphen_values = true)]
    pub peer_arg: Vec<String>,
    /// A guest kernel for the peer alone
    #[arg(long, value_name = "PATH", requires = "peer")]
    pub peer_kernel: Option<PathBuf>,
    /// A guest command line for the peer alone
    #[arg(long, value_name = "TEXT", requires = "peer")]
    pub peer_boot_args: Option<String>,
    /// Cache the peer's snapshot in huge pages too, as a sandbox does its own
    #[arg(long, requires = "peer")]
    pub peer_huge_cache: bool,
    /// A VMM to measure in place of ours
    #[arg(long, value_name = "PATH")]
    pub vmm: Option<PathBuf>,
    /// Another guest kernel, with virtio, vsock, EROFS, ext4, overlayfs and cgroups built in
    #[arg(long, value_name = "PATH")]
    pub kernel: Option<PathBuf>,
    /// The guest kernel's command line
    #[arg(long, value_name = "TEXT", default_value = BOOT_ARGS)]
    pub boot_args: String,
    /// Set every VM up by API requests, not by the quickest route that its VMM offers
    #[arg(long)]
    pub api_only: bool,

    /// The numbers of vCPUs to sweep, such as 1,2,4
    #[arg(long, value_name = "N", default_value = "1", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u8).range(1..=32))]
    pub cpus: Vec<u8>,
    /// The guest memory sizes to sweep
    #[arg(long, value_name = "MiB", default_value = "128", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u32).range(48..=1 << 20))]
    pub memory: Vec<u32>,
    /// The numbers of guests at once to sweep
    #[arg(long, value_name = "N", default_value = "1", value_delimiter = ',')]
    #[arg(value_parser = value_parser!(u8).range(1..=64))]
    pub concurrency: Vec<u8>,
    /// How many runs to count [default: 20, or 3 for density, build, burst, idle and reclaim]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub runs: Option<u32>,
    /// How many runs come first, and are not counted
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub warm_ups: u8,
    /// How many live guests `density` and `idle` make [default: 100 and 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..=1000))]
    pub clones: Option<u16>,
    /// How many files `mounts` has. Its copy has 1 MiB for each 100 [default: 10000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000))]
    pub files: Option<u32>,
    /// Add runs that trace the VMM's phases and time the guest's initcalls
    #[arg(long)]
    pub phases: bool,
    /// Add runs that count VM exits, page faults and system calls
    #[arg(long)]
    pub counts: bool,

    #[command(flatten)]
    pub placement: Placement,
    #[command(flatten)]
    pub outputs: Outputs,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|value| (0.0..=1000.0).contains(value)).ok_or("give a number from 0 to 1000")
}
