//! Runs each scenario once, and takes its readings.

mod density;
mod initcalls;
mod lifecycle;
mod serve;
mod supervision;
mod tasks;

use anyhow::Result;

pub use self::initcalls::initcalls;
use crate::plan::Scenario;
use crate::worker::trial::Trial;
use crate::worker::vm::Rig;

/// Runs the rig's scenario once, and records its readings in `trial`.
pub fn measure(rig: &Rig, trial: &mut Trial) -> Result<()> {
    let measure = match rig.case.scenario {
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
        Scenario::Egress => supervision::egress,
        Scenario::Serve => serve::first_result,
        Scenario::Burst => serve::burst,
    };
    measure(rig, trial)
}

/// Makes the snapshot that a scenario's runs start from.
pub fn prepare(rig: &Rig, trial: &mut Trial) -> Result<()> {
    match rig.case.scenario {
        Scenario::Restore => rig.new_snapshot(trial).map(|new| _ = rig.snapshot.set(new)),
        Scenario::Run => lifecycle::run_true(rig, trial),
        Scenario::Serve | Scenario::Burst => serve::prepare(rig, trial),
        _ => Ok(()),
    }
}
