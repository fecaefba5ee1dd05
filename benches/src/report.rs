//! Summarises samples, for people and as JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::host::{Clock, Host, Placement};
use crate::plan::Plan;
use crate::sample::{Sample, Unit};

/// The version of the JSON's layout.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    format: u32,
    #[serde(flatten)]
    plan: Plan,
    #[serde(flatten)]
    placement: Placement,
    /// A failed warm-up counts too.
    pub failures: usize,
    summary: Vec<Summary>,
    samples: Vec<Sample>,
}

/// One reading, over the runs that succeeded.
#[derive(Debug, PartialEq, Serialize)]
struct Summary {
    name: String,
    unit: Unit,
    median: f64,
    min: f64,
    p90: f64,
    max: f64,
}

impl Report {
    pub fn new(plan: Plan, placement: Placement, samples: Vec<Sample>) -> Self {
        let failures = samples.iter().filter(|sample| sample.error.is_some()).count();
        Self { format: FORMAT, plan, placement, failures, summary: summarise(&samples), samples }
    }
}

fn summarise(samples: &[Sample]) -> Vec<Summary> {
    let counted = || samples.iter().filter(|sample| !sample.warm_up && sample.error.is_none());
    let kinds = counted().take(1).flat_map(|sample| &sample.readings);
    let summaries = kinds.map(|kind| {
        let readings = counted().flat_map(|sample| &sample.readings);
        let mut values: Vec<_> =
            readings.filter(|it| it.name == kind.name).map(|it| it.value).collect();
        values.sort_by(f64::total_cmp);
        let [min, median, p90, max] = [0, 50, 90, 100].map(|rank| percentile(&values, rank));
        Summary { name: kind.name.clone(), unit: kind.unit, median, min, p90, max }
    });
    summaries.collect()
}

/// Interpolates between the two nearest values, of which there must be at least one.
fn percentile(sorted: &[f64], rank: usize) -> f64 {
    let position = (sorted.len() - 1) * rank;
    let (below, above) = (sorted[position / 100], sorted[position.div_ceil(100)]);
    below + (above - below) * (position % 100) as f64 / 100.0
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { guest, runs, .. } = &self.plan;
        let (milliseconds, caveat) = match (self.placement.clock, self.placement.host) {
            (Clock::Counted, _) => ("counted ms", "1 ns for each instruction, not hardware times"),
            (Clock::Wall, Host::Emulated) => ("ms", "on the emulated host, not hardware times"),
            (Clock::Wall, _) => ("ms", "on this machine's KVM"),
        };
        writeln!(f, "{runs} runs, {} vCPU, {} MiB; {caveat}\n", guest.cpus, guest.memory_mib)?;
        writeln!(f, "{:26}{:>9}{:>9}{:>9}{:>9}", "", "median", "min", "p90", "max")?;
        for Summary { name, unit, median, min, p90, max } in &self.summary {
            let unit = if *unit == Unit::Millisecond { milliseconds } else { "MiB" };
            writeln!(f, "{name:26}{median:9.2}{min:9.2}{p90:9.2}{max:9.2}  {unit}")?;
        }

        let mut errors = BTreeMap::<_, usize>::new();
        for error in self.samples.iter().filter_map(|sample| sample.error.as_ref()) {
            *errors.entry(error).or_default() += 1;
        }
        errors.iter().try_for_each(|(error, count)| {
            writeln!(
                f,
                "\nFAILED in {count} of {} runs, the warm-up included: {error}",
                self.samples.len()
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(warm_up: bool, mib: u64, succeeds: bool) -> Sample {
        Sample::take(warm_up, |sample| {
            sample.size("size", mib * 1024);
            anyhow::ensure!(succeeds);
            Ok(())
        })
    }

    #[test]
    fn warm_ups_and_failures_stay_out_of_the_summary() {
        let mut samples = vec![sample(true, 900, true), sample(false, 800, false)];
        assert_eq!(summarise(&samples), []);
        samples.extend([40, 10, 30, 20].map(|mib| sample(false, mib, true)));
        let [Summary { min, median, p90, max, .. }] = summarise(&samples)[..] else { panic!() };
        assert_eq!([min, median, p90, max], [10.0, 25.0, 37.0, 40.0]);
    }

    #[test]
    fn one_value_is_every_percentile() {
        assert_eq!([0, 50, 100].map(|rank| percentile(&[3.0], rank)), [3.0; 3]);
    }
}
