//! Streams audit logs to an OTLP endpoint, from a thread that nothing waits for.
//!
//! The logs themselves are the queue. Each that is not yet wholly sent has a bookmark, a file that
//! says how much of it is, so a later daemon carries on from there.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{mem, thread};

use anyhow::{Context, Result};
use bellglass_audit::SandboxId;
use bellglass_audit_views::otlp::{Collector, Delivery, Exporter, Patience};
use bellglass_audit_views::{Phase, Tail, Visitor};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::report;
use crate::Home;

const POLL: Duration = Duration::from_millis(250);
const FLUSH_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Send every audit log to this OTLP/HTTP collector as it grows, with the headers in
    /// OTEL_EXPORTER_OTLP_HEADERS
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
}

/// The folder of bookmarks and the way to the thread, if there is an endpoint.
pub struct Otlp(Option<(PathBuf, mpsc::Sender<Order>)>);

enum Order {
    Follow(SandboxId),
    Flush(oneshot::Sender<()>),
}

impl Otlp {
    pub fn new(options: &Options, home: &Home) -> Result<Self> {
        let Some(url) = &options.otlp else { return Ok(Self(None)) };
        let mut collector = Collector::new(url, Patience::Endless).context("--otlp")?;
        collector.set_headers_from_env()?;
        let (folder, (orders, inbox)) = (home.daemon().join("otlp"), mpsc::channel());
        home.make_folder(&folder)?;
        for bookmark in fs::read_dir(&folder)? {
            if let Some(log) = bookmark?.file_name().to_str().and_then(|name| name.parse().ok()) {
                orders.send(Order::Follow(log))?;
            }
        }
        let courier = Courier { home: home.clone(), folder: folder.clone(), logs: HashMap::new() };
        thread::Builder::new().name("otlp".into()).spawn(move || courier.run(collector, &inbox))?;
        Ok(Self(Some((folder, orders))))
    }

    /// A sandbox has started, or was resumed or adopted, with this log.
    pub fn follow(&self, log: SandboxId) {
        let Some((folder, orders)) = &self.0 else { return };
        // Here, since the thread may be waiting for the endpoint until we are killed.
        if let Err(error) = File::options().append(true).create(true).open(bookmark(folder, log)) {
            complain(Some(log), &format!("cannot make its bookmark: {error}"));
        }
        let _ = orders.send(Order::Follow(log));
    }

    /// The daemon is about to exit.
    pub async fn flush(&self) {
        let (Some((_, orders)), (done, flushed)) = (&self.0, oneshot::channel()) else { return };
        let _ = orders.send(Order::Flush(done));
        if !matches!(timeout(FLUSH_LIMIT, flushed).await, Ok(Ok(()))) {
            complain(None, "some records are not sent yet; the next daemon sends them");
        }
    }
}

struct Courier {
    home: Home,
    folder: PathBuf,
    logs: HashMap<SandboxId, Followed>,
}

struct Followed {
    tail: Tail,
    /// So that a lasting fault is reported once.
    is_failing: bool,
}

impl Courier {
    /// Logs take turns, a step each, so a busy one cannot keep the rest from being sent.
    fn run(mut self, collector: Collector, inbox: &Receiver<Order>) {
        let mut exporter = Exporter::new(collector, &|words| complain(None, words));
        let (mut flushes, mut wait) = (Vec::new(), Duration::ZERO);
        loop {
            let first = match inbox.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                order => order.ok(),
            };
            for order in first.into_iter().chain(inbox.try_iter()) {
                match order {
                    Order::Follow(log) => self.take_up(log),
                    Order::Flush(done) => flushes.push(done),
                }
            }
            let (mut logs, mut has_moved) = (mem::take(&mut self.logs), false);
            logs.retain(|log, Followed { tail, is_failing }| {
                let before = tail.offset;
                let outcome = self.advance(*log, tail, &mut exporter);
                has_moved |= tail.offset > before;
                if let Some(error) = outcome.as_ref().err().filter(|_| !*is_failing) {
                    complain(Some(*log), &format!("{error:#}"));
                }
                *is_failing = outcome.is_err();
                outcome.unwrap_or(true)
            });
            (self.logs, wait) = (logs, if has_moved { Duration::ZERO } else { POLL });
            if !has_moved {
                flushes.drain(..).for_each(|done| _ = done.send(()));
            }
        }
    }

    /// A bookmark that is new, or damaged, stands at the log's start.
    fn take_up(&mut self, log: SandboxId) {
        self.logs.entry(log).or_insert_with(|| {
            let saved = fs::read(bookmark(&self.folder, log)).unwrap_or_default();
            let (offset, phase) = serde_json::from_slice(&saved).unwrap_or_default();
            let mut tail = Tail::new(log, offset);
            tail.phase = phase;
            Followed { tail, is_failing: false }
        });
    }

    /// Sends a step of a log. Says whether more may come before it is next followed.
    fn advance(&self, log: SandboxId, tail: &mut Tail, exporter: &mut Exporter) -> Result<bool> {
        let (path, bookmark) = (self.home.audit_log(log), bookmark(&self.folder, log));
        let len = match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            metadata => Some(metadata.context("cannot read the log")?.len()),
        };
        if len > Some(tail.offset) {
            let file = File::open(path).context("cannot read the log")?;
            let stepped = tail.step(&file, u64::MAX, &mut |_, entry| exporter.visit(entry));
            exporter.caught_up()?;
            let Delivery { accepted, rejected } = mem::take(&mut exporter.delivery);
            report::count("otlp_records_total", "outcome=\"accepted\"", accepted as f64);
            report::count("otlp_records_total", "outcome=\"rejected\"", rejected as f64);
            if stepped.context("cannot read the log")? {
                let next = self.folder.join("next");
                let saved = fs::write(&next, json!([tail.offset, tail.phase]).to_string());
                saved
                    .and_then(|()| fs::rename(next, bookmark))
                    .context("cannot move its bookmark")?;
                return Ok(true);
            }
        }
        if len.is_none() || tail.phase == Phase::Ended {
            let _ = fs::remove_file(bookmark);
        }
        Ok(len.is_some() && tail.phase == Phase::Running)
    }
}

fn bookmark(folder: &Path, log: SandboxId) -> PathBuf {
    folder.join(log.to_string())
}

fn complain(log: Option<SandboxId>, error: &str) {
    report::event("otlp_failed", json!({ "log": log, "error": error }));
    report::count("otlp_failures_total", "", 1.0);
}
