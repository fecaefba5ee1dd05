//! The limits that all of a sandbox's HTTP/2 connections share, which bound their use of memory.

use std::sync::Arc;

use tokio::sync::Semaphore;

pub const STREAMS_PER_SANDBOX: usize = 512;

const WIDE_CONNECTIONS: usize = 8;

/// What all of a sandbox's HTTP/2 connections share.
pub struct Budget {
    pub streams: Arc<Semaphore>,
    pub wide_windows: Semaphore,
}

impl Default for Budget {
    fn default() -> Self {
        let streams = Arc::new(Semaphore::new(STREAMS_PER_SANDBOX));
        Self { streams, wide_windows: Semaphore::new(WIDE_CONNECTIONS) }
    }
}
