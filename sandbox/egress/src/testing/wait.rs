//! Waits for events in tests, and moves the clock on.

use std::time::Duration;

use tokio::time::{self, sleep, timeout};

/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(20);

pub async fn soon<T>(step: impl IntoFuture<Output = T>) -> T {
    timeout(PATIENCE, step).await.expect("it never happened")
}

pub async fn until<T>(mut found: impl FnMut() -> Option<T>) -> T {
    soon(async {
        loop {
            match found() {
                Some(found) => return found,
                None => sleep(Duration::from_millis(5)).await,
            }
        }
    })
    .await
}

/// Moves the clock on. It runs in between, since a paused one would time out each real socket.
pub async fn skip(seconds: u64) {
    // A task that has just been spawned sets its timers.
    tokio::task::yield_now().await;
    time::pause();
    time::advance(Duration::from_secs(seconds)).await;
    time::resume();
    // Whatever has fallen due goes first.
    sleep(Duration::from_millis(2)).await;
}
