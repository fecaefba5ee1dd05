//! Implements `bellglass audit export`, which converts a log to HTML or OCSF, or sends it to an
//! OTLP collector.

use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellglass_audit::{Report, Verdict, inert_json};
use bellglass_audit_views::otlp::{Collector, Delivery, Exporter, RetryPolicy};
use bellglass_audit_views::{Check, Entry, Source, html, ocsf};

use super::destination::Destination;
use super::input::{Key, conclude, open, warn};

const RETRIES: u32 = 8;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("format").required(true))]
pub struct Arguments {
    /// A file, - for stdin, or the start of a sandbox's id [default: the newest]
    log: Option<PathBuf>,
    /// Write one page, for a browser
    #[arg(long, group = "format")]
    html: bool,
    /// Write OCSF events, as JSON Lines
    #[arg(long, group = "format")]
    ocsf: bool,
    /// Send logs to an OTLP/HTTP collector
    #[arg(long, group = "format", value_name = "URL")]
    otlp: Option<String>,
    /// Write to this file [default: stdout]
    #[arg(short, long, value_name = "FILE", conflicts_with = "otlp")]
    output: Option<PathBuf>,
    #[command(flatten)]
    key: Key,
    #[command(flatten)]
    sending: Sending,
}

#[derive(clap::Args)]
#[command(next_help_heading = "With --otlp")]
#[group(conflicts_with_all = ["html", "ocsf"])]
struct Sending {
    /// Send this header too, after those in OTEL_EXPORTER_OTLP_HEADERS
    #[arg(long, value_name = "NAME=VALUE")]
    header: Vec<OsString>,
    /// Start at this record
    #[arg(long, value_name = "NUMBER")]
    from: Option<u64>,
    /// Send a batch again this often before giving up [default: 8]
    #[arg(long, value_name = "COUNT")]
    retries: Option<u32>,
    /// Send records as they are written, until the sandbox ends or pauses
    #[arg(short, long)]
    follow: bool,
}

/// Runs `bellglass audit export`, and returns the exit status.
pub fn export(arguments: Arguments) -> Result<u8> {
    let Arguments { log, output, key, sending, .. } = arguments;
    let collector = arguments.otlp.map(|url| sending.collector(&url)).transpose()?;
    let mut source = open(log.as_deref())?;
    let check = if sending.follow && source.is_pipe() {
        Check::Impossible("a pipe that is followed is read only once".to_owned())
    } else {
        source.check(key.load()?.as_ref())?
    };
    let is_growing = matches!(
        check,
        Check::Made(Report { verdict: Verdict::Unfinished { .. } | Verdict::Torn { .. }, .. })
    );
    // A log that is followed is expected to be unfinished.
    let is_as_expected = check.is_intact() || (sending.follow && is_growing);
    if !is_as_expected {
        warn(&check.sentence());
    }
    if let Some(collector) = collector {
        return sending.send(collector, &mut source);
    }

    // A page's head must not reach stdout if what follows is no log.
    source.named_key().context("cannot read the log")?;
    let destination = Destination::open(output.as_deref(), source.log())?;
    let mut out = BufWriter::with_capacity(1 << 16, destination.file());
    let flaws = if arguments.html {
        html::write(&mut source, &check, &mut out)?
    } else {
        source.read(&mut |entry: &Entry| {
            inert_json(&mut out, &ocsf::event(entry))?;
            Ok(writeln!(out)?)
        })?
    };
    out.flush().context("cannot write the export")?;
    drop(out);
    destination.finish().context("cannot write the export")?;
    Ok(conclude(flaws))
}

impl Sending {
    fn collector(&self, url: &str) -> Result<Collector> {
        Collector::new(url, &Vec::from_iter(self.header.iter().map(|header| header.as_bytes())))
    }

    /// Sends the log to the collector, and returns the exit status, which is 1 if any record was
    /// rejected.
    fn send(&self, collector: Collector, source: &mut Source) -> Result<u8> {
        let retry_policy = RetryPolicy::Retries(self.retries.unwrap_or(RETRIES));
        let mut exporter = Exporter::new(collector, retry_policy, &warn);
        exporter.from = self.from.unwrap_or(0);
        let read = if self.follow { Source::follow } else { Source::read };
        let status = conclude(read(source, &mut exporter)?);
        let Delivery { accepted, rejected } = exporter.delivery;
        warn(&format!("records that the collector accepted: {accepted}; rejected: {rejected}"));
        Ok(if rejected > 0 { 1 } else { status })
    }
}
