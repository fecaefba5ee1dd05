//! Threads that wait for a disk so that the event loop does not.
//!
//! Plain threads rather than io_uring, whose operations a seccomp filter cannot see.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use super::request::{Done, Request};
use crate::bus::lock;
use crate::poll::{Bell, Poller};
use crate::process::threads::{self, Role};
use crate::report::BlockCounters;

pub struct Workers {
    requests: Sender<Request>,
    results: Receiver<Done>,
    in_flight: usize,
}

impl Workers {
    /// The threads end when this is dropped.
    pub fn new(count: usize, counters: &Arc<BlockCounters>, poller: &Poller) -> io::Result<Self> {
        let (requests, backlog) = channel::<Request>();
        let (report, results) = channel();
        let backlog = Arc::new(Mutex::new(backlog));
        let bell = Bell::watched_by(poller, 0)?;
        for _ in 0..count {
            let (backlog, report) = (backlog.clone(), report.clone());
            let (bell, counters) = (bell.clone(), counters.clone());
            threads::spawn("fc_disk".into(), Role::Disk, move || {
                // A closure, so that the lock is let go before the work starts.
                let next = || lock(&backlog).recv();
                while let Ok(mut request) = next() {
                    let _ = report.send(request.execute(&counters));
                    bell.ring();
                }
            })?;
        }
        Ok(Self { requests, results, in_flight: 0 })
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn submit(&mut self, request: Request) {
        self.requests.send(request).expect("the workers outlive their queue");
        self.in_flight += 1;
    }

    /// A finished request, if there is one.
    pub fn collect(&mut self) -> Option<Done> {
        self.results.try_recv().ok().inspect(|_| self.in_flight -= 1)
    }

    /// Waits for every request in flight.
    pub fn drain(&mut self) -> Vec<Done> {
        self.results.iter().take(std::mem::take(&mut self.in_flight)).collect()
    }
}
