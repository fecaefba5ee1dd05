//! Counts VM exits, page faults and system calls. The counted clock undercharges all three, so a change
//! that gains time by raising them may lose on hardware.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::tracer::Tracer;

/// The names of the counts, in the order in which [`Counters::read`] gives them.
pub const NAMES: [&str; 3] = ["exits", "page faults", "system calls"];

/// The host kernel's counts for this process and its descendants. Page faults are the whole host's.
pub struct Counters {
    exits: EventCounter,
    vmstat: File,
    system_calls: EventCounter,
}

impl Counters {
    /// Starts to count, which needs root.
    pub fn start() -> Result<Self> {
        Ok(Self {
            exits: EventCounter::start("kvm/kvm_exit")?,
            vmstat: File::open("/proc/vmstat")?,
            system_calls: EventCounter::start("raw_syscalls/sys_enter")?,
        })
    }

    /// Returns the counts so far. It makes a few system calls itself.
    pub fn read(&self) -> Result<[u64; 3]> {
        Ok([self.exits.read()?, sum_of(&self.vmstat, &["pgfault"])?, self.system_calls.read()?])
    }
}

/// A trace buffer with one tracepoint, of which only the statistics are read.
struct EventCounter {
    statistics: Vec<File>,
    _tracer: Tracer,
}

impl EventCounter {
    fn start(event: &str) -> Result<Self> {
        let tracer = Tracer::counting(event)?;
        let cpus = fs::read_dir(tracer.path("per_cpu"))?;
        let statistics = cpus.map(|cpu| File::open(cpu?.path().join("stats")));
        Ok(Self { statistics: statistics.collect::<Result<_, _>>()?, _tracer: tracer })
    }

    fn read(&self) -> Result<u64> {
        self.statistics.iter().map(|file| sum_of(file, &["entries:", "overrun:"])).sum()
    }
}

/// Adds up the numbers on those lines of a kernel's file that start with one of `keys`.
fn sum_of(file: &File, keys: &[&str]) -> Result<u64> {
    let mut text = [0; 8192];
    let len = file.read_at(&mut text, 0)?;
    let text = String::from_utf8_lossy(&text[..len]);
    let value = |key: &&str| {
        let number =
            text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse::<u64>().ok());
        number.with_context(|| format!("the host's kernel gives no count of {key}"))
    };
    keys.iter().map(value).sum()
}
