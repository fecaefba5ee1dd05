//! The daemon's threads, and what a panic on each of them does.
//!
//! A panic in a task or a build ends only that, and a sandbox's owner survives it. A panic on any
//! other thread aborts the process. Unwinding the main thread would drop every sandbox and so
//! destroy it, whereas after an abort the next daemon adopts them.

use std::{io, panic, process, thread};

use tokio::runtime::{Builder, Runtime};

/// The name of the runtime's threads. Those of the store and build threads start with it too.
const THREAD_NAME: &str = "daemon";

/// Makes the runtime that the daemon runs on, with a worker for each core, and sets the panic hook.
pub fn runtime() -> io::Result<Runtime> {
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if thread::current().name().is_some_and(|name| name.starts_with(THREAD_NAME)) {
            tracing::error!(event = "error", error = %panic);
        } else {
            print_panic(panic);
            process::abort();
        }
    }));
    Builder::new_multi_thread().thread_name(THREAD_NAME).enable_all().build()
}
