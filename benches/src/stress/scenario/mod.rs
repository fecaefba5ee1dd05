//! Runs the scenarios that the [`catalog`](super::catalog) names.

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

use anyhow::Result;

use super::catalog::Scenario;
use super::site::Site;

impl Scenario {
    /// Runs this scenario against the daemon of `site`.
    pub fn run(self, site: &Site) -> Result<()> {
        match self {
            Self::Boots => lifecycle::boots(site),
            Self::Restores => lifecycle::restores(site),
            Self::Bursts => lifecycle::bursts(site),
            Self::Density => lifecycle::density(site),
            Self::Dirty => lifecycle::dirty(site),
            Self::Commands => streams::commands(site),
            Self::Transfers => streams::transfers(site),
            Self::Snapshots => snapshots::run(site),
            Self::Kills => kills::run(site),
            Self::Exhaustion => exhaustion::run(site),
            Self::Abuse => abuse::run(site),
            Self::Hostile => hostile::run(site),
            Self::Egress => egress::run(site),
            Self::Races => races::run(site),
            Self::Soak => lifecycle::soak(site),
        }
    }
}
