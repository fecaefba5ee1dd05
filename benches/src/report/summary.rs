//! Groups a run's samples into the sections and rows that every report shows.

use std::collections::BTreeMap;

use super::statistics::{Ratio, Series};
use crate::manifest::Unit;
use crate::plan::{Case, Purpose, Scenario, Side, distinct};
use crate::record::{Reading, Results, Sample, name};

/// The phases that a trace gives, which follow one another up to the guest's first instruction.
pub const TRACED_PHASES: [&str; 6] =
    [name::SPAWN, name::PREPARE, name::JAIL, name::OWN_WORK, name::LOAD, name::SET_UP];

const SLOWEST_INITCALLS: usize = 15;

/// One reading of one case.
pub struct Row<'a> {
    pub name: &'a str,
    pub unit: Unit,
    sides: [Option<Series>; 2],
}

impl Row<'_> {
    /// Returns the series of one side, if it has one.
    pub fn side(&self, side: Side) -> Option<&Series> {
        self.sides[side as usize].as_ref()
    }

    /// Returns each side that has a series, with that series.
    pub fn sides(&self) -> impl Iterator<Item = (Side, &Series)> {
        Side::BOTH.into_iter().filter_map(|side| Some((side, self.side(side)?)))
    }

    /// Returns the larger of the two sides' medians.
    pub fn largest_median(&self) -> f64 {
        self.sides().map(|(_, series)| series.median()).fold(0.0, f64::max)
    }

    /// Returns our median over the peer's.
    pub fn ratio(&self) -> Option<Ratio> {
        self.side(Side::Ours)?.over(self.side(Side::Peer)?)
    }
}

/// The rows of one case.
pub struct Section<'a> {
    pub case: Case,
    /// How many measured runs succeeded.
    pub runs: usize,
    /// The readings of the measured runs, and then any counts.
    pub figures: Vec<Row<'a>>,
    /// The phases from the traced runs.
    pub phases: Vec<Row<'a>>,
    /// The guest kernel's slowest initcalls.
    pub initcalls: Vec<Row<'a>>,
}

impl Section<'_> {
    /// Takes each reading from `other` whose ratio is higher there.
    pub fn keep_worst_ratios(&mut self, other: Self) {
        let ratio = |row: &Row| row.ratio().map(|ratio| ratio.of_medians);
        for row in other.figures {
            match self.figures.iter_mut().find(|known| known.name == row.name) {
                Some(known) if ratio(&row) > ratio(known) => *known = row,
                _ => {}
            }
        }
    }

    /// Returns the rows that say most about the scenario.
    pub fn headlines(&self) -> impl Iterator<Item = &Row<'_>> {
        let chosen: &[&str] = match self.case.scenario {
            Scenario::Boot => &[name::INIT, name::AGENT_READY, name::FIRST_OUTPUT, name::RESIDENT],
            Scenario::Restore => &[name::FIRST_OUTPUT],
            Scenario::Start => &[name::STARTED],
            Scenario::Snapshot => &[name::SNAPSHOT],
            Scenario::Density => &[name::EACH_CLONE],
            _ => &[],
        };
        let figures = self.figures.iter().filter(|row| row.unit != Unit::Events);
        figures.filter(move |row| chosen.is_empty() || chosen.contains(&row.name))
    }
}

/// Returns the sides that any of these rows has.
pub fn sides_in(rows: &[Row]) -> Vec<Side> {
    Side::BOTH.into_iter().filter(|side| rows.iter().any(|row| row.side(*side).is_some())).collect()
}

/// Returns a section for each case, in the order measured. Warm-ups and failures are in none.
pub fn sections(results: &Results) -> Vec<Section<'_>> {
    let section = |case| {
        let good = |purpose| -> Vec<_> {
            let fits = |sample: &&Sample| {
                sample.case == case && sample.purpose == purpose && sample.error.is_none()
            };
            results.samples.iter().filter(fits).collect()
        };
        let measured = good(Purpose::Measured);
        let mut phases = rows(&good(Purpose::Traced));
        phases
            .retain(|row| TRACED_PHASES.contains(&row.name) || row.name == name::FIRST_INSTRUCTION);
        let runs = distinct(measured.iter().map(|sample| &sample.run)).len();
        let mut initcalls = rows(&good(Purpose::Initcalls));
        initcalls.sort_by(|a, b| b.largest_median().total_cmp(&a.largest_median()));
        initcalls.truncate(SLOWEST_INITCALLS);
        let mut figures = rows(&measured);
        // Counting slows a run, so its times are left out.
        let counts = rows(&good(Purpose::Counted)).into_iter();
        figures.extend(counts.filter(|row| row.unit == Unit::Events));
        Section { case, runs, figures, phases, initcalls }
    };
    distinct(results.samples.iter().map(|sample| &sample.case)).into_iter().map(section).collect()
}

/// Makes a row of each reading in `samples`, in the order in which they were first taken.
fn rows<'a>(samples: &[&'a Sample]) -> Vec<Row<'a>> {
    let mut order = Vec::new();
    let mut values = BTreeMap::<_, [BTreeMap<u32, Vec<f64>>; 2]>::new();
    for sample in samples {
        for reading in &sample.readings {
            let sides = values.entry(&reading.name).or_insert_with(|| {
                order.push(reading);
                Default::default()
            });
            sides[sample.side as usize].entry(sample.run).or_default().push(reading.value);
        }
    }
    let row = |reading: &'a Reading| {
        let sides = values.remove(&reading.name).unwrap_or_default();
        let sides = sides.map(|runs| Series::new(runs.into_values().collect()));
        Row { name: &reading.name, unit: reading.unit, sides }
    };
    order.into_iter().map(row).collect()
}

/// Runs of one case and side that failed in the same way.
pub struct Failure<'a> {
    pub case: Case,
    pub side: Side,
    pub count: usize,
    /// How many samples that side has of the case, warm-ups included.
    pub out_of: usize,
    /// The error of the first such run, with what the VMM last printed.
    pub error: &'a str,
}

/// Groups the samples that failed.
pub fn failures(results: &Results) -> Vec<Failure<'_>> {
    let mut failures = Vec::<Failure>::new();
    for Sample { case, side, error, .. } in &results.samples {
        let Some(error) = error else { continue };
        let case = *case;
        let side = *side;
        let cause = error.lines().next();
        let same = |known: &&mut Failure| {
            known.case == case && known.side == side && known.error.lines().next() == cause
        };
        if let Some(failure) = failures.iter_mut().find(same) {
            failure.count += 1;
        } else {
            let out_of = results
                .samples
                .iter()
                .filter(|sample| (sample.case, sample.side) == (case, side))
                .count();
            failures.push(Failure { case, side, count: 1, out_of, error });
        }
    }
    failures
}

impl Failure<'_> {
    /// Returns the line that names the case and says how often it failed.
    pub fn heading(&self) -> String {
        let Self { case, side, count, out_of, .. } = self;
        format!("{count} of {out_of} samples failed ({side}, {case})")
    }
}
