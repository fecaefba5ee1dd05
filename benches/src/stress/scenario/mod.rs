//! The scenarios, with their full counts and their time boxes.

mod abuse;
mod attacks;
mod egress;
mod exhaustion;
mod hostile;
mod kills;
mod lifecycle;
mod races;
mod snapshots;
mod streams;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::site::Site;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Scenario {
    Boots,
    Restores,
    Bursts,
    Density,
    Dirty,
    Commands,
    Transfers,
    Snapshots,
    Kills,
    Exhaustion,
    Abuse,
    Hostile,
    Egress,
    Races,
    Soak,
}

/// The counts suit real hardware. On a slower host the time ends first.
pub struct Terms {
    pub count: u64,
    pub unit: &'static str,
    pub minutes: u32,
    run: fn(&Site) -> Result<()>,
}

impl Scenario {
    pub fn terms(self) -> Terms {
        let terms = |count, unit, minutes, run| Terms { count, unit, minutes, run };
        match self {
            Self::Boots => terms(1000, "cold boots", 15, lifecycle::boots),
            Self::Restores => terms(10_000, "restore-run-destroy cycles", 30, lifecycle::restores),
            Self::Bursts => terms(1000, "starts in bursts", 5, lifecycle::bursts),
            Self::Density => terms(1000, "live sandboxes", 15, lifecycle::density),
            Self::Dirty => terms(100, "guests that dirty 100 MiB", 5, lifecycle::dirty),
            Self::Commands => terms(20_000, "commands", 15, streams::commands),
            Self::Transfers => terms(768, "rounds of transfers", 15, streams::transfers),
            Self::Snapshots => terms(2500, "pauses and snapshots", 20, snapshots::run),
            Self::Kills => terms(1000, "SIGKILLs", 20, kills::run),
            Self::Exhaustion => terms(exhaustion::COUNT, "shortages", 10, exhaustion::run),
            Self::Abuse => terms(100, "abusive guests", 10, abuse::run),
            Self::Hostile => terms(hostile::COUNT, "turns of attacks", 5, hostile::run),
            Self::Egress => terms(20_000, "requests", 10, egress::run),
            Self::Races => terms(2000, "races", 10, races::run),
            Self::Soak => terms(1_000_000, "mixed steps", 120, lifecycle::soak),
        }
    }

    pub fn run(self, site: &Site) -> Result<()> {
        (self.terms().run)(site)
    }

    /// Whether the daemon may have errors to log, and sandboxes may end by themselves.
    pub fn has_faults(self) -> bool {
        matches!(self, Self::Kills | Self::Exhaustion | Self::Abuse)
    }

    /// Whether its daemon stays on this machine when the guests need an emulated host. That keeps the
    /// emulator's slowness out of the daemon's own times.
    pub fn measures_the_daemon(self) -> bool {
        self == Self::Hostile
    }

    /// Returns the table of scenarios for `--help`.
    pub fn table() -> String {
        let rows = Self::value_variants().iter().map(|scenario| {
            let Terms { count, unit, minutes, .. } = scenario.terms();
            format!("\n  {:12}{count} {unit}, or {minutes} minutes", scenario.to_string())
        });
        "Scenarios:".to_owned() + &String::from_iter(rows)
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
