//! Measures bellglass, or any VMM with Firecracker's interface.
//!
//! A [`plan::Plan`] says what to run. [`host`] starts a [`worker`] for it, here or on the emulated
//! host, which runs each scenario and sends back raw [`record::Sample`]s. Some scenarios also
//! run this program in their guest, as a [`workload`]. Only [`report`] does arithmetic on samples.
//!
//! [`stress`] is apart from all that. It asks whether anything is lost, not how fast.

mod cli;
mod client;
mod host;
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

/// Runs the command, and returns whether all was well with what was measured.
fn run(Cli { command, scenarios, options }: Cli) -> Result<bool> {
    match command {
        None => measure(&scenarios, &options),
        Some(Command::All(options)) => measure(&[], &options),
        Some(Command::Report { saved, outputs }) => {
            let results = Results::load(&saved)?;
            outputs.check(results.manifest.peer.is_some())?;
            present(&results, &outputs)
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

fn measure(scenarios: &[Scenario], options: &Options) -> Result<bool> {
    options.outputs.check(options.peer.is_some())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let results = runtime.block_on(collect(&Installation::from_env()?, scenarios, options))?;
    present(&results, &options.outputs)
}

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

fn present(results: &Results, outputs: &Outputs) -> Result<bool> {
    // Neither failure may cost the other its results.
    let written = outputs.write(results);
    print(&report::text(results)).and(written)?;
    Ok(results.succeeded())
}
