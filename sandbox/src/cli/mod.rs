//! The `bellglass` command.

mod audit;
mod client;
mod completions;
mod doctor;
mod grants;
mod launcher;
mod policy;
mod project;
mod relay;
mod run;
mod serve;
mod setup;
mod shape;
mod signals;
mod stdio;
mod template;
mod terminal;
mod transfers;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use bellglass_protocol::Failure;
use clap::{Parser, Subcommand, ValueEnum};

use crate::Installation;
use crate::host::{Kvm, probe, remote};
use crate::oversight::custody;

/// The status for bellglass's own failures, which a command is unlikely to exit with.
const FAILED: u8 = 125;

/// Runs untrusted code in microVMs
#[derive(Parser)]
#[command(name = "bellglass", version)]
struct Arguments {
    /// Whose KVM runs the sandboxes
    #[arg(long, global = true, value_enum, default_value_t, env = "BELLGLASS_HOST")]
    host: HostChoice,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one command in a fresh sandbox
    Run(Box<run::Arguments>),
    /// Serve sandboxes to E2B's SDKs. BELLGLASS_API_KEY sets a first key
    Serve(serve::Arguments),
    /// Print the exports that point an E2B SDK, and the commands below, at the daemon
    Env(project::EnvArguments),
    #[command(flatten)]
    Client(client::Command),
    /// Manage the daemon's tenants and their keys
    #[command(subcommand)]
    Project(project::Command),
    /// Build, list and remove what sandboxes start from
    #[command(subcommand)]
    Template(template::Command),
    /// Read, verify and export the record of what sandboxes did
    #[command(subcommand)]
    Audit(audit::Command),
    /// Explain a policy's decisions, and suggest rules from a run's denials
    #[command(subcommand)]
    Policy(policy::Command),
    /// Get or build what is missing
    Setup(setup::Arguments),
    /// Show what this host can do, and the fix for each thing it can't
    Doctor(doctor::Arguments),
    #[command(flatten)]
    Completions(completions::Command),
    /// The part of a sandbox that runs on the emulated host
    #[command(hide = true)]
    Tunnel,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
enum HostChoice {
    /// This machine's, or an emulated one's if this machine has none that can boot Linux
    #[default]
    Auto,
    /// This machine's
    Native,
    /// An emulated machine's: slow, and no security boundary
    Emulated,
}

enum Host {
    Native,
    Emulated { because: String },
}

impl HostChoice {
    async fn resolve(self, installation: &Installation) -> Result<Host> {
        if self == Self::Emulated {
            return Ok(Host::Emulated { because: "as asked".to_owned() });
        }
        match probe(installation).await? {
            Kvm::Works => Ok(Host::Native),
            Kvm::Unusable { reason, .. } if self == Self::Auto => {
                Ok(Host::Emulated { because: reason })
            }
            Kvm::Unusable { reason, fix } => bail!("{reason}: {fix}; or use --host emulated"),
        }
    }
}

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { FAILED } else { 0 });
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|rt| rt.block_on(dispatch(arguments)));
    ExitCode::from(outcome.unwrap_or_else(|error| {
        stdio::report(format_args!("{error:#}"));
        error.downcast_ref().map_or(FAILED, Failure::status)
    }))
}

/// Prints a line. A reader that has gone is no error.
fn print(text: &str) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

async fn dispatch(Arguments { host, command }: Arguments) -> Result<u8> {
    // Logs and policies can be read where nothing is installed.
    let installation = Installation::from_env;
    match command {
        Command::Run(arguments) => {
            let installation = installation()?;
            let run = run::run(&installation, host, *arguments);
            custody::revoking_meanwhile(&installation.home, run).await
        }
        Command::Template(command) => template::template(&installation()?, host, command).await,
        Command::Setup(arguments) => setup::setup(&installation()?, host, arguments).await,
        Command::Doctor(arguments) => doctor::doctor(&installation()?, host, arguments).await,
        Command::Serve(arguments) => serve::serve(installation()?, host, arguments).await,
        Command::Env(arguments) => project::env(arguments),
        Command::Client(command) => client::run(command).await,
        Command::Project(command) => project::project(command),
        Command::Audit(command) => audit::audit(command),
        Command::Policy(command) => policy::policy(command).await,
        Command::Completions(command) => completions::completions(command),
        Command::Tunnel => Err(remote::serve(&installation()?).await?),
    }
}
