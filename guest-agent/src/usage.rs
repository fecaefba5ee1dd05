//! Measures how much of its CPUs, memory and disk the guest is using, for the host's metrics.

use std::fs;
use std::io;

use bellglass_protocol::Usage;
use rustix::fs::statvfs;

use crate::error::Context;

/// Reads the present figures from `/proc` and the root file system.
pub fn read() -> io::Result<Usage> {
    let file = |path| fs::read_to_string(path).context(path);
    let stat = file("/proc/stat")?;
    let meminfo = file("/proc/meminfo")?;
    let disk = statvfs("/")?;
    let size = |name| numbers(&meminfo, name).next().unwrap_or(0) << 10;
    // The fourth and fifth are idle and waiting for the disk. Those after the eighth count again.
    let times = Vec::from_iter(numbers(&stat, "cpu ").take(8));
    let idle_time = times.iter().skip(3).take(2).sum();
    Ok(Usage {
        busy_time: times.iter().sum::<u64>() - idle_time,
        idle_time,
        memory: size("MemTotal:"),
        memory_used: size("MemTotal:").saturating_sub(size("MemAvailable:")),
        memory_cached: size("Cached:"),
        disk: disk.f_blocks * disk.f_frsize,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
    })
}

/// Returns the numbers on the line that starts with `name`.
fn numbers<'a>(file: &'a str, name: &str) -> impl Iterator<Item = u64> + use<'a> {
    let line = file.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    line.split_whitespace().map_while(|word| word.parse().ok())
}
