//! Small helpers that the rest of the crate shares.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex` even if it is poisoned, since nothing here is left half-changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns random bytes from the kernel.
pub fn random<const LEN: usize>() -> [u8; LEN] {
    bellglass_audit::random().expect("Linux has had getrandom since 3.17")
}
