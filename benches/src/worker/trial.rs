//! Defines a trial, which is one guest's part in one run. It holds that guest's clock and readings,
//! and keeps it in step with the other guests of the run. Each of those is a lane.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use bellglass_core::child::signal_at_parents_death;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use super::counters::{self, Counters};
use crate::manifest::Unit;
use crate::record::Reading;

/// The sleep before a timed span. The kernel frees much of a dead VM later, which must not be
/// charged to the next one.
const SETTLE: Duration = Duration::from_millis(50);

/// The longest timer tick of a host's kernel. Waits there end on ticks, so each span starts at a
/// random point of one.
const TICK_MICROS: u64 = 10_000;

/// Reads the clock that traces are stamped with too.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

/// Runs `measure` in `lanes` threads at once. Returns each one's readings, and its error if it
/// failed.
pub fn run_concurrently(
    lanes: u8,
    measure: impl Fn(&mut Trial) -> Result<()> + Sync,
) -> Vec<(Vec<Reading>, Option<String>)> {
    let barrier = LaneBarrier::new(lanes);
    let run = |lane| {
        let mut trial = Trial {
            lane,
            counters: None,
            counts_at_start: None,
            barrier: &barrier,
            origin: now(),
            readings: Vec::new(),
            log: None,
        };
        let error = measure(&mut trial).err().map(|error| trial.explain(&error));
        (std::mem::take(&mut trial.readings), error)
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..lanes).map(|lane| scope.spawn(move || run(lane))).collect();
        let first = run(0);
        let others = others.into_iter().map(|lane| lane.join().expect("a lane panicked"));
        [first].into_iter().chain(others).collect()
    })
}

/// One guest's part in one run, which collects its readings.
pub struct Trial<'a> {
    /// The index of this guest among those that run at once.
    pub lane: u8,
    /// The host's counters, in a run that is for them.
    pub counters: Option<Arc<Counters>>,
    counts_at_start: Option<[u64; 3]>,
    barrier: &'a LaneBarrier,
    origin: Duration,
    readings: Vec<Reading>,
    /// All that the latest process printed.
    log: Option<File>,
}

impl Trial<'_> {
    /// Waits for a quiet host and for the other lanes. It comes before each timed span.
    pub fn await_quiet(&mut self) {
        thread::sleep(SETTLE + Duration::from_micros(fastrand::u64(..TICK_MICROS)));
        self.counts_at_start = self.counts();
        self.barrier.wait();
    }

    /// Waits for the other lanes. It comes after each timed span, so that what one lane does next
    /// cannot slow the others' spans.
    pub fn wait_for_others(&self) {
        self.barrier.wait();
    }

    /// Times `work` as a span of its own.
    pub fn span<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.await_quiet();
        let start = now();
        let outcome = work()?;
        self.time(name, now() - start);
        self.count(name);
        self.wait_for_others();
        Ok(outcome)
    }

    /// Records what the host has counted since the span began, in a run that is for that.
    pub fn count(&mut self, name: &str) {
        let Some((before, after)) = self.counts_at_start.zip(self.counts()) else { return };
        for (index, what) in counters::NAMES.into_iter().enumerate() {
            let events = after[index].saturating_sub(before[index]);
            self.record(&format!("{name}: {what}"), Unit::Events, events as f64);
        }
    }

    fn counts(&self) -> Option<[u64; 3]> {
        self.counters.as_ref()?.read().ok()
    }

    /// Starts a process. [`Self::age`] counts from just before it is forked.
    pub fn spawn(&mut self, command: Command) -> Result<Child> {
        self.spawn_ending_by(Signal::KILL, command)
    }

    /// Starts a process, which gets `signal` if this one dies.
    pub fn spawn_ending_by(&mut self, signal: Signal, mut command: Command) -> Result<Child> {
        let log = self.log.insert(memfd_create("log", MemfdFlags::CLOEXEC)?.into());
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        signal_at_parents_death(&mut command, signal);
        self.origin = now();
        command.spawn().with_context(|| {
            let program = command.get_program().display();
            format!("cannot run {program} (the emulated host runs only static programs)")
        })
    }

    /// Returns the moment that the trial's times are counted from.
    pub fn origin(&self) -> Duration {
        self.origin
    }

    /// Returns the time since the origin.
    pub fn age(&self) -> Duration {
        now() - self.origin
    }

    /// Records the latest process's age.
    pub fn mark(&mut self, name: &str) {
        self.time(name, self.age());
    }

    /// Records a time.
    pub fn time(&mut self, name: &str, time: Duration) {
        self.record(name, Unit::Millisecond, time.as_nanos() as f64 / 1e6);
    }

    /// Records a size, given in KiB.
    pub fn size(&mut self, name: &str, kib: f64) {
        self.record(name, Unit::Mebibyte, kib / 1024.0);
    }

    /// Records a number of VMs.
    pub fn vms(&mut self, name: &str, count: usize) {
        self.record(name, Unit::Vms, count as f64);
    }

    /// Records a ratio.
    pub fn ratio(&mut self, name: &str, ratio: f64) {
        self.record(name, Unit::Ratio, ratio);
    }

    /// Records the latest time divided by the one before it.
    pub fn ratio_of_last_two(&mut self, name: &str) {
        let mut times = self.readings.iter().rev().filter(|it| it.unit == Unit::Millisecond);
        if let (Some(second), Some(first)) = (times.next(), times.next()) {
            self.record(name, Unit::Ratio, second.value / first.value);
        }
    }

    /// Records a value in any unit.
    pub fn record(&mut self, name: &str, unit: Unit, value: f64) {
        self.readings.push(Reading { name: name.to_owned(), unit, value });
    }

    /// Returns the last lines that the latest process, and its guest, have printed.
    pub fn printed(&self) -> Vec<String> {
        let mut tail = [0; 4096];
        let read = |log: &File| {
            let start = log.metadata()?.len().saturating_sub(tail.len() as u64);
            log.read_at(&mut tail, start)
        };
        let len = self.log.as_ref().map_or(Ok(0), read).unwrap_or(0);
        let tail = String::from_utf8_lossy(&tail[..len]);
        tail.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect()
    }

    /// Describes an error, with the last lines that the latest process printed.
    fn explain(&self, error: &Error) -> String {
        let lines = self.printed();
        let last = lines[lines.len().saturating_sub(10)..].iter();
        last.fold(format!("{error:#}"), |text, line| text + "\n  " + line)
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.barrier.leave();
    }
}

/// A barrier that a lane can leave, as it does when it fails.
struct LaneBarrier {
    state: Mutex<BarrierState>,
    opened: Condvar,
}

struct BarrierState {
    lanes: u8,
    waiting: u8,
    openings: u64,
}

impl LaneBarrier {
    fn new(lanes: u8) -> Self {
        let state = Mutex::new(BarrierState { lanes, waiting: 0, openings: 0 });
        Self { state, opened: Condvar::new() }
    }

    fn wait(&self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let openings = state.openings;
        state.waiting += 1;
        self.open_if_full(&mut state);
        drop(self.opened.wait_while(state, |state| state.openings == openings));
    }

    fn leave(&self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.lanes -= 1;
        self.open_if_full(&mut state);
    }

    fn open_if_full(&self, state: &mut BarrierState) {
        if state.waiting == state.lanes {
            state.waiting = 0;
            state.openings += 1;
            self.opened.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    #[test]
    fn lanes_start_a_span_together_and_one_that_fails_holds_up_none() {
        let arrived = AtomicU8::new(0);
        let outcomes = run_concurrently(4, |trial| {
            trial.size("before", 1024.0);
            anyhow::ensure!(trial.lane != 2, "lane 2 broke");
            thread::sleep(Duration::from_millis(40) * trial.lane.into());
            arrived.fetch_add(1, Ordering::SeqCst);
            let seen = trial.span("span", || Ok(arrived.load(Ordering::SeqCst)))?;
            anyhow::ensure!(seen == 3, "only {seen} had arrived");
            Ok(())
        });
        let outcomes: Vec<_> =
            outcomes.iter().map(|(all, error)| (all.len(), error.as_deref())).collect();
        assert_eq!(outcomes, [(2, None), (2, None), (1, Some("lane 2 broke")), (2, None)]);
    }
}
