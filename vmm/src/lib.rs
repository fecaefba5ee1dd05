//! The bellglass virtual machine monitor.

use std::process::ExitCode;

pub fn main() -> ExitCode {
    ExitCode::FAILURE
}
