//! Turns samples into reports: text for a terminal, CSV, an HTML page, a chart, the manual's page
//! of figures, and the comparison of two runs. `summary` groups the samples for all of them.

mod charts;
mod compare;
mod csv;
mod html;
mod markdown;
mod statistics;
mod summary;
mod svg;
#[cfg(test)]
mod tests;
mod text;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};

pub use self::compare::Comparison;
pub use self::text::text;
use crate::record::Results;

/// The options that name the files to write.
#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Outputs {
    /// Save the manifest and every sample as JSON Lines, for `report` and `compare`
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    /// Write every sample as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write a self-contained report, with distributions and phases
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write one chart of ours against the peer
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Write the manual's page of figures, which shows the chart of --svg if that is given
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
}

/// A form in which results can be written.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    JsonLines,
    Csv,
    Html,
    Svg,
    Markdown,
}

impl Outputs {
    /// Lists the files that were asked for, each with its form.
    fn wanted(&self) -> impl Iterator<Item = (&Path, Format)> {
        let all = [
            (&self.jsonl, Format::JsonLines),
            (&self.csv, Format::Csv),
            (&self.html, Format::Html),
            (&self.svg, Format::Svg),
            (&self.markdown, Format::Markdown),
        ];
        all.into_iter().filter_map(|(path, format)| Some((path.as_deref()?, format)))
    }

    /// Checks, without changing any file, that the results of this many runs can be written. It is
    /// called before a long run, so that a mistyped path does not lose that run.
    pub fn check(&self, run_count: usize, has_peer: bool) -> Result<()> {
        ensure!(
            self.svg.is_none() || has_peer,
            "--svg charts ours against a peer, so the run needs --peer"
        );
        if let (Some(chart), Some(page)) = (&self.svg, &self.markdown) {
            ensure!(
                absolute(chart)?.parent() == absolute(page)?.parent(),
                "the page of --markdown shows the chart, so --svg must be in the same folder"
            );
        }
        let mut seen = Vec::new();
        for (path, format) in self.wanted() {
            ensure!(
                run_count == 1 || matches!(format, Format::Svg | Format::Markdown),
                "{} can hold only one run; only --markdown and --svg take several",
                path.display()
            );
            let absolute = absolute(path)?;
            ensure!(!seen.contains(&absolute), "two outputs are both {}", path.display());
            let opened = match absolute.parent() {
                Some(folder) if !path.exists() => tempfile::tempfile_in(folder),
                _ => fs::File::options().append(true).open(path),
            };
            opened.with_context(|| format!("cannot write {}", path.display()))?;
            seen.push(absolute);
        }
        Ok(())
    }

    /// Writes every file, even if another fails, and returns the first error.
    pub fn write(&self, runs: &[Results]) -> Result<()> {
        let write = |(path, format): (&Path, Format)| {
            fs::write(path, self.render(format, runs)?)
                .with_context(|| format!("cannot write {}", path.display()))
        };
        self.wanted().map(write).fold(Ok(()), Result::and)
    }

    fn render(&self, format: Format, runs: &[Results]) -> Result<String> {
        let first = runs.first().context("there is no run")?;
        match format {
            Format::JsonLines => first.to_json_lines(),
            Format::Csv => Ok(csv::csv(first)),
            Format::Html => Ok(html::html(first)),
            Format::Svg => chart(runs),
            Format::Markdown => {
                let chart = self.svg.as_deref().and_then(Path::file_name);
                markdown::markdown(runs, chart.map(OsStr::to_string_lossy).as_deref())
            }
        }
    }
}

/// Draws ours against the peer. A chart has one legend and one clock, so it has the first run with
/// a peer, and each later run that has the same VMMs and the same kind of times. A reading that
/// several runs have is drawn from the one that favours us least, so its ratio holds for them all.
fn chart(runs: &[Results]) -> Result<String> {
    const NO_CHART: &str = "there is no chart, since no comparable reading was taken of both VMMs";
    let mut manifests = runs.iter().map(|results| &results.manifest);
    let first = manifests.find(|manifest| manifest.peer.is_some()).context(NO_CHART)?;
    let is_alike = |Results { manifest, .. }: &&Results| {
        manifest.ours == first.ours
            && manifest.peer == first.peer
            && manifest.caveat() == first.caveat()
    };
    let mut sections: Vec<summary::Section> = Vec::new();
    for section in runs.iter().filter(is_alike).flat_map(summary::sections) {
        match sections.iter_mut().find(|known| known.case == section.case) {
            Some(known) => known.keep_worst_ratios(section),
            None => sections.push(section),
        }
    }
    charts::versus(first, &sections).context(NO_CHART)
}
