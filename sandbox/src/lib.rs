//! Runs untrusted commands in bellglass microVMs.

use std::process::ExitCode;

pub fn main() -> ExitCode {
    ExitCode::FAILURE
}
