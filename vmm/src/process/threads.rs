//! Starts threads, each behind the seccomp filter of its role.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex};
use std::thread::{self, JoinHandle};

use super::exit::{self, Code};
use super::seccomp;
use crate::bus::lock;
use crate::report::logger;

const STACK_SIZE: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Main,
    Api,
    Vcpu,
    Disk,
}

static FILTERING: AtomicBool = AtomicBool::new(false);
/// Threads that have been started but are not yet behind their filter.
static UNCONFINED: Mutex<usize> = Mutex::new(0);
static CONFINED: Condvar = Condvar::new();

pub fn enable_filters() {
    FILTERING.store(true, Ordering::SeqCst);
}

pub fn spawn(
    name: String,
    role: Role,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    let mut unconfined = lock(&UNCONFINED);
    let handle =
        thread::Builder::new().name(name.clone()).stack_size(STACK_SIZE).spawn(move || {
            logger::name_this_thread(name);
            confine(role);
            *lock(&UNCONFINED) -= 1;
            CONFINED.notify_all();
            work();
        })?;
    *unconfined += 1;
    Ok(handle)
}

/// Confines the main thread, which can start no other afterwards, and waits for the rest.
pub fn confine_all() {
    confine(Role::Main);
    drop(CONFINED.wait_while(lock(&UNCONFINED), |count| *count > 0));
}

fn confine(role: Role) {
    if FILTERING.load(Ordering::SeqCst)
        && let Err(error) = seccomp::install(role)
    {
        exit::explain(format_args!(
            "cannot install a seccomp filter: {error}; --no-seccomp runs without"
        ));
        exit::now(Code::Failure);
    }
}
