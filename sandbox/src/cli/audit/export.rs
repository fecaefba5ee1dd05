//! `bellglass audit export`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellglass_audit::{Report, Verdict, inert_json};
use bellglass_audit_views::otlp::{Collector, Delivery, Exporter, Patience};
use bellglass_audit_views::{Check, Entry, Source, html, ocsf};

use super::{Key, conclude, open, warn};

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

pub fn export(arguments: Arguments) -> Result<u8> {
    let Arguments { log, output, key, sending, .. } = arguments;
    let collector = arguments.otlp.map(|url| sending.collector(&url)).transpose()?;
    let mut source = open(log.as_deref())?;
    let check = match sending.follow && source.is_pipe() {
        true => Check::Impossible("a pipe that is followed is read only once".to_owned()),
        false => source.check(key.load()?.as_ref())?,
    };
    let is_growing = matches!(
        check,
        Check::Made(Report { verdict: Verdict::Unfinished { .. } | Verdict::Torn { .. }, .. })
    );
    if !(check.is_intact() || sending.follow && is_growing) {
        warn(&check.sentence());
    }
    if let Some(collector) = collector {
        return sending.send(collector, &mut source);
    }

    // What is no log must not cost the file that is already there.
    source.named_key().context("cannot read the log")?;
    let out = &mut BufWriter::with_capacity(1 << 16, create(output.as_deref(), &source)?);
    let flaws = match arguments.html {
        true => html::write(&mut source, &check, out)?,
        false => source.read(&mut |entry: &Entry| {
            inert_json(&mut *out, &ocsf::event(entry))?;
            Ok(writeln!(out)?)
        })?,
    };
    out.flush().context("cannot write the export")?;
    Ok(conclude(flaws))
}

/// An export holds all that its log does, so it is as private.
fn create(path: Option<&Path>, log: &Source) -> Result<File> {
    let path = path.filter(|path| *path != "-");
    let file = match path {
        Some(path) => File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path)
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    let (ours, logs) = (file.metadata()?, log.file().metadata()?);
    ensure!(
        (ours.dev(), ours.ino()) != (logs.dev(), logs.ino()),
        "the export would overwrite the log itself; give -o another file"
    );
    if path.is_some() && ours.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

impl Sending {
    fn collector(&self, url: &str) -> Result<Collector> {
        let patience = Patience::Retries(self.retries.unwrap_or(RETRIES));
        let mut collector = Collector::new(url, patience).context("--otlp")?;
        collector.set_headers_from_env()?;
        for header in &self.header {
            collector.set_header(header.as_bytes()).context("--header")?;
        }
        Ok(collector)
    }

    fn send(&self, collector: Collector, source: &mut Source) -> Result<u8> {
        let mut exporter = Exporter::new(collector, &warn);
        exporter.from = self.from.unwrap_or(0);
        let read = if self.follow { Source::follow } else { Source::read };
        let status = conclude(read(source, &mut exporter)?);
        let Delivery { accepted, rejected } = exporter.delivery;
        warn(&format!("records that the collector accepted: {accepted}; rejected: {rejected}"));
        Ok(if rejected > 0 { 1 } else { status })
    }
}
