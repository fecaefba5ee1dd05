//! Tests of every form of report, on samples that are made up here.

use clap::{Parser, ValueEnum};

use super::markdown::markdown;
use super::summary::sections;
use super::*;
use crate::manifest::{Facts, InputFile, Manifest, Unit};
use crate::plan::{Case, Clock, Host, Purpose, Scenario, Side};
use crate::record::{FORMAT, Reading, Sample, name};

const HOSTILE: &str = "=1+1,\"<script>&\x1b[2J\u{202e}";

fn sample(side: Side, run: u32, readings: &[(&str, f64)]) -> Sample {
    let reading = |&(name, value): &(&str, f64)| Reading {
        name: name.into(),
        unit: Unit::Millisecond,
        value,
    };
    Sample {
        case: Case { scenario: Scenario::Boot, cpus: 1, memory_mib: 128, concurrency: 1 },
        side,
        purpose: Purpose::Measured,
        run,
        lane: 0,
        readings: readings.iter().map(reading).collect(),
        error: None,
    }
}

/// Returns nine boots each, which reach init after these medians, give or take 0.25.
fn results(ours: f64, peer: f64) -> Results {
    let mut results = Results::new(Manifest {
        format: FORMAT,
        started: "2026-01-01T00:00:00Z".into(),
        command: vec!["bellglass-bench".into()],
        clock: Clock::Counted,
        host: Host::Emulated,
        ours: "first 1.0".into(),
        peer: Some("second 2.0".into()),
        settings: Facts::new(),
        files: Vec::new(),
        outer_machine: Facts::new(),
    });
    for run in 1..=9 {
        for (side, median) in Side::BOTH.into_iter().zip([ours, peer]) {
            let init = median + (f64::from(run) - 5.0) / 16.0;
            results.samples.push(sample(
                side,
                run,
                &[(name::INIT, init), (name::EXIT, init + 8.0)],
            ));
        }
    }
    results
}

fn failed(error: &str) -> Sample {
    Sample { error: Some(error.into()), ..sample(Side::Ours, 10, &[]) }
}

fn words<'a>(text: &'a str, start: &str) -> Vec<&'a str> {
    let line = text.lines().find(|line| line.trim_start().starts_with(start));
    line.unwrap_or_else(|| panic!("no {start} in {text}")).split_whitespace().collect()
}

#[test]
fn only_measured_runs_that_succeeded_give_figures() {
    let mut results = results(20.0, 40.0);
    let slow = sample(Side::Ours, 10, &[(name::INIT, 900.0)]);
    for purpose in [Purpose::WarmUp, Purpose::Traced, Purpose::Initcalls] {
        results.samples.push(Sample { purpose, ..slow.clone() });
    }
    results.samples.push(Sample { error: Some("it broke".into()), ..slow });

    let text = text(&results);
    let expected = "init counted ms 20.00 20.20 20.25 40.00 40.20 40.24 0.500";
    assert!(words(&text, "init").join(" ").starts_with(expected), "{text}");
    assert!(text.contains("9 runs"), "{text}");
    assert!(text.contains("1 of 13 samples failed (ours, boot"), "{text}");
    assert!(!results.succeeded());
}

#[test]
fn a_saved_run_reads_back_however_an_editor_has_left_it() {
    let mut results = results(20.0, 40.0);
    results.samples.push(failed(HOSTILE));
    results.host.insert("CPU".into(), "é".into());
    results.notes = vec!["a note".into()];
    results.cut = Some("interrupted".into());
    let saved = results.to_json_lines().unwrap();
    assert_eq!(saved.lines().count(), 2 + 19 + 2);
    for text in [&saved, saved.trim_end(), &format!("\n{}", saved.replace('\n', " \r\n\r\n"))] {
        assert_eq!(Results::parse(text).unwrap(), results);
    }
}

#[test]
fn a_file_that_is_no_saved_run_is_refused_with_its_cause() {
    let saved = results(20.0, 40.0).to_json_lines().unwrap();
    for (text, cause) in [
        (String::new(), "does not start with a manifest"),
        (csv::csv(&results(1.0, 1.0)), "does not start with a manifest"),
        (saved.replace("\"format\":1", "\"format\":2"), "has format 2"),
        (saved.repeat(2), "line 21: a second manifest"),
        (saved.replacen("\"boot\"", "\"reboot\"", 1), "line 3: unknown variant `reboot`"),
        (saved.replacen("19.75", "1e300", 1), "line 3: a reading is out of range"),
        (saved[..saved.len() - 9].to_owned(), "line 20"),
    ] {
        let error = format!("{:#}", Results::parse(&text).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn no_damage_to_a_saved_run_makes_a_report_panic() {
    let mut whole = results(20.0, 40.0);
    whole.samples.truncate(4);
    let saved = whole.to_json_lines().unwrap();
    let mut random = fastrand::Rng::with_seed(11);
    let mut read = 0;
    for _ in 0..3000 {
        let mut text = saved.clone();
        let at = random.usize(..saved.len() - 2);
        let with = random.choice(["", "0", "-", "e9", "\"", "\n", "null"]).unwrap();
        text.replace_range(at..at + random.usize(..3), with);
        if let Ok(results) = Results::parse(&text) {
            let all = [super::text(&results), html::html(&results), csv::csv(&results)].concat();
            assert!(!all.contains("NaN"), "{text}");
            let _ = Comparison::new(&whole, &results, 3.0);
            read += 1;
        }
    }
    assert!(read > 100, "{read}");
}

#[test]
fn csv_has_every_reading_and_every_failure_and_no_formula() {
    let mut results = results(20.0, 40.0);
    results.samples.push(failed(&format!("{HOSTILE}\nmore")));
    let csv = csv::csv(&results);
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!(lines.len(), 1 + 18 * 2 + 1);
    assert_eq!(lines[1], "1,counted,emulated,boot,1,128,1,ours,measured,1,0,init,ms,19.75,");
    assert_eq!(lines[0].split(',').count(), lines[1].split(',').count());
    assert!(lines[37].ends_with(",10,0,,,,\"'=1+1,\"\"<script>&[2J more\""), "{}", lines[37]);
}

#[test]
fn text_from_a_guest_or_a_file_stays_text_in_the_page_and_the_chart() {
    let hostile = || HOSTILE.to_owned();
    let facts = || Facts::from([(hostile(), hostile())]);
    let mut results = results(20.0, 40.0);
    results.manifest = Manifest {
        started: hostile(),
        command: vec![hostile()],
        ours: hostile(),
        peer: Some(hostile()),
        settings: facts(),
        files: vec![InputFile {
            role: hostile(),
            path: HOSTILE.into(),
            bytes: 1,
            sha256: hostile(),
        }],
        outer_machine: facts(),
        ..results.manifest
    };
    results.host = facts();
    results.notes = vec![hostile()];
    results.cut = Some(hostile());
    results.samples.push(failed(HOSTILE));
    for side in Side::BOTH {
        let sample = sample(side, 1, &[(HOSTILE, 1.0)]);
        results.samples.push(Sample { purpose: Purpose::Initcalls, ..sample.clone() });
        for memory_mib in [128, 256] {
            let case = Case { scenario: Scenario::Vsock, memory_mib, ..sample.case };
            results.samples.push(Sample { case, ..sample.clone() });
        }
    }
    for markup in [html::html(&results), chart(&[results.clone()]).unwrap()] {
        assert!(markup.contains("&quot;&lt;script&gt;&amp;[2J"));
        assert!(!markup.contains("<script"));
        assert!(!markup.contains(['\x1b', '\u{202e}']));
    }
}

#[test]
fn a_waterfall_takes_its_start_from_traces_and_the_rest_from_the_figures() {
    let mut results = results(20.0, 40.0);
    let labels = |results: &Results| {
        let chart = charts::waterfall(&results.manifest, &sections(results)[0]).unwrap();
        let texts = chart.split("</text>").filter_map(|part| Some(part.rsplit_once('>')?.1));
        texts.skip_while(|text| *text != "counted ms").skip(1).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(labels(&results).trim(), "to init 20.00 40.00 to exit 8.00 8.00");
    let traced =
        sample(Side::Ours, 1, &[(name::SPAWN, 1.0), (name::LOAD, 2.0), (name::INIT, 99.0)]);
    results.samples.push(Sample { purpose: Purpose::Traced, ..traced });
    assert_eq!(
        labels(&results).trim(),
        "spawn 1.00 load 2.00 to init 17.00 40.00 to exit 8.00 8.00"
    );
}

#[test]
fn a_comparison_fails_only_when_ours_is_surely_worse_or_a_run_failed() {
    let before = results(20.0, 40.0);
    let compare = |after: &Results, threshold| {
        let comparison = Comparison::new(&before, after, threshold).unwrap();
        let verdict = words(&comparison.to_string(), "ours  init").pop().unwrap().to_owned();
        (comparison.passed(), verdict.replace(|c: char| !c.is_alphabetic(), ""))
    };
    assert_eq!(compare(&before, 3.0), (true, "".into()));
    assert_eq!(compare(&results(22.0, 40.0), 3.0), (false, "WORSE".into()));
    assert_eq!(compare(&results(22.0, 40.0), 15.0), (true, "".into()));
    assert_eq!(compare(&results(20.7, 40.0), 3.0), (true, "unsure".into()));
    assert_eq!(compare(&results(15.0, 80.0), 3.0), (true, "better".into()));

    let mut few = results(22.0, 40.0);
    few.samples.truncate(4);
    assert_eq!(compare(&few, 3.0), (false, "WORSE".into()));
    let mut broken = before.clone();
    broken.samples.push(failed("it broke"));
    assert_eq!(compare(&broken, 3.0), (false, "".into()));
}

#[test]
fn runs_on_different_clocks_or_of_different_things_are_not_compared() {
    let before = results(20.0, 40.0);
    let mut wall = before.clone();
    let mut larger = before.clone();
    wall.manifest.clock = Clock::Wall;
    for sample in larger.samples.iter_mut() {
        sample.case.memory_mib = 256;
    }
    for (after, cause) in [(wall, "different kinds"), (larger, "no measurement in common")] {
        let error = Comparison::new(&before, &after, 3.0).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// Returns a run of `scenario` in which ours takes half as long as the peer.
fn run_of(scenario: Scenario) -> Results {
    let mut results = results(20.0, 40.0);
    for sample in &mut results.samples {
        sample.case.scenario = scenario;
    }
    results
}

/// Returns the lines of a page under `heading`, up to the next heading.
fn under<'a>(page: &'a str, heading: &str) -> Vec<&'a str> {
    let lines = page.lines().skip_while(|line| *line != heading).skip(1);
    lines.take_while(|line| !line.starts_with('#')).collect()
}

/// Parses the output options of a command line.
fn outputs(arguments: &[String]) -> Outputs {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        outputs: Outputs,
    }
    Command::parse_from([&["report".to_owned()], arguments].concat()).outputs
}

#[test]
fn the_page_has_a_table_for_every_scenario() {
    let runs: Vec<_> = Scenario::value_variants().iter().copied().map(run_of).collect();
    let page = markdown(&runs, None).unwrap();
    for (number, scenario) in (1..).zip(Scenario::value_variants()) {
        let section = under(&page, &format!("### {scenario}")).join("\n");
        assert!(section.contains(&scenario.description()), "{section}");
        assert!(section.contains(&format!("9 runs of [command {number}]")), "{section}");
        assert!(section.contains("| init | counted ms | 20.00 | 20.20 |"), "{section}");
    }
}

#[test]
fn the_page_has_the_peers_figures_only_where_there_is_a_peer() {
    let mut alone = run_of(Scenario::Run);
    alone.manifest.peer = None;
    alone.samples.retain(|sample| sample.side == Side::Ours);
    let page = markdown(&[run_of(Scenario::Boot), alone], None).unwrap();
    let compared = "| exit | counted ms | 28.00 | 28.20 | 48.00 | 48.20 | 0.58 | 0.58 to 0.59 |";
    assert!(under(&page, "### boot").contains(&compared), "{page}");
    assert!(under(&page, "### run").contains(&"| init | counted ms | 20.00 | 20.20 |"), "{page}");
    assert!(under(&page, "### Command 1").contains(&"- Peer: second 2.0"), "{page}");
}

#[test]
fn the_block_ratio_is_on_neither_the_page_nor_the_chart() {
    let runs = [run_of(Scenario::Block), run_of(Scenario::Vsock)];
    let page = markdown(&runs, None).unwrap();
    let block = under(&page, "### block");
    assert!(block.contains(&"| init | counted ms | 20.00 | 20.20 |"), "{page}");
    assert!(block.concat().contains("The peer is left out"), "{page}");

    let chart = chart(&runs).unwrap();
    assert!(chart.contains("vsock: init"), "{chart}");
    assert!(!chart.contains("block"), "{chart}");
}

#[test]
fn the_chart_shows_the_least_favourable_of_several_runs() {
    let runs = [results(10.0, 40.0), results(30.0, 40.0), results(20.0, 40.0)];
    let chart = chart(&runs).unwrap();
    assert!(chart.contains("0.75×") && !chart.contains("0.25×"), "{chart}");
}

#[test]
fn times_on_different_clocks_are_labelled_and_never_share_a_chart() {
    let native = |scenario| {
        let mut results = run_of(scenario);
        results.manifest.clock = Clock::Wall;
        results.manifest.host = Host::Native;
        results
    };
    let runs = [run_of(Scenario::Vsock), native(Scenario::Start)];
    let page = markdown(&runs, None).unwrap();
    assert!(under(&page, "### start").concat().contains("| init | real ms |"), "{page}");
    assert!(page.contains("No guest on this page was timed on hardware"), "{page}");
    let on_hardware = markdown(&[native(Scenario::Boot)], None).unwrap();
    assert!(!on_hardware.contains("timed on hardware"), "{on_hardware}");

    let chart = chart(&[run_of(Scenario::Vsock), native(Scenario::Network)]).unwrap();
    assert!(!chart.contains("network"), "{chart}");
}

#[test]
fn the_page_shows_commands_without_folders_and_each_machine_once() {
    let mut results = run_of(Scenario::Boot);
    let command = ["/opt/bin/bench", "boot", "--peer", "/opt/vmm", "--jsonl=/tmp/a", "it's"];
    results.manifest.command = command.map(String::from).to_vec();
    results.host.insert("CPU".into(), "inner".into());
    results.manifest.outer_machine.insert("CPU".into(), "outer".into());
    let page = markdown(&[results.clone(), results], None).unwrap();

    let second = under(&page, "### Command 2");
    assert!(second.contains(&r"bellglass-bench boot --peer ./vmm --jsonl=./a 'it'\''s'"), "{page}");
    assert!(second.contains(&"- Host: [machine 1](#machines), emulated by machine 2"), "{page}");
    let machines = ["| 1 | inner | - | - | - | - | - |", "| 2 | outer | - | - | - | - | - |"];
    assert_eq!(under(&page, "## Machines")[3..], machines);
}

#[test]
fn text_from_a_saved_run_stays_text_on_the_page() {
    let hostile = format!("{HOSTILE}|[a](b)\n# forged\n```");
    let mut results = run_of(Scenario::Boot);
    results.manifest.started.clone_from(&hostile);
    results.manifest.ours.clone_from(&hostile);
    results.manifest.peer = Some(hostile.clone());
    results.manifest.command.push(hostile.clone());
    results.host.insert("CPU".into(), hostile.clone());
    results.samples.push(sample(Side::Ours, 1, &[(&hostile, 1.0)]));
    let page = markdown(&[results], None).unwrap();

    assert!(!page.contains(['\x1b', '\u{202e}']));
    assert!(!page.contains("\n# forged"), "{page}");
    assert_eq!(page.matches("\n```").count(), 2, "{page}");
    assert_eq!(page.matches(r"\<script\>\&\[2J\|\[a\](b) # forged \`\`\`").count(), 5, "{page}");
}

#[test]
fn a_run_that_failed_leaves_the_old_page() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.md");
    let chart = folder.path().join("chart.svg");
    let outputs =
        outputs(&[format!("--markdown={}", page.display()), format!("--svg={}", chart.display())]);
    outputs.check(2, true).unwrap();
    outputs.write(&[run_of(Scenario::Boot), run_of(Scenario::Vsock)]).unwrap();
    let written = fs::read_to_string(&page).unwrap();
    assert!(written.contains("](<chart.svg>)"), "{written}");

    let mut broken = run_of(Scenario::Boot);
    broken.samples.push(failed("it broke"));
    let cut = Results { cut: Some("interrupted".into()), ..run_of(Scenario::Boot) };
    for results in [broken, cut] {
        let error = outputs.write(&[results]).unwrap_err().to_string();
        assert!(error.contains("had failures or was cut short"), "{error}");
        assert_eq!(fs::read_to_string(&page).unwrap(), written);
    }
}

#[test]
fn outputs_that_cannot_hold_the_runs_are_refused() {
    for (arguments, cause) in [
        ("--csv=a", "only one run"),
        ("--html=a", "only one run"),
        ("--jsonl=a", "only one run"),
        ("--markdown=a --svg=b/c", "same folder"),
    ] {
        let arguments: Vec<_> = arguments.split(' ').map(String::from).collect();
        let error = outputs(&arguments).check(2, true).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
