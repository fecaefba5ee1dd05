//! PID 1 of a bellglass guest.

use std::process::ExitCode;

pub fn main() -> ExitCode {
    ExitCode::FAILURE
}
