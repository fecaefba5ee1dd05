//! That `bellglass-bench` reports what happened. How fast that was is not for a test to judge.

use std::process::Command;

use serde_json::Value;

use crate::support;

tests![a_boot_has_its_phases_in_order => 300, a_restore_has_its_phases_in_order => 300, failed_runs_are_reported_with_their_cause];

fn bench(scenario: &str, more: &[&str]) -> (Option<i32>, Value) {
    let mut bench = Command::new(support::program("bellglass-bench"));
    let output =
        bench.args([scenario, "--host=native", "--runs=2", "--json"]).args(more).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code(), report)
}

fn a_boot_has_its_phases_in_order() {
    assert_phases("boot", ["init", "agent ready", "first output", "exit", "reaped"]);
}

fn a_restore_has_its_phases_in_order() {
    assert_phases("restore", ["agent ready", "own identity", "first output", "exit", "reaped"]);
}

fn assert_phases(scenario: &str, expected: [&str; 5]) {
    let (status, report) = bench(scenario, &["--memory=96"]);
    assert_eq!(status, Some(0), "{report:#}");
    assert_eq!(report["samples"].as_array().unwrap().len(), 3);
    let (memory, phases) = report["summary"].as_array().unwrap().split_last().unwrap();
    let names: Vec<_> = phases.iter().map(|phase| &phase["name"]).collect();
    assert_eq!(names, expected);
    let times = phases.iter().map(|phase| phase["median"].as_f64().unwrap());
    assert!([0.0].into_iter().chain(times).is_sorted_by(|a, b| a < b), "{report:#}");
    assert!((0.1..16.0).contains(&memory["median"].as_f64().unwrap()), "{memory}");
}

fn failed_runs_are_reported_with_their_cause() {
    let (status, report) = bench("boot", &["--kernel", support::template().to_str().unwrap()]);
    assert_eq!((status, &report["failures"]), (Some(1), &3.into()));
    assert_eq!(report["summary"], Value::Array(Vec::new()));
    let error = report["samples"][1]["error"].as_str().unwrap();
    assert!(error.starts_with("the VMM ended") && error.contains("kernel"), "{error}");
}
