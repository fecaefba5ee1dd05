//! The manifest of a run, which says what ran and on which machine.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread::available_parallelism;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_getres};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::plan::{Clock, Host, Side};

/// Named facts about a machine or a run, as text.
pub type Facts = BTreeMap<String, String>;

/// The unit of a reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    #[serde(rename = "ms")]
    Millisecond,
    #[serde(rename = "MiB")]
    Mebibyte,
    #[serde(rename = "ratio")]
    Ratio,
    #[serde(rename = "VMs")]
    Vms,
    #[serde(rename = "%")]
    Percent,
    #[serde(rename = "count")]
    Events,
}

/// The setting that says which kernels the guests boot, unless that is a sandbox's own.
pub const GUEST_KERNELS: &str = "guest kernels";

/// The description of a run: its command, programs and machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub started: String,
    pub command: Vec<String>,
    pub clock: Clock,
    pub host: Host,
    /// The first line of each VMM's `--version`.
    pub ours: String,
    pub peer: Option<String>,
    pub settings: Facts,
    pub files: Vec<InputFile>,
    /// The machine that the command was given on, if that only ran the emulator.
    pub outer_machine: Facts,
}

impl Manifest {
    /// Returns the name of one side's VMM.
    pub fn name(&self, side: Side) -> &str {
        match side {
            Side::Ours => &self.ours,
            Side::Peer => self.peer.as_deref().unwrap_or("peer"),
        }
    }

    /// Returns the label of `unit`, which for times depends on the clock.
    pub fn unit(&self, unit: Unit) -> &'static str {
        match (unit, self.clock) {
            (Unit::Mebibyte, _) => "MiB",
            (Unit::Ratio, _) => "times",
            (Unit::Vms, _) => "VMs",
            (Unit::Percent, _) => "%",
            (Unit::Events, _) => "count",
            (Unit::Millisecond, Clock::Counted) => "counted ms",
            (Unit::Millisecond, Clock::Wall) => "ms",
        }
    }

    /// Returns the warning that a reader needs to interpret the times.
    pub fn caveat(&self) -> &'static str {
        match (self.clock, self.host) {
            (Clock::Counted, _) => {
                "Counted clock: 1 ns for each instruction, on one emulated CPU. Not hardware times."
            }
            (Clock::Wall, Host::Emulated) => "Wall clock, on an emulated CPU. Not hardware times.",
            (Clock::Wall, _) => "Wall clock, on the machine's own KVM.",
        }
    }
}

/// A file that a run depends on, with its size and digest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputFile {
    pub role: String,
    pub path: PathBuf,
    pub bytes: u64,
    pub sha256: String,
}

impl InputFile {
    /// Describes the file at `path`.
    pub fn hash(role: &str, path: &Path) -> Result<Self> {
        let mut hasher = Sha256::new();
        let bytes = File::open(path)
            .and_then(|mut file| io::copy(&mut file, &mut hasher))
            .with_context(|| format!("cannot read {}", path.display()))?;
        let sha256 = format!("{:x}", hasher.finalize());
        Ok(Self { role: role.to_owned(), path: path.to_owned(), bytes, sha256 })
    }
}

/// Returns the facts that are known to move the figures. Those that this machine does not tell are
/// left out.
pub fn machine_facts() -> Facts {
    let read = |path: &str| Some(fs::read_to_string(path).ok()?.trim().to_owned());
    let field = |path, key: &str| {
        let text = read(path)?;
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
    };
    let chosen = |path| Some(read(path)?.split(['[', ']']).nth(1)?.to_owned());
    let exists = |path: &str| Path::new(path).exists();

    let virtual_machine = field("/proc/cpuinfo", "flags").map(|flags| flags.contains("hypervisor"));
    let back_end = ["kvm_intel", "kvm_amd", "kvm_pvm"]
        .into_iter()
        .find(|module| exists(&format!("/sys/module/{module}")));
    let cgroups = if exists("/sys/fs/cgroup/cgroup.controllers") { "v2" } else { "v1" };
    let tick = clock_getres(ClockId::MonotonicCoarse).tv_nsec.max(1);
    let load = read("/proc/loadavg").map(|text| Vec::from_iter(text.split(' ').take(3)).join(" "));
    let facts = [
        ("CPU", field("/proc/cpuinfo", "model name")),
        ("CPUs", available_parallelism().ok().map(|count| NonZero::get(count).to_string())),
        ("CPU governor", read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")),
        ("SMT", read("/sys/devices/system/cpu/smt/control")),
        ("Spectre v2", read("/sys/devices/system/cpu/vulnerabilities/spectre_v2")),
        ("virtual machine", virtual_machine.map(|is| if is { "yes" } else { "no" }.to_owned())),
        ("memory", field("/proc/meminfo", "MemTotal")),
        ("kernel", read("/proc/sys/kernel/osrelease")),
        ("kernel HZ", Some(((1_000_000_000 + tick / 2) / tick).to_string())),
        ("clock source", read("/sys/devices/system/clocksource/clocksource0/current_clocksource")),
        ("KVM module", back_end.map(str::to_owned)),
        ("huge pages", chosen("/sys/kernel/mm/transparent_hugepage/enabled")),
        ("cgroups", Some(cgroups.to_owned())),
        ("load average", load),
    ];
    facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Formats seconds since 1970 as RFC 3339 does.
pub fn timestamp(seconds: u64) -> String {
    // Years are counted from March, so that a leap day is a year's last.
    let days = seconds / 86_400 + 719_468;
    let era = days / 146_097;
    let in_era = days % 146_097;
    let year = (in_era - in_era / 1460 + in_era / 36_524 - in_era / 146_096) / 365;
    let in_year = in_era - (365 * year + year / 4 - year / 100);
    let month = (5 * in_year + 2) / 153;
    let day = in_year - (153 * month + 2) / 5 + 1;
    let year = era * 400 + year + u64::from(month >= 10);
    let month = (month + 2) % 12 + 1;
    let hour = seconds / 3600 % 24;
    let minute = seconds / 60 % 60;
    let second = seconds % 60;
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}Z")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_know_leap_days_and_the_turn_of_a_year() {
        assert_eq!(timestamp(0), "1970-01-01T00:00:00Z");
        assert_eq!(timestamp(951_827_696), "2000-02-29T12:34:56Z");
        assert_eq!(timestamp(1_798_761_599), "2026-12-31T23:59:59Z");
        assert_eq!(timestamp(4_107_542_400), "2100-03-01T00:00:00Z");
    }
}
