//! Runs each scenario once, and takes its readings.

mod build;
mod density;
mod idle;
mod initcalls;
mod inspected;
mod lifecycle;
mod mounts;
mod saved;
mod serve;
mod supervision;
mod tasks;

use anyhow::Result;

pub use self::initcalls::initcalls;
use crate::plan::Scenario;
use crate::worker::trial::Trial;
use crate::worker::vm::VmFactory;

/// Runs the factory's scenario once, and records its readings in `trial`.
pub fn measure(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let measure = match factory.case.scenario {
        Scenario::Boot => lifecycle::boot,
        Scenario::Restore => lifecycle::restore,
        Scenario::Run => lifecycle::run,
        Scenario::Start => lifecycle::start,
        Scenario::Snapshot => lifecycle::snapshot,
        Scenario::Teardown => lifecycle::teardown,
        Scenario::Density => density::measure,
        Scenario::Block => tasks::block,
        Scenario::Vsock => tasks::vsock,
        Scenario::Network => tasks::network,
        Scenario::Compute => tasks::compute,
        Scenario::Audit => supervision::audit,
        Scenario::Egress => {
            supervision::egress(factory, trial)?;
            inspected::measure
        }
        Scenario::Mounts => mounts::measure,
        Scenario::Build => build::measure,
        Scenario::Serve | Scenario::Interpreter => serve::first_result,
        Scenario::Burst => serve::burst,
        Scenario::Pause => saved::measure,
        Scenario::Idle => idle::idle,
        Scenario::Reclaim => idle::reclaim,
    };
    measure(factory, trial)
}

/// Takes the readings that need a second start of a VMM, which a trace of phases could not tell from the
/// first.
pub fn measure_untraced(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    match factory.case.scenario {
        Scenario::Run => lifecycle::run_after_a_minute(factory, trial),
        _ => Ok(()),
    }
}

/// Makes the snapshot that a scenario's runs start from.
pub fn prepare(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    match factory.case.scenario {
        Scenario::Restore => {
            let snapshot = factory.new_snapshot(trial)?;
            factory.snapshot.get_or_init(|| snapshot);
            Ok(())
        }
        Scenario::Run => lifecycle::run_true(factory, trial),
        Scenario::Mounts => mounts::prepare(factory),
        scenario if scenario.uses_daemon() => serve::prepare(factory, trial),
        _ => Ok(()),
    }
}
