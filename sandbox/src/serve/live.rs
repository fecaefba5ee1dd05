//! What a sandbox has only while it runs: its guest, its commands, its watches and its last use.

use std::sync::{Arc, Mutex};

use tokio::sync::{Notify, OnceCell, Semaphore, watch};
use tokio::time::Instant;

use super::envd::{Accounts, Processes, Watchers};
use super::lock;
use super::problem::Problem;
use super::usage::Samples;
use crate::Guest;
use crate::oversight::Oversight;

pub struct Live {
    pub guest: Guest,
    pub processes: Processes,
    pub watchers: Watchers,
    pub samples: Samples,
    pub accounts: OnceCell<Accounts>,
    /// These two bound the calls at once that each hold much memory.
    pub listings: Semaphore,
    pub inputs: Semaphore,
    /// Its deadline may have moved.
    pub rescheduled: Notify,
    /// How many requests are under way, and when the last one ended.
    usage: Mutex<(usize, Instant)>,
    is_over: watch::Sender<bool>,
}

/// While one exists, its sandbox is not idle.
pub struct InUse(pub Arc<Live>);

impl Live {
    pub fn new(guest: Guest) -> Arc<Self> {
        let (processes, watchers, accounts, rescheduled, is_over) = Default::default();
        let usage = Mutex::new((0, Instant::now()));
        let (listings, inputs) = (Semaphore::new(2), Semaphore::new(8));
        Arc::new(Self {
            guest,
            processes,
            watchers,
            samples: Samples::default(),
            accounts,
            listings,
            inputs,
            rescheduled,
            usage,
            is_over,
        })
    }

    pub fn oversight(&self) -> &Arc<Oversight> {
        self.guest.oversight.as_ref().expect("a sandbox's guest has it")
    }

    pub fn enter(self: &Arc<Self>) -> InUse {
        lock(&self.usage).0 += 1;
        InUse(self.clone())
    }

    pub fn idle_since(&self) -> Instant {
        let (users, last_use) = *lock(&self.usage);
        if users == 0 { last_use } else { Instant::now() }
    }

    /// It has been paused or killed.
    pub fn end(&self) {
        self.is_over.send_replace(true);
    }

    pub async fn ended(&self) {
        let _ = self.is_over.subscribe().wait_for(|is_over| *is_over).await;
    }

    /// An error that comes of the guest's end is no fault of the host's.
    pub fn problem(&self, error: anyhow::Error) -> Problem {
        if *self.is_over.borrow() || self.guest.ending.has_come() {
            Problem::gone()
        } else {
            error.into()
        }
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut usage = lock(&self.0.usage);
        *usage = (usage.0 - 1, Instant::now());
    }
}

impl std::ops::Deref for InUse {
    type Target = Arc<Live>;

    fn deref(&self) -> &Arc<Live> {
        &self.0
    }
}
