//! What must be done while there is still one thread.

#![allow(unsafe_code, reason = "C library calls that have no safe wrapper")]

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;

use rustix::process::{Resource, getrlimit};

/// Enough for every vsock connection.
const DESCRIPTORS: u64 = 2048;

/// Otherwise a disk could be opened in the place of a closed one, and receive the console.
pub fn fill_standard_streams() {
    for stream in 0..=2 {
        // SAFETY: F_GETFD takes any number, and changes nothing.
        if unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0 {
            // A jail may have no /dev/null, but a folder is as good at taking nothing.
            let filler = File::options().read(true).write(true).open("/dev/null");
            let _kept = filler
                .or_else(|_| File::open("/"))
                .map_or_else(|_| std::process::abort(), File::into_raw_fd);
        }
    }
}

pub fn prepare() {
    // Growing the table later, when threads share it, waits out an RCU grace period each time.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(DESCRIPTORS).min(DESCRIPTORS);
    let highest = i32::try_from(limit).expect("at most DESCRIPTORS") - 1;
    drop(rustix::io::fcntl_dupfd_cloexec(rustix::stdio::stderr(), highest));

    // An arena for each thread costs memory, and system calls that the filters would have to allow.
    // SAFETY: mallopt takes any values, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// The seconds that local time is ahead of UTC. Read once, as the C library takes locks and opens
/// files to find out.
pub fn utc_offset() -> i64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime).tv_sec;
    let mut local = MaybeUninit::<libc::tm>::uninit();
    // SAFETY: both pointers are valid. The result is null or points at `local`, now filled in.
    unsafe { libc::localtime_r(&now, local.as_mut_ptr()).as_ref() }
        .map_or(0, |local| local.tm_gmtoff)
}
