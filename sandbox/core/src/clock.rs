//! Waiting for a time that may not be set.

use std::future::pending;

use tokio::time::{Instant, sleep_until};

pub async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}
