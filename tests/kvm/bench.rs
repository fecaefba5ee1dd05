//! Checks that `bellglass-bench` runs each scenario and reports what happened. No test judges the
//! times themselves.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

use crate::support;

tests![failed_runs_are_kept_with_their_cause, options_that_would_do_nothing_are_refused];
tests![long:
    every_other_scenario_gives_its_readings => 600,
    a_boot_and_a_jailed_run_have_their_phases_in_order => 300,
    a_peer_takes_turns_and_is_in_every_report => 300,
];

/// Runs `bellglass-bench` in `folder`, with arguments that are split at spaces.
fn bench(folder: &Path, words: &str) -> Output {
    let mut bench = Command::new(support::program("bellglass-bench"));
    bench.args(words.split(' ')).env("BELLGLASS_HOST", "native").current_dir(folder);
    bench.output().unwrap()
}

/// A finished run of the benchmark, with its printed report and its saved samples.
struct Run {
    folder: PathBuf,
    text: String,
    samples: Vec<Value>,
}

impl Run {
    /// Runs the benchmark, and checks that it exits with `status`.
    fn of(words: &str, status: i32) -> Self {
        let folder = support::scratch();
        let output = bench(&folder, &format!("{words} --memory=64 --jsonl=saved"));
        let text = String::from_utf8_lossy(&output.stdout).into_owned();
        assert_eq!(output.status.code(), Some(status), "{text}{}", output.stderr.escape_ascii());
        let saved = fs::read_to_string(folder.join("saved")).unwrap();
        let records = saved.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        Self {
            folder,
            text,
            samples: records.filter(|record| record["record"] == "sample").collect(),
        }
    }

    /// Returns the names and values of the first sample that has this scenario and purpose.
    fn readings(&self, scenario: &str, purpose: &str) -> Vec<(&str, f64)> {
        let fits = |sample: &&Value| sample["scenario"] == scenario && sample["purpose"] == purpose;
        let sample = self.samples.iter().find(fits).unwrap_or_else(|| panic!("{}", self.text));
        let readings = sample["readings"].as_array().unwrap().iter();
        readings
            .map(|reading| (reading["name"].as_str().unwrap(), reading["value"].as_f64().unwrap()))
            .collect()
    }

    /// Returns the values of the readings in `names`, which are separated by `|`. Each must be
    /// there.
    fn values(&self, scenario: &str, purpose: &str, names: &str) -> Vec<f64> {
        let readings = self.readings(scenario, purpose);
        let value =
            |name| readings.iter().find(|(found, _)| *found == name).map(|(_, value)| *value);
        names
            .split('|')
            .map(|name| value(name).unwrap_or_else(|| panic!("no {name}: {}", self.text)))
            .collect()
    }

    /// Checks that the named times are positive, and rise in this order.
    fn assert_in_order(&self, scenario: &str, purpose: &str, names: &str) {
        let times = self.values(scenario, purpose, names);
        assert!(times[0] > 0.0, "{names}: {times:?}");
        assert!(times.is_sorted_by(|a, b| a < b), "{names}: {times:?}");
    }
}

/// The readings that both a boot and a restore take, in the order in which they happen.
const TO_THE_END: &str = "agent ready|own identity|first output|exit|reaped";

fn a_boot_and_a_jailed_run_have_their_phases_in_order() {
    let run = Run::of("boot run --phases --runs=1 --warm-ups=0", 0);
    run.assert_in_order("boot", "measured", &format!("init|{TO_THE_END}"));
    assert!((0.1..16.0).contains(&run.values("boot", "measured", "resident beside guest RAM")[0]));
    run.assert_in_order(
        "boot",
        "traced",
        "spawn|first guest instruction|first exit from a guest program|agent ready",
    );

    let phases = run.values("run", "traced", "spawn|prepare|jail|VMM's own work|load|VM set-up");
    let entered = run.values("run", "traced", "first guest instruction")[0];
    assert!(phases.iter().all(|time| *time > 0.0), "{phases:?}");
    assert!((phases.iter().sum::<f64>() - entered).abs() < 0.001, "{phases:?} {entered}");

    let initcalls = run.readings("boot", "initcalls");
    let slowest = initcalls.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
    assert!(initcalls.len() > 100, "{}", run.text);
    assert!(run.text.contains(slowest), "{}", run.text);
}

fn a_peer_takes_turns_and_is_in_every_report() {
    let peer = support::program("bellglass-vmm");
    let options = "--api-only --concurrency=2 --runs=2 --warm-ups=0 --csv=csv --html=html --svg=svg \
        --markdown=page";
    let run = Run::of(&format!("restore --peer={} {options}", peer.display()), 0);
    let sides: Vec<_> = run.samples.iter().map(|sample| &sample["side"]).collect();
    assert_eq!(sides, ["ours", "ours", "peer", "peer", "peer", "peer", "ours", "ours"]);
    run.assert_in_order("restore", "measured", TO_THE_END);
    assert!(run.text.contains("ours/peer"), "{}", run.text);
    for (file, expected) in
        [("csv", ",peer,measured,2,1,"), ("html", "<polyline"), ("svg", "×"), ("page", "| Ratio |")]
    {
        assert!(fs::read_to_string(run.folder.join(file)).unwrap().contains(expected), "{file}");
    }
    assert_eq!(String::from_utf8(bench(&run.folder, "report saved").stdout).unwrap(), run.text);
    assert!(bench(&run.folder, "compare saved saved").status.success());
}

fn every_other_scenario_gives_its_readings() {
    let scenarios = [
        ("start", "API socket|InstanceStart sent|InstanceStart answered"),
        ("snapshot", "pause and full snapshot|memory file"),
        ("teardown", "SIGKILL to reaped"),
        ("density", "first output of clone 1|first output of clone 2"),
        ("block", "read 16 MiB|write 16 MiB"),
        ("vsock", "8 MiB from the guest|8 MiB to the guest"),
        ("network", "8 MiB from the guest|8 MiB to the guest"),
        ("compute", "arithmetic|first touch of 16 MiB"),
        ("audit", "300 programs, with no log|300 programs, on record|on record, to no log"),
        ("egress", "8 MiB download, by TAP|8 MiB download, through the stack|the stack, to TAP"),
        ("egress", "8 MiB download, inspected"),
        ("pause", "fork|pause|paused sandbox|wake to first result"),
        ("serve", "with a warm pool|with an empty pool"),
        ("build", "first build|unchanged rebuild|rebuild after an edit|first build, VMs started"),
    ];
    let mut all = scenarios.map(|(scenario, _)| scenario).to_vec();
    all.dedup();
    let all = all.join(" ");
    let run = Run::of(&format!("{all} --clones=2 --runs=1 --warm-ups=0"), 0);
    for (scenario, names) in scenarios {
        assert!(
            run.values(scenario, "measured", names).iter().all(|value| *value > 0.0),
            "{}",
            run.text
        );
    }
    // Other tests move the host's memory too, so it may be anything.
    run.values("density", "measured", "host memory for each clone");
}

fn failed_runs_are_kept_with_their_cause() {
    let run =
        Run::of(&format!("boot restore --runs=2 --kernel={}", support::template().display()), 1);
    assert_eq!(run.samples.len(), 6);
    for error in run.samples.iter().map(|sample| sample["error"].as_str().unwrap()) {
        assert!(error.contains("the VMM ended"), "{error}");
        assert!(error.contains("kernel"), "{error}");
    }
    assert!(run.text.contains("3 of 3 samples failed"), "{}", run.text);
    assert!(!run.text.contains("p50"), "{}", run.text);
}

fn options_that_would_do_nothing_are_refused() {
    let folder = support::scratch();
    for (words, cause) in [
        ("run --api-only", "as it is installed"),
        ("run --peer=other", "leave out --peer"),
        ("boot --peer=missing", "cannot read missing"),
        ("boot --clones=5", "only for density"),
        ("block --phases", "--phases needs"),
        ("density --concurrency=2", "one at a time"),
        ("burst --concurrency=2", "all at once"),
        ("boot --svg=chart", "needs --peer"),
        ("boot --html=missing/page", "cannot write missing/page"),
        ("boot --csv=same --jsonl=same", "both same"),
        ("boot --clock=counted", "only the emulated host"),
    ] {
        let output = bench(&folder, words);
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{words}: {said}");
        assert!(said.contains(cause), "{words}: {said}");
    }
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}
