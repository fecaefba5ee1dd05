//! The `bellglass-bench` program, which measures bellglass or any VMM with Firecracker's interface.
//!
//! `planner` turns the options into a `Plan`. `host` starts a `worker` for that plan, on this
//! machine or on the emulated host. The worker runs each scenario, and sends back the raw samples
//! that `record` defines. Some scenarios also run this program inside their guest, as the
//! `workload`. Only `report` computes anything from the samples.
//!
//! `stress` is a separate command, which checks that nothing is lost under load and faults.

mod cli;
mod client;
mod host;
mod https;
pub mod interface;
mod manifest;
mod message;
mod output;
mod plan;
mod planner;
mod progress;
mod record;
mod report;
mod stress;
mod wait;
mod worker;
mod workload;

use std::process::ExitCode;

use anyhow::Result;
use bellglass_setup::Installation;
use clap::Parser;

use crate::cli::{Cli, Command, Options};
use crate::message::Message;
use crate::output::{print, printable};
use crate::plan::Scenario;
use crate::progress::Progress;
use crate::record::{Record, Results};
use crate::report::{Comparison, Outputs};

/// Parses the command line, runs the command, and returns its exit status.
pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("bellglass-bench: {}", printable(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}

/// Runs the command. Returns `false` if a run failed, a comparison found a regression, or a stress
/// test found a fault.
fn run(Cli { command, scenarios, options }: Cli) -> Result<bool> {
    match command {
        None => measure(&scenarios, &options),
        Some(Command::All(options)) => measure(&[], &options),
        Some(Command::Report { saved, outputs }) => {
            let runs = saved.iter().map(|path| Results::load(path)).collect::<Result<Vec<_>>>()?;
            let has_peer = runs.iter().any(|results| results.manifest.peer.is_some());
            outputs.check(runs.len(), has_peer)?;
            present(&runs, &outputs)
        }
        Some(Command::Compare { before, after, threshold }) => {
            let before = Results::load(&before)?;
            let after = Results::load(&after)?;
            let comparison = Comparison::new(&before, &after, threshold)?;
            print(&comparison.to_string())?;
            Ok(comparison.passed())
        }
        Some(Command::Stress(options)) => stress::run(options),
        Some(Command::StressInside { options }) => stress::run(serde_json::from_str(&options)?),
        Some(Command::Worker { plan }) => worker::run(&serde_json::from_str(&plan)?).map(|()| true),
        Some(Command::Workload(options)) => workload::serve(&options).map(|()| true),
    }
}

/// Measures the scenarios, or all of them if none is named, and reports the results.
fn measure(scenarios: &[Scenario], options: &Options) -> Result<bool> {
    options.outputs.check(1, options.peer.is_some())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let results = runtime.block_on(collect(&Installation::from_env()?, scenarios, options))?;
    present(&[results], &options.outputs)
}

/// Plans a run, has the worker carry it out, and gathers the samples. A run that ends early keeps
/// the samples that it has.
async fn collect(
    installation: &Installation,
    scenarios: &[Scenario],
    options: &Options,
) -> Result<Results> {
    let (plan, notes) = planner::plan(installation, scenarios, options).await?;
    let placement = options.placement.resolve(installation, &plan).await?;
    let manifest = planner::manifest(installation, &plan, placement).await?;
    let mut results = Results { notes, ..Results::new(manifest) };

    let progress = Progress::start(plan.sample_count());
    let receive = |message| {
        match message {
            Message::Begun(batch) => progress.begin(batch),
            Message::Alive => progress.tick(),
            Message::Record(record) => {
                if matches!(*record, Record::Sample(_)) {
                    progress.advance();
                }
                results.add(*record)?;
            }
        }
        Ok(())
    };
    match placement.run(installation, plan, receive).await {
        Err(error) if results.samples.is_empty() => return Err(error),
        Err(error) => results.cut = Some(format!("{error:#}")),
        Ok(()) => {}
    }
    Ok(results)
}

/// Prints the runs and writes their files. Returns whether every run succeeded.
fn present(runs: &[Results], outputs: &Outputs) -> Result<bool> {
    // The files are written even if printing fails, and the other way round.
    let written = outputs.write(runs);
    let texts: Vec<_> = runs.iter().map(report::text).collect();
    print(&texts.join("\n")).and(written)?;
    Ok(runs.iter().all(Results::succeeded))
}
