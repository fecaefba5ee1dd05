//! Where a plan runs, and on which clock.

use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bellglass_sandbox::Installation;
use bellglass_sandbox::host::{EmulatedHost, INSIDE, Kvm, probe};
use bellglass_sandbox::protocol::{Exec, Exit};
use clap::ValueEnum;
use serde::Serialize;

use crate::plan::Plan;
use crate::sample::Sample;

/// For the emulated host's own kernel and files.
const EMULATED_HOST_MIB: u32 = 1024;

/// Ends an emulated host that hangs. A run there takes a few seconds.
const LIMIT: Duration = Duration::from_secs(180);
const LIMIT_PER_RUN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    /// Real time
    Wall,
    /// 1 ns for each instruction, on the emulated host. It repeats, but is no hardware's time
    Counted,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Host {
    /// This machine's if it can boot Linux and the clock allows, or else an emulated one's
    Auto,
    /// This machine's
    Native,
    /// An emulated machine's
    Emulated,
}

#[derive(Clone, Copy, clap::Args, Serialize)]
pub struct Placement {
    /// What times are measured in
    #[arg(long, value_enum, default_value_t = Clock::Wall)]
    pub clock: Clock,
    /// Whose KVM runs the guests
    #[arg(long, value_enum, default_value_t = Host::Auto, env = "BELLGLASS_HOST")]
    pub host: Host,
}

impl Placement {
    /// Settles [`Host::Auto`], and refuses what this machine cannot do.
    pub async fn resolve(self, installation: &Installation) -> Result<Self> {
        let host = match (self.host, self.clock) {
            (Host::Native, Clock::Counted) => bail!("only the emulated host has a counted clock"),
            (Host::Emulated, _) | (_, Clock::Counted) => Host::Emulated,
            (asked, Clock::Wall) => match probe(installation).await? {
                Kvm::Works => Host::Native,
                Kvm::Unusable { .. } if asked == Host::Auto => Host::Emulated,
                Kvm::Unusable { reason, fix } => bail!("{reason}: {fix}"),
            },
        };
        Ok(Self { host, ..self })
    }

    pub async fn run(self, installation: &Installation, plan: &Plan) -> Result<Vec<Sample>> {
        match self.host {
            Host::Emulated => self.run_emulated(installation, plan.clone()).await,
            _ => plan.run(installation),
        }
    }

    /// Waiting for real I/O would make the counted clock jump. So every file is in memory, and no
    /// sample is sent before the last is taken.
    async fn run_emulated(
        self,
        installation: &Installation,
        mut plan: Plan,
    ) -> Result<Vec<Sample>> {
        let this = env::current_exe()?;
        let program = Path::new(INSIDE.programs).join(this.file_name().unwrap_or_default());
        let mut host = EmulatedHost {
            memory_mib: plan.guest.memory_mib.saturating_add(EMULATED_HOST_MIB),
            counted_clock: self.clock == Clock::Counted,
            programs: vec![this],
            ..EmulatedHost::default()
        };
        for (name, path) in [("kernel", &mut plan.guest.kernel), ("vmm", &mut plan.guest.vmm)] {
            if let Some(path) = path {
                let outside = std::mem::replace(path, Path::new(INSIDE.files).join(name));
                host.files.push((outside, name.into()));
            }
        }

        let argv = [&*program.to_string_lossy(), "sample", &serde_json::to_string(&plan)?];
        let exec = Exec {
            env: vec![
                ("BELLGLASS_HOME".into(), "/dev/shm/home".into()),
                ("TMPDIR".into(), "/dev/shm".into()),
            ],
            time_limit: Some(LIMIT + LIMIT_PER_RUN * plan.runs),
            ..Exec::new(argv)
        };
        let (emulator, execution) = host.run(installation, exec).await?;
        let output = execution.output(&[]).await;
        emulator.stop().await;

        let output = output?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.exit == Exit::Code(0),
            "on the emulated host ({:?}): {}",
            output.exit,
            said.trim()
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
