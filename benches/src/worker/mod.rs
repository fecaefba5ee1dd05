//! The worker, which takes a plan's measurements on the KVM of the machine that it runs on. It uses
//! blocking calls, so that no async scheduler blurs a time.
//!
//! It is a process of its own, and a small one, since every VMM is forked from it. It waits until
//! each message to its parent is acknowledged, so that none is under way while a run is being
//! timed.

pub mod agent;
mod api;
mod counters;
pub mod daemon;
mod images;
pub mod memory;
pub mod network;
mod phases;
mod scenario;
mod tracer;
pub mod trial;
pub mod vm;

use std::fs::File;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use bellglass_setup::Installation;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::counters::Counters;
use self::tracer::Tracer;
use self::trial::{Trial, run_concurrently};
use self::vm::VmFactory;
use crate::manifest::machine_facts;
use crate::message::{Message, note, record, send};
use crate::plan::{Batch, Plan, Purpose, Scenario};
use crate::record::{Record, Sample};

/// The number of open files that a jailer allows. A VMM may size its table of descriptors by the
/// limit that it inherits.
const OPEN_FILES: u64 = 2048;

/// The hard limit on open files that the systemd service has. The kernel's own is only 4,096.
const OPEN_FILES_OF_A_DAEMON: u64 = 524_288;

/// Takes every measurement of `plan`, and sends the samples to the parent.
pub fn run(plan: &Plan) -> Result<()> {
    let installation = Installation::from_env()?;
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = Some(maximum.map_or(OPEN_FILES, |maximum| maximum.min(OPEN_FILES)));
    setrlimit(Resource::Nofile, Rlimit { current, maximum })?;
    // Only root may do this, and only a daemon with hundreds of sandboxes needs it.
    let raised = maximum.map(|maximum| maximum.max(OPEN_FILES_OF_A_DAEMON));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum: raised });
    for module in &plan.modules {
        rustix::system::finit_module(File::open(module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
    }
    images::install(plan).context("cannot copy a template's image")?;
    let networked = plan.cases.iter().filter(|case| case.scenario.needs_tap());
    let isolated = networked.map(|case| case.concurrency).max().map(network::isolate);
    let no_network = isolated.and_then(Result::err).map(|why| format!("no TAP device: {why:#}"));
    if plan.host_is_new {
        // Linux changes its clock source a second after it has booted.
        thread::sleep(Duration::from_secs(2));
    }
    record(Record::Host { facts: machine_facts() })?;

    for batches in plan.batches().chunk_by(|a, b| a.case == b.case) {
        let case = batches[0].case;
        let mut factories = Vec::new();
        for vmm in plan.vmms_in(case) {
            let factory = VmFactory::new(&installation, plan, vmm, case)?;
            let unprepared = match case.scenario {
                scenario if scenario.needs_tap() => no_network.clone(),
                _ => run_concurrently(1, |trial| scenario::prepare(&factory, trial)).remove(0).1,
            };
            factories.push((factory, unprepared));
        }
        batches.iter().try_for_each(|batch| run_batch(&factories, *batch))?;
    }
    Ok(())
}

/// Runs one batch for each VMM in turn. A factory that could not be prepared comes with the reason,
/// and each of its runs fails with that reason.
fn run_batch(
    factories: &[(VmFactory, Option<String>)],
    Batch { case, purpose, runs }: Batch,
) -> Result<()> {
    let doing = match purpose {
        Purpose::WarmUp => ", warming up",
        Purpose::Measured => "",
        Purpose::Counted => ", counting",
        Purpose::Traced => ", tracing",
        Purpose::Initcalls => ", timing initcalls",
    };
    send(&Message::Begun(format!("{case}{doing}")))?;
    let tracer = match (purpose == Purpose::Traced).then(Tracer::start).transpose() {
        Ok(tracer) => tracer,
        Err(error) => return note(format!("The VMM's phases are absent: {error:#}.")),
    };
    let counters = match (purpose == Purpose::Counted).then(Counters::start).transpose() {
        Ok(counters) => counters.map(Arc::new),
        Err(error) => return note(format!("The counts are absent: {error:#}.")),
    };
    if tracer.is_some() && case.scenario != Scenario::Run {
        note("Only `run` has a jail phase: the other scenarios start the VMM without a jailer.")?;
    }

    let mut turns: Vec<_> = factories.iter().collect();
    for run in 1..=runs {
        for (factory, unprepared) in &turns {
            let measure = |trial: &mut Trial| match (unprepared, &tracer) {
                (Some(why), _) => Err(Error::msg(why.clone())),
                (None, Some(tracer)) => traced(tracer, factory, trial),
                _ if purpose == Purpose::Initcalls => scenario::initcalls(factory, trial),
                _ => {
                    trial.counters = counters.clone();
                    scenario::measure(factory, trial)?;
                    scenario::measure_untraced(factory, trial)
                }
            };
            for (lane, (readings, error)) in (0..).zip(run_concurrently(case.concurrency, measure))
            {
                let side = factory.vmm.side;
                record(Record::Sample(Sample { case, side, purpose, run, lane, readings, error }))?;
            }
        }
        // Each VMM goes first in every other run.
        turns.reverse();
    }
    Ok(())
}

/// Runs a scenario under the tracer, and adds the VMM's phases to its readings.
fn traced(tracer: &Tracer, factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let trace = tracer.record(|| scenario::measure(factory, trial))?;
    match phases::find(&trace, trial.origin()) {
        Ok(phases) => {
            for (name, time) in phases {
                trial.time(name, time);
            }
        }
        Err(why) => note(format!("The VMM's phases are absent from {}: {why}.", factory.case))?,
    }
    Ok(())
}
