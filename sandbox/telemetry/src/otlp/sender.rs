//! The thread that reads logs from their bookmarks on, and sends them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, mem};

use anyhow::{Context, Result};
use bellglass_audit::{LogFile, SandboxId};
use bellglass_audit_views::otlp::{Collector, Delivery, Exporter, RetryPolicy};
use bellglass_audit_views::{Phase, Tail, Visitor};
use bellglass_core::Home;
use tokio::sync::oneshot;

use super::bookmark::{self, Bookmark};
use crate::metrics::METRICS;

const POLL: Duration = Duration::from_millis(250);

/// How often the bookmarks are listed, to find logs that no command named: those of failed starts.
const RESCAN: Duration = Duration::from_secs(30);

/// What the daemon asks of the thread.
pub enum ExportCommand {
    Follow(SandboxId),
    Flush(oneshot::Sender<()>),
}

/// The state of the thread.
pub struct Sender {
    home: Home,
    folder: PathBuf,
    logs: HashMap<SandboxId, Followed>,
    /// The logs whose bookmarks this build cannot read.
    unreadable: HashSet<SandboxId>,
}

struct Followed {
    tail: Tail,
    /// Its gaps are those that this daemon will not try again.
    bookmark: Bookmark,
    /// The gaps that an earlier daemon left, which this one tries once.
    owed: VecDeque<Range<u64>>,
    /// Whether the last step failed, so that a lasting fault is reported once.
    is_failing: bool,
}

/// What one step did for a log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    /// Nothing more can come before the log is next followed.
    Done,
    Idle,
    Refused,
    Sent,
}

impl Sender {
    /// Makes a sender that follows no log yet.
    pub fn new(home: Home, folder: PathBuf) -> Self {
        Self { home, folder, logs: HashMap::new(), unreadable: HashSet::new() }
    }

    /// Sends until the daemon goes. Logs take turns, a step each, so a busy one cannot hold up the
    /// rest.
    pub fn run(mut self, collector: Collector, inbox: &Receiver<ExportCommand>) {
        let mut exporter =
            Exporter::new(collector, RetryPolicy::Endless, &|words| complain(None, words));
        self.follow_all();
        for followed in self.logs.values_mut() {
            followed.owed = mem::take(&mut followed.bookmark.gaps).into();
        }
        let (mut flushes, mut wait, mut scanned) = (Vec::new(), Duration::ZERO, Instant::now());
        loop {
            let first = match inbox.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                command => command.ok(),
            };
            for command in first.into_iter().chain(inbox.try_iter()) {
                match command {
                    ExportCommand::Follow(log) => self.follow(log),
                    ExportCommand::Flush(done) => {
                        self.follow_all();
                        flushes.push(done);
                    }
                }
            }
            if scanned.elapsed() > RESCAN {
                self.follow_all();
                scanned = Instant::now();
            }
            let furthest = self.step_each(&mut exporter);
            wait = if furthest == Step::Sent { Duration::ZERO } else { POLL };
            if furthest <= Step::Idle {
                flushes.drain(..).for_each(|done| _ = done.send(()));
            }
        }
    }

    fn follow_all(&mut self) {
        for log in bookmark::logs(&self.folder) {
            self.follow(log);
        }
    }

    fn follow(&mut self, log: SandboxId) {
        if self.logs.contains_key(&log) || self.unreadable.contains(&log) {
            return;
        }
        match Bookmark::load(&self.folder, log) {
            Ok(bookmark) => {
                let tail = Tail::new(log, bookmark.offset);
                let followed =
                    Followed { tail, bookmark, owed: VecDeque::new(), is_failing: false };
                self.logs.insert(log, followed);
            }
            Err(error) => {
                complain(Some(log), &format!("{error:#}"));
                self.unreadable.insert(log);
            }
        }
    }

    /// Takes a step in each log, and returns the furthest that any got.
    fn step_each(&mut self, exporter: &mut Exporter) -> Step {
        let (mut logs, mut furthest) = (mem::take(&mut self.logs), Step::Done);
        logs.retain(|log, followed| {
            let step = self.step(*log, followed, exporter).unwrap_or_else(|error| {
                followed.report(*log, &format!("{error:#}"));
                Step::Idle
            });
            followed.is_failing &= step != Step::Sent;
            furthest = furthest.max(step);
            step != Step::Done
        });
        self.logs = logs;
        furthest
    }

    fn step(
        &self,
        log: SandboxId,
        followed: &mut Followed,
        exporter: &mut Exporter,
    ) -> Result<Step> {
        let remove_bookmark = || {
            let _ = fs::remove_file(bookmark::path(&self.folder, log));
            Ok(Step::Done)
        };
        let mut file = match LogFile::open(&self.home.audit_log(log)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return remove_bookmark(),
            file => file.context("cannot read the log")?,
        };
        let step = followed.step(log, &mut file, exporter).context("cannot read the log")?;
        if step != Step::Idle {
            let mut saved = followed.bookmark.clone();
            saved.gaps.extend(followed.owed.iter().cloned());
            saved.save(&self.folder, log)?;
            return Ok(step);
        }
        if followed.bookmark.is_finished() {
            return remove_bookmark();
        }
        Ok(if followed.bookmark.phase == Phase::Running { Step::Idle } else { Step::Done })
    }
}

impl Followed {
    /// Sends the next few records: those that are owed, and then new ones.
    fn step(
        &mut self,
        log: SandboxId,
        file: &mut LogFile,
        exporter: &mut Exporter,
    ) -> Result<Step> {
        if let Some(owed) = self.owed.front().cloned() {
            let mut tail = Tail::new(log, owed.start);
            let refusal = send(&mut tail, file, owed.end, exporter)?;
            self.owed.pop_front();
            if (owed.start + 1..owed.end).contains(&tail.offset) {
                self.owed.push_front(tail.offset..owed.end);
            }
            return Ok(self.account(log, owed.start..tail.offset, refusal, exporter));
        }
        if file.size()? < self.tail.offset {
            // A power cut took records that had been sent, and others will get their place.
            self.tail = Tail::new(log, 0);
        }
        let start = self.tail.offset;
        let refusal = send(&mut self.tail, file, u64::MAX, exporter)?;
        if self.tail.offset == start {
            return Ok(Step::Idle);
        }
        self.bookmark.offset = self.tail.offset;
        self.bookmark.phase = self.tail.phase;
        Ok(self.account(log, start..self.tail.offset, refusal, exporter))
    }

    /// Notes what became of the records in `part` of the log.
    fn account(
        &mut self,
        log: SandboxId,
        part: Range<u64>,
        refusal: Option<anyhow::Error>,
        exporter: &mut Exporter,
    ) -> Step {
        let Delivery { accepted, rejected } = mem::take(&mut exporter.delivery);
        METRICS.otlp_records.get_or_create(&[("outcome", "accepted")]).inc_by(accepted);
        METRICS.otlp_records.get_or_create(&[("outcome", "rejected")]).inc_by(rejected);
        self.bookmark.rejected += rejected;
        let Some(refusal) = refusal else { return Step::Sent };
        self.bookmark.add_gap(part);
        let cause = refusal.root_cause();
        self.report(
            log,
            &format!("{cause}; the log is kept, and the next daemon sends these records"),
        );
        Step::Refused
    }

    fn report(&mut self, log: SandboxId, words: &str) {
        if !mem::replace(&mut self.is_failing, true) {
            complain(Some(log), words);
        }
    }
}

/// Sends one step of `tail`. Returns the collector's refusal, if there was one.
fn send(
    tail: &mut Tail,
    file: &mut LogFile,
    end: u64,
    exporter: &mut Exporter,
) -> Result<Option<anyhow::Error>> {
    let (start, mut refusal) = (tail.offset, None);
    let stepped = tail.step(file, end, &mut |_, entry| {
        if refusal.is_none() {
            refusal = exporter.visit(entry).err();
        }
        Ok(())
    });
    let refusal = refusal.or(exporter.caught_up().err());
    // After a failure to read, the step is taken again from its start.
    stepped.inspect_err(|_| tail.offset = start).map(|_| refusal)
}

/// Reports a failure to send.
pub fn complain(log: Option<SandboxId>, error: &str) {
    tracing::warn!(event = "otlp_failed", log = log.map(tracing::field::display), error);
    METRICS.otlp_failures.inc();
}
