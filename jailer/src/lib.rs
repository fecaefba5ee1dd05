//! Runs a VMM in a jail, with the flags and layout of Firecracker's jailer.
//!
//! The operator's paths are trusted and may hold links. Everything from `<base>/<name>` down is
//! not: it is reached only through [`dir::Dir`], by descriptor, one checked name at a time.

mod args;
mod cgroup;
mod cgroup_options;
mod confine;
mod detach;
mod dir;
mod error;
mod launch;
mod name;
mod namespace;
mod root;
mod sys;

use std::env;
use std::path::Path;
use std::process::ExitCode;

use crate::args::{Action, Config};
use crate::error::{Context, Result};
use crate::launch::{Launch, StartTime};

/// The release of Firecracker's jailer whose interface this one has.
const COMPATIBLE_VERSION: &str = "1.13.0";

/// Runs the jailer with the process's arguments. On success it usually becomes the VMM and never
/// returns.
pub fn main() -> ExitCode {
    let start = StartTime::now();
    abort_at_panic();
    let mut args = env::args_os();
    let program = args.next().unwrap_or_default();
    let result = args::parse(args).and_then(|action| match action {
        Action::Jail(config) => jail(&config, start),
        Action::Help => {
            print!("{}", args::HELP);
            Ok(())
        }
        Action::Version => {
            if Path::new(&program).ends_with("jailer") {
                println!("Jailer v{COMPATIBLE_VERSION}");
            }
            println!("bellglass-jailer {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("bellglass-jailer: {error}");
    ExitCode::FAILURE
}

/// Builds the jail and executes the VMM in it. Returns only on failure, or in the parent of a VMM
/// that was forked.
fn jail(config: &Config, start: StartTime) -> Result<()> {
    sys::close_inherited_descriptors(&config.options.kept_descriptors)
        .context("cannot close inherited descriptors")?;
    if config.options.detach {
        detach::detach().context(
            "--detach needs a writable file as stdin, and must not lead a process group",
        )?;
    }
    let launch = Launch::prepare(config, start)?;
    cgroup::join(config)?;
    namespace::enter(config)?;
    let root = root::build(config)?;
    root::pivot_into(&root)?;
    launch.run(&root)
}

/// Makes a panic end the process at once. Nothing may unwind through a half-built jail.
fn abort_at_panic() {
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));
}
