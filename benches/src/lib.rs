//! Measures bellglass, or any VMM with Firecracker's interface.
//!
//! A [`plan::Plan`] says what to run. [`host`] carries it out, here or on the emulated host, and
//! returns raw [`sample::Sample`]s. [`report`] is the only part that does arithmetic on them.

mod boot;
mod command;
mod host;
mod memory;
mod plan;
mod report;
mod restore;
mod sample;
mod vm;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use bellglass_sandbox::Installation;
use clap::{Args, Parser};

use crate::host::Placement;
use crate::plan::{Guest, Plan, Scenario};
use crate::report::Report;

/// Measures microVMs. Exits with 1 if any run fails
#[derive(Parser)]
#[command(name = "bellglass-bench", version)]
enum Command {
    /// Time each phase from the VMM's start to the exit of a command in its guest
    Boot(Options),
    /// The same from a warm snapshot, with the step that makes a clone distinct
    Restore(Options),
    /// The part that runs on the emulated host: a plan in, samples out
    #[command(hide = true)]
    Sample { plan: String },
}

#[derive(Args)]
struct Options {
    #[command(flatten)]
    guest: Guest,
    #[command(flatten)]
    placement: Placement,
    /// How many runs to count, after one to warm up
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    runs: u32,
    /// Print the summary and every sample as JSON
    #[arg(long)]
    json: bool,
}

pub fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("bellglass-bench: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    let installation = Installation::from_env()?;
    match command {
        Command::Boot(options) => measure(&installation, Scenario::Boot, options),
        Command::Restore(options) => measure(&installation, Scenario::Restore, options),
        Command::Sample { plan } => {
            let samples = serde_json::from_str::<Plan>(&plan)?.run(&installation)?;
            serde_json::to_writer(io::stdout(), &samples)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn measure(installation: &Installation, scenario: Scenario, options: Options) -> Result<ExitCode> {
    let Options { guest, placement, runs, json } = options;
    let plan = Plan { scenario, guest, runs };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (placement, samples) = runtime.block_on(async {
        let placement = placement.resolve(installation).await?;
        anyhow::Ok((placement, placement.run(installation, &plan).await?))
    })?;

    let report = Report::new(plan, placement, samples);
    let text = if json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{}", text.trim_end())?;
    Ok(if report.failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
