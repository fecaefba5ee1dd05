//! Writes `docs/performance.md`, the manual's page of figures, from one or more runs.
//!
//! It names no scenario. Each one that has samples gets a heading, its line of help and a table,
//! so a new scenario needs no change here. The fixed prose is in `page.md`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use super::statistics::{Interval, Series};
use super::summary::{Row, Section, sections};
use super::text::figure;
use crate::manifest::{Facts, GUEST_KERNELS, Manifest, Unit};
use crate::output::printable;
use crate::plan::{Clock, Host, Side, distinct};
use crate::record::Results;

/// The sections on the counted clock and the method, which do not depend on the runs.
const EXPLANATION: &str = include_str!("page.md");

/// The facts about a machine that the page shows. A saved run has more.
const SHOWN_FACTS: [&str; 6] =
    ["CPU", "CPUs", "virtual machine", "kernel", "KVM module", "emulator"];

/// A case that one of the commands measured.
struct Measurement<'a> {
    /// The command's number on the page, from 1.
    command: usize,
    manifest: &'a Manifest,
    section: Section<'a>,
}

/// Returns the whole page. `chart` is the name of an SVG file beside the page, which it then shows.
///
/// It refuses a run that failed or was cut short, since the page would not show that.
pub fn markdown(runs: &[Results], chart: Option<&str>) -> Result<String> {
    let mut measurements = Vec::new();
    for (command, results) in (1..).zip(runs) {
        let manifest = &results.manifest;
        ensure!(
            results.succeeded(),
            "`{}` had failures or was cut short, so it cannot be on the page; run it again",
            command_line(manifest)
        );
        for section in sections(results) {
            if !section.figures.is_empty() {
                measurements.push(Measurement { command, manifest, section });
            }
        }
    }
    ensure!(!measurements.is_empty(), "the runs have no figures to put on a page");

    let mut page = String::new();
    write_introduction(&mut page, &measurements, chart)?;
    writeln!(page, "\n{EXPLANATION}\n## Results")?;
    let scenarios = measurements.iter().map(|measurement| &measurement.section.case.scenario);
    for scenario in distinct(scenarios) {
        writeln!(page, "\n### {scenario}\n\n{}.", scenario.description())?;
        for measurement in &measurements {
            if measurement.section.case.scenario == scenario {
                write_measurement(&mut page, measurement)?;
            }
        }
    }
    write_commands(&mut page, runs)?;
    Ok(page)
}

fn write_introduction(
    page: &mut String,
    measurements: &[Measurement],
    chart: Option<&str>,
) -> Result<()> {
    writeln!(page, "# Performance\n")?;
    writeln!(
        page,
        "<!-- `bellglass-bench report --markdown` writes this page. Do not edit it. -->\n"
    )?;
    let is_guest_on_hardware = |measurement: &Measurement| {
        measurement.manifest.host == Host::Native && measurement.section.case.scenario.needs_boot()
    };
    if !measurements.iter().any(is_guest_on_hardware) {
        writeln!(page, "**No guest on this page was timed on hardware.**")?;
    }
    writeln!(
        page,
        "A time in [counted ms](#the-counted-clock) is on a clock that advances 1 ns for each \
         instruction,\nand a time in real ms is on the wall clock. Each table names \
         [the command](#commands) that measured it."
    )?;
    if let Some(chart) = chart {
        writeln!(page, "\n![bellglass beside its peer, on the same guest](<{}>)", escape(chart))?;
    }
    Ok(())
}

/// Writes the table of one case, under a line that says how it was measured.
fn write_measurement(page: &mut String, measurement: &Measurement) -> Result<()> {
    let Measurement { command, manifest, section: Section { case, runs, figures, .. } } =
        measurement;
    let plural = if *runs == 1 { "" } else { "s" };
    let shape = case.shape();
    write!(page, "\n{shape}, {runs} run{plural} of [command {command}](#command-{command}).")?;
    if let Some(kernels) = manifest.settings.get(GUEST_KERNELS) {
        write!(page, "\n{}", escape(kernels))?;
    }
    if manifest.settings.get("boots by").is_some_and(|route| route == "API requests") {
        write!(page, "\nEvery VM is set up by plain API requests.")?;
    }
    let mut compares = figures.iter().any(|row| row.side(Side::Peer).is_some());
    if compares && let Some(reason) = case.scenario.reason_not_to_compare() {
        write!(page, "\nThe peer is left out, because {reason}.")?;
        compares = false;
    }

    let mut head = vec!["Reading", "Unit", "Median", "p90"];
    if compares {
        head.extend(["Peer's median", "Peer's p90", "Ratio", "95% interval"]);
    }
    writeln!(page, "\n\n| {} |\n|{}", head.join(" | "), "---|".repeat(head.len()))?;
    for row in figures {
        let mut cells = vec![escape(row.name), unit_label(manifest, row.unit).to_owned()];
        cells.extend(median_and_p90(row.side(Side::Ours)));
        if compares {
            cells.extend(median_and_p90(row.side(Side::Peer)));
            cells.extend(ratio_and_interval(row));
        }
        writeln!(page, "| {} |", cells.join(" | "))?;
    }
    Ok(())
}

/// Returns the label of a unit. One page can have both clocks, so a time always names its own.
fn unit_label(manifest: &Manifest, unit: Unit) -> &'static str {
    match (unit, manifest.clock, manifest.host) {
        (Unit::Millisecond, Clock::Wall, Host::Emulated) => "real ms, emulated",
        (Unit::Millisecond, Clock::Wall, _) => "real ms",
        (Unit::Ratio, ..) => "ratio",
        _ => manifest.unit(unit),
    }
}

/// Returns two cells. A single value has no p90.
fn median_and_p90(series: Option<&Series>) -> [String; 2] {
    let several = series.filter(|series| series.values().len() > 1);
    [figure(series.map(Series::median)), figure(several.map(|series| series.percentile(90)))]
}

fn ratio_and_interval(row: &Row) -> [String; 2] {
    let ratio = row.ratio();
    let interval = match ratio.and_then(|ratio| ratio.interval) {
        Some(Interval { low, high }) => format!("{low:.2} to {high:.2}"),
        None => "-".to_owned(),
    };
    [figure(ratio.map(|ratio| ratio.of_medians)), interval]
}

/// Writes each command with its programs and its machines, and then describes each machine once.
fn write_commands(page: &mut String, runs: &[Results]) -> Result<()> {
    let mut machines = Vec::new();
    let mut machine_number = |facts: &Facts| {
        let shown = SHOWN_FACTS.map(|name| facts.get(name).map_or("-".into(), |fact| escape(fact)));
        let index = machines.iter().position(|known| *known == shown).unwrap_or(machines.len());
        if index == machines.len() {
            machines.push(shown);
        }
        index + 1
    };

    writeln!(page, "\n## Commands")?;
    for (number, Results { manifest, host, .. }) in (1..).zip(runs) {
        writeln!(page, "\n### Command {number}\n\n```sh\n{}\n```\n", command_line(manifest))?;
        writeln!(page, "- Started: {}", escape(&manifest.started))?;
        writeln!(page, "- VMM: {}", escape(&manifest.ours))?;
        if let Some(peer) = &manifest.peer {
            writeln!(page, "- Peer: {}", escape(peer))?;
        }
        if let Some(build) = manifest.settings.get("bellglass-bench") {
            writeln!(page, "- Build: {}", escape(build))?;
        }
        write!(page, "- Host: [machine {}](#machines)", machine_number(host))?;
        if manifest.host == Host::Emulated {
            write!(page, ", emulated by machine {}", machine_number(&manifest.outer_machine))?;
        }
        writeln!(page)?;
    }

    writeln!(page, "\n## Machines\n\n| Machine | {} |", SHOWN_FACTS.join(" | "))?;
    writeln!(page, "|---|{}", "---|".repeat(SHOWN_FACTS.len()))?;
    for (number, facts) in (1..).zip(&machines) {
        writeln!(page, "| {number} | {} |", facts.join(" | "))?;
    }
    Ok(())
}

/// Returns a run's command on one line, quoted for a shell. The program and each absolute path
/// lose their folders, which mean nothing on the reader's machine.
fn command_line(manifest: &Manifest) -> String {
    let mut line = "bellglass-bench".to_owned();
    for argument in manifest.command.iter().skip(1) {
        let word = match argument.split_once('=') {
            Some((option, value)) if option.starts_with("--") => {
                format!("{option}={}", without_folder(value))
            }
            _ => without_folder(argument),
        };
        line += " ";
        line += &shell_quote(&printable(&word).replace('\n', " "));
    }
    line
}

fn without_folder(word: &str) -> String {
    match Path::new(word).file_name() {
        Some(name) if word.starts_with('/') => format!("./{}", name.display()),
        _ => word.to_owned(),
    }
}

fn shell_quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_=.,/:+@%".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// Returns text from a saved run as one line in which Markdown finds no markup, link or cell.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in printable(text).replace('\n', " ").chars() {
        if r"\`*_[]<>|&~$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
