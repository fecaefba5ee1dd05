//! The end of the process. All of this is safe in a signal handler.

use std::fmt::{Display, Write};

use super::terminal;
use crate::report::logger::{self, Line};
use crate::report::metrics;

/// Firecracker's exit codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Success = 0,
    Failure = 1,
    Bug = 2,
    ForbiddenSystemCall = 148,
    BusError = 149,
    SegmentationFault = 150,
    FileSizeLimit = 151,
    BadConfiguration = 152,
    BadArguments = 153,
    CpuTimeLimit = 154,
    Hangup = 156,
    IllegalInstruction = 157,
}

/// Says why the process fails: on standard error, and in the log if that goes elsewhere.
pub fn explain(cause: impl Display) {
    let mut line = Line::default();
    let _ = write!(line, "bellglass-vmm: {cause}");
    let _ = rustix::io::write(rustix::stdio::stderr(), line.finish());
    if logger::has_own_file() {
        log::error!("{cause}");
    }
}

pub fn tidy_up() {
    metrics::flush();
    terminal::give_back();
}

/// Runs no destructor: the kernel takes a VM apart faster than we could.
pub fn now(code: Code) -> ! {
    tidy_up();
    super::signals::exit_at_once(code as i32)
}
