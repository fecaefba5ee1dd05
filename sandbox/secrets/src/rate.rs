//! Limits how often the operator's mint commands run, since tenants decide when they do.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{error, fmt};

use crate::program::Program;
use crate::util::lock;

/// How many mints one sandbox may cause in a minute. They may all come at once.
pub const PER_SANDBOX: u32 = 120;

/// How often one mint command may run in a minute, for all of this process's sandboxes together.
pub const PER_COMMAND: u32 = 600;

const MINUTE: Duration = Duration::from_secs(60);

static COMMANDS: LazyLock<Mutex<HashMap<Program, Bucket>>> = LazyLock::new(Mutex::default);

/// A mint was refused because too many have run lately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MintRateExceeded {
    Sandbox,
    Command,
}

impl fmt::Display for MintRateExceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, whom) = match self {
            Self::Sandbox => (PER_SANDBOX, "one sandbox"),
            Self::Command => (PER_COMMAND, "all sandboxes"),
        };
        write!(
            f,
            "at most {limit} values a minute are minted for {whom}; wait a moment, and name a \
             secret only in the commands that need it"
        )
    }
}

impl error::Error for MintRateExceeded {}

/// A token bucket, kept as the time at which it will be full again.
#[derive(Clone, Copy, Default)]
pub struct Bucket(Option<Instant>);

impl Bucket {
    /// Returns the bucket with one token fewer, if it has one.
    fn less_one(self, per_minute: u32, now: Instant) -> Option<Self> {
        let full_at = self.0.map_or(now, |full_at| full_at.max(now)) + MINUTE / per_minute;
        (full_at <= now + MINUTE).then_some(Self(Some(full_at)))
    }

    /// Counts one run of `mint` against this bucket, which is a sandbox's, and against the command's.
    pub fn take(&mut self, mint: &Program, now: Instant) -> Result<(), MintRateExceeded> {
        let own = self.less_one(PER_SANDBOX, now).ok_or(MintRateExceeded::Sandbox)?;
        let mut commands = lock(&COMMANDS);
        commands.retain(|_, bucket| bucket.0 > Some(Instant::now()));
        let shared = commands.entry(mint.clone()).or_default();
        *shared = shared.less_one(PER_COMMAND, now).ok_or(MintRateExceeded::Command)?;
        *self = own;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sandbox_and_each_command_has_a_rate() {
        let program = |name: &str| Program { argv: vec![name.into()], dir: "/rates".into() };
        let (mint, now) = (program("mint"), Instant::now() + MINUTE);
        let mut sandboxes = [Bucket::default(); (PER_COMMAND / PER_SANDBOX) as usize];
        for sandbox in &mut sandboxes {
            (0..PER_SANDBOX).for_each(|_| sandbox.take(&mint, now).unwrap());
            assert_eq!(sandbox.take(&mint, now), Err(MintRateExceeded::Sandbox));
        }
        assert_eq!(Bucket::default().take(&mint, now), Err(MintRateExceeded::Command));
        assert_eq!(Bucket::default().take(&program("another"), now), Ok(()));

        let later = now + MINUTE / PER_SANDBOX;
        assert_eq!(sandboxes[0].take(&mint, later), Ok(()));
        assert_eq!(sandboxes[0].take(&mint, later), Err(MintRateExceeded::Sandbox));
    }
}
