//! Tests of the event loop, with a device that only counts what happens to it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::*;
use crate::bus::lock;

struct Probe {
    event_fds: [EventFd; 2],
    events: AtomicUsize,
    turns: AtomicUsize,
    /// The deadline that the next turn asks for.
    next_deadline: Mutex<Option<Instant>>,
}

impl EventHandler for Probe {
    fn init(&self, ops: &mut EventOps) -> io::Result<()> {
        self.event_fds.iter().try_for_each(|event_fd| watch_input(ops, event_fd, 0))
    }

    fn on_event(&self, _: Event, _: &mut EventOps) {
        self.events.fetch_add(1, Ordering::SeqCst);
    }

    fn serve(&self, _: Instant, _: &mut EventOps) -> Option<Instant> {
        self.turns.fetch_add(1, Ordering::SeqCst);
        lock(&self.next_deadline).take()
    }
}

fn add_probe(event_loop: &mut EventLoop) -> Arc<Probe> {
    let probe = Arc::new(Probe {
        event_fds: [EventFd::new().unwrap(), EventFd::new().unwrap()],
        events: AtomicUsize::new(0),
        turns: AtomicUsize::new(0),
        next_deadline: Mutex::new(None),
    });
    event_loop.add(probe.clone()).unwrap();
    probe
}

/// Returns a deadline that only a failing test reaches.
fn time_limit() -> Instant {
    Instant::now() + Duration::from_secs(30)
}

#[test]
fn a_batch_of_events_gives_its_device_one_turn_and_the_others_none() {
    let mut event_loop = EventLoop::new().unwrap();
    let busy = add_probe(&mut event_loop);
    let idle = add_probe(&mut event_loop);
    busy.event_fds.iter().for_each(EventFd::signal);
    event_loop.run_once(Some(time_limit())).unwrap();
    assert_eq!(busy.events.load(Ordering::SeqCst), 2);
    assert_eq!(busy.turns.load(Ordering::SeqCst), 1);
    assert_eq!(idle.turns.load(Ordering::SeqCst), 0);
}

#[test]
fn one_wait_lasts_until_a_devices_deadline() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = add_probe(&mut event_loop);
    let limit = time_limit();
    for micros in [0, 200, 200, 5000] {
        let deadline = Instant::now() + Duration::from_micros(micros);
        *lock(&probe.next_deadline) = Some(deadline);
        probe.event_fds[0].signal();
        event_loop.run_once(Some(limit)).unwrap();
        event_loop.run_once(Some(limit)).unwrap();
        assert!((deadline..limit).contains(&Instant::now()), "{micros} µs");
        assert_eq!(probe.turns.swap(0, Ordering::SeqCst), 2, "{micros} µs");
    }
}

#[test]
fn a_deadline_that_was_withdrawn_does_not_end_a_wait() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = add_probe(&mut event_loop);
    *lock(&probe.next_deadline) = Some(Instant::now() + Duration::from_millis(20));
    for _ in 0..2 {
        probe.event_fds[0].signal();
        event_loop.run_once(Some(time_limit())).unwrap();
    }
    let deadline = Instant::now() + Duration::from_millis(60);
    assert!(event_loop.wait(Some(deadline)).unwrap() >= deadline);
}

#[test]
fn a_deadline_that_has_passed_ends_every_wait() {
    let mut event_loop = EventLoop::new().unwrap();
    let deadline = Instant::now() + Duration::from_millis(1);
    for _ in 0..3 {
        assert!(event_loop.wait(Some(deadline)).unwrap() >= deadline);
    }
}

#[test]
fn a_device_whose_descriptors_cannot_be_watched_is_refused() {
    let mut event_loop = EventLoop::new().unwrap();
    let probe = add_probe(&mut event_loop);
    let error = event_loop.add(probe).unwrap_err().downcast::<event_manager::Error>().unwrap();
    assert_eq!(error, event_manager::Error::FdAlreadyRegistered);
}
