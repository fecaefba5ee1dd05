//! The secret and the locking helper that all parts of a stress test use.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The value of the policy's secret.
pub const CANARY: &str = "canary-5f1e7c0d9b3a4e26";

/// Locks `mutex` even if it is poisoned, since a client's panic is reported by itself.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
