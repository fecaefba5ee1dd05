//! The rate of this machine's time-stamp counter, which QEMU's software CPU passes through.
//!
//! Left to calibrate that against an emulated timer, Linux is misled whenever QEMU is descheduled.
//! On a busy machine its clock then runs up to ten times too fast, and so do its guests' clocks.
#![allow(unsafe_code, reason = "the counter is read by an intrinsic")]

use std::thread;
use std::time::{Duration, Instant};

/// Returns the counter's rate, in kHz.
pub fn khz() -> u128 {
    let (start, first) = sample();
    thread::sleep(Duration::from_millis(5));
    let (end, last) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// The time and the count at one moment: of several tries, the one that was least interrupted.
fn sample() -> (Instant, u64) {
    let tries = [(); 8].map(|()| {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has `rdtsc`, which touches no memory.
        let count = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, count)
    });
    let (_, time, count) = tries.into_iter().min().expect("there are several tries");
    (time, count)
}
