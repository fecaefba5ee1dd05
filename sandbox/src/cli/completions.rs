//! `bellglass completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::{Shell, generate};

use super::{Arguments, print};

// Deferred, so that no other command waits for these arguments to be built.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Print a shell's script for completing these commands
    Completions { shell: Shell },
}

pub fn completions(Command::Completions { shell }: Command) -> Result<u8> {
    let mut script = Vec::new();
    generate(shell, &mut Arguments::command(), "bellglass", &mut script);
    print(String::from_utf8(script)?.trim_end()).map(|()| 0)
}
