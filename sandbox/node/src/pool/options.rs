//! What the operator says about pools.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use bellglass_core::limits::{CPUS, MEMORY_MIB};
use bellglass_storage::template::Name;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Keep a pool of this template from the start, and for good. It may be repeated
    #[arg(long, value_name = "TEMPLATE[:CPUS:MiB]")]
    pub warm: Vec<Warm>,
    /// The fewest paused VMs to keep ready for each template and shape that is in use [default: 1]
    #[arg(long, value_name = "N")]
    pool_min: Option<usize>,
    /// The most. 0 turns pools off [default: 64, or 2 on an emulated host]
    #[arg(long, value_name = "N")]
    pool_max: Option<usize>,
    /// Pools give way when the host has less memory available than this
    #[arg(long, value_name = "MiB", default_value = "512")]
    pub pool_reserve: u32,
}

#[derive(Clone)]
pub struct Warm {
    pub template: Name,
    /// Its CPUs and its memory, unless they are the template's own.
    pub shape: Option<(u8, u32)>,
}

impl Options {
    /// The fewest spares in a pool, and the most.
    pub fn bounds(&self, emulated: bool) -> Result<(usize, usize)> {
        // Each emulated spare is a whole machine.
        let usual = if emulated { 2 } else { 64 };
        let max = self.pool_max.unwrap_or(usual.max(self.pool_min.unwrap_or(0)));
        let min = self.pool_min.unwrap_or(max.min(1));
        ensure!(min <= max, "--pool-min must not be above --pool-max");
        ensure!(min > 0 || self.warm.is_empty(), "--warm needs --pool-min and --pool-max above 0");
        Ok((min, max))
    }
}

impl FromStr for Warm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (template, shape) = match Vec::from_iter(text.split(':'))[..] {
            [template] => (template, None),
            [template, cpus, memory] => {
                let cpus = cpus.parse().ok().filter(|cpus| CPUS.contains(cpus));
                let memory = memory.parse().ok().filter(|memory| MEMORY_MIB.contains(memory));
                let why = || format!("give CPUs in {CPUS:?}, and memory in {MEMORY_MIB:?}");
                (template, Some(cpus.zip(memory).with_context(why)?))
            }
            _ => bail!("give a template's name, or one like base:2:1024"),
        };
        Ok(Self { template: template.parse()?, shape })
    }
}
