//! Everything that is made from samples.

mod charts;
mod compare;
mod csv;
mod html;
mod statistics;
mod summary;
mod svg;
#[cfg(test)]
mod tests;
mod text;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

pub use self::compare::Comparison;
pub use self::text::text;
use crate::record::Results;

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
}

type Render = fn(&Results) -> Result<String>;

impl Outputs {
    fn wanted(&self) -> impl Iterator<Item = (&Path, Render)> {
        let all: [(_, Render); _] = [
            (&self.jsonl, Results::to_json_lines),
            (&self.csv, |results| Ok(csv::csv(results))),
            (&self.html, |results| Ok(html::html(results))),
            (&self.svg, chart),
        ];
        all.into_iter().filter_map(|(path, render)| Some((path.as_deref()?, render)))
    }

    /// Finds out before a long run, and without changing any file, that its results can be kept.
    pub fn check(&self, has_peer: bool) -> Result<()> {
        ensure!(
            self.svg.is_none() || has_peer,
            "--svg charts ours against a peer, so the run needs --peer"
        );
        let mut seen = Vec::new();
        for (path, _) in self.wanted() {
            let absolute = std::path::absolute(path)?;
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

    /// Tries every file, whatever became of the others.
    pub fn write(&self, results: &Results) -> Result<()> {
        let write = |(path, render): (&Path, Render)| {
            fs::write(path, render(results)?)
                .with_context(|| format!("cannot write {}", path.display()))
        };
        self.wanted().map(write).fold(Ok(()), Result::and)
    }
}

fn chart(results: &Results) -> Result<String> {
    charts::versus(&results.manifest, &summary::sections(results))
        .context("there is no chart, since no reading was taken of both VMMs")
}
