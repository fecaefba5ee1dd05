//! Ends a running sandbox at its timeout, its idle limit or its maximum, and clears up after one that died.

use std::sync::Arc;

use tokio::time::{Instant, sleep_until};

use super::entry::Entry;
use super::fleet::Fleet;
use super::live::Live;
use super::lock;

pub async fn enforce(fleet: Arc<Fleet>, entry: Arc<Entry>, live: Arc<Live>) {
    let (cause, mut life) = loop {
        let at = next(&fleet, &entry, &live).0;
        tokio::select! {
            biased;
            () = live.ended() => return,
            _ = live.guest.ending.wait() => {}
            () = live.rescheduled.notified() => continue,
            () = sleep_until(at) => {}
        }
        // A client's pause, kill or new timeout may come first.
        let life = entry.life.lock().await;
        match next(&fleet, &entry, &live) {
            _ if !entry.live().is_some_and(|now| Arc::ptr_eq(&now, &live)) => return,
            _ if live.guest.ending.has_come() => break ("guest ended", life),
            (at, cause) if at <= Instant::now() => break (cause, life),
            _ => {}
        }
    };
    let pauses = matches!(cause, "timeout" | "idle") && lock(&entry.facts).pauses_at_deadline;
    // One that cannot be paused must not run on for ever.
    if !pauses || fleet.put_to_rest(&entry, &mut life, cause).await.is_err() {
        drop(fleet.remove(&entry, &mut life, cause).await);
    }
}

fn next(fleet: &Fleet, entry: &Entry, live: &Live) -> (Instant, &'static str) {
    let (facts, options) = (lock(&entry.facts), &fleet.options);
    let now = Instant::now();
    let deadlines = [
        (now + options.max_lifetime.saturating_sub(facts.lifetime()), "max lifetime"),
        (now + facts.time_left(), "timeout"),
        (live.idle_since() + options.idle_limit, "idle"),
    ];
    deadlines.into_iter().min_by_key(|(at, _)| *at).expect("there are three")
}
