//! `bellglass run`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use bellglass_protocol::{Exec, Failure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::value_parser;

use super::relay::relay;
use super::setup::{build_missing, needed};
use super::signals::Signals;
use super::{Host, HostChoice, stdio, terminal};
use crate::execution::Execution;
use crate::host::{EmulatedHost, Emulator, tunnel};
use crate::installation::CLI;
use crate::setup::is_intact;
use crate::{Installation, Sandbox, SandboxConfig, Template, jail};

/// The guest kernel and the agent take about 32 MiB of it.
const MIN_MEMORY_MIB: u32 = 48;
const MAX_MEMORY_MIB: u32 = 1 << 20;

/// What the emulated host needs for itself: its kernel, our files, and room to cache its disk.
const EMULATED_HOST_MIB: u32 = 512;

type Variable = (Vec<u8>, Vec<u8>);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    shape: Shape,
    /// Kill the command and all that it started after this long, and exit with 124
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
    /// Set a variable; NAME alone passes on its value here. No others are passed
    #[arg(short, long, value_name = "NAME=VALUE")]
    #[arg(value_parser = OsStringValueParser::new().try_map(|text| parse_variable(&text)))]
    env: Vec<Variable>,
    /// Run the command on a terminal
    #[arg(short, long)]
    tty: bool,
    /// Run as this user of the guest's, by name or number [default: root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Start in this folder of the guest's [default: /]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<OsString>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Shape {
    /// The image that the guest's root starts as
    #[arg(long, value_enum, default_value_t, value_name = "NAME")]
    template: Template,
    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = SandboxConfig::default().cpus)]
    #[arg(value_parser = value_parser!(u8).range(1..=32))]
    cpus: u8,
    /// The guest's memory
    #[arg(long, value_name = "MiB", default_value_t = SandboxConfig::default().memory_mib)]
    #[arg(value_parser = parse_memory)]
    memory: u32,
    /// Boot the guest instead of restoring the template's snapshot, as the emulated host always does
    #[arg(long)]
    cold: bool,
    /// Run the VMM without the jailer, where the host forbids it. That gives up a layer of defence
    #[arg(long)]
    no_jail: bool,
}

impl Shape {
    fn config(&self) -> SandboxConfig {
        let Self { template, cpus, memory, cold, no_jail } = *self;
        SandboxConfig { template, cpus, memory_mib: memory, cold, jailed: !no_jail }
    }

    fn tunnel_command(&self) -> Exec {
        let Self { template, cpus, memory, no_jail, .. } = self;
        let words = [
            CLI.to_owned(),
            "tunnel".to_owned(),
            format!("--template={template}"),
            format!("--cpus={cpus}"),
            format!("--memory={memory}"),
            // The emulated host keeps nothing, so a snapshot would be taken to be used once.
            "--cold".to_owned(),
        ];
        Exec::new(words.into_iter().chain(no_jail.then(|| "--no-jail".to_owned())))
    }
}

/// Whatever must be stopped when the command has ended.
#[derive(Default)]
struct Machines {
    sandbox: Option<Sandbox>,
    emulator: Option<Emulator>,
}

pub async fn run(
    installation: &Installation,
    choice: HostChoice,
    arguments: Arguments,
) -> Result<u8> {
    // Until signals are taken over below, they end this process and its children with it.
    let host = choice.resolve(installation).await?;
    let emulated = matches!(host, Host::Emulated { .. });
    build_missing(installation, emulated)?;

    let mut signals = Signals::take_over()?;
    let mut machines = Machines::default();
    let status = async {
        let execution = tokio::select! {
            started = start(installation, host, &arguments, &mut machines) => {
                let jailed_here = !emulated && !arguments.shape.no_jail;
                started.map_err(|error| diagnose(installation, emulated, jailed_here, error))?
            }
            signal = signals.next_fatal() => return Ok(signal.status()),
        };
        relay(execution, &mut signals, arguments.tty).await
    }
    .await;

    if let Some(sandbox) = machines.sandbox {
        sandbox.stop().await;
    }
    if let Some(emulator) = machines.emulator {
        emulator.stop().await;
    }
    status
}

async fn start(
    installation: &Installation,
    host: Host,
    arguments: &Arguments,
    machines: &mut Machines,
) -> Result<Execution> {
    let Arguments { shape, .. } = arguments;
    let Host::Emulated { because } = host else {
        let sandbox = Sandbox::start(installation, &shape.config()).await?;
        return machines.sandbox.insert(sandbox).exec(arguments.exec()).await;
    };
    stdio::report(format_args!(
        "using an emulated host, slow and no security boundary ({because})"
    ));
    let emulated = EmulatedHost {
        // Its page tables and page descriptors grow with the guest.
        memory_mib: shape.memory + shape.memory / 16 + EMULATED_HOST_MIB,
        ..EmulatedHost::default()
    };
    let (emulator, far_end) = emulated.run(installation, shape.tunnel_command()).await?;
    machines.emulator = Some(emulator);
    tunnel::exec(far_end, arguments.exec()).await
}

/// Looks for a cause of a failed start that the user can mend. It is too slow to do beforehand.
fn diagnose(installation: &Installation, emulated: bool, jailed_here: bool, error: Error) -> Error {
    let Installation { cache, .. } = installation;
    if error.is::<Failure>() {
        return error;
    }
    if let Some(artifact) = needed(emulated).into_iter().find(|built| !is_intact(cache, *built)) {
        let path = cache.path(artifact);
        return error
            .context(format!("{} is damaged (`bellglass setup` mends it)", path.display()));
    }
    match jailed_here.then(|| jail::check(installation)) {
        Some(Err(refusal)) => anyhow!(
            "this host does not let the VMM be jailed: {refusal:#}\n\
             Mend that, or pass --no-jail to run with one layer of defence fewer."
        ),
        _ => error,
    }
}

pub async fn tunnel(installation: &Installation, shape: Shape) -> Result<u8> {
    let sandbox = Sandbox::start(installation, &shape.config()).await?;
    Err(tunnel::serve(&sandbox).await?)
}

impl Arguments {
    fn exec(&self) -> Exec {
        // Of this process's variables, a terminal needs one. `--env` comes later and so wins.
        let term = env::var_os("TERM").filter(|_| self.tty);
        let term = term.map(|value| (b"TERM".to_vec(), value.into_vec()));
        Exec {
            argv: self.command.iter().map(|word| word.as_bytes().to_vec()).collect(),
            env: term.into_iter().chain(self.env.iter().cloned()).collect(),
            dir: self.workdir.clone().map(OsString::into_vec),
            user: self.user.clone(),
            terminal: self.tty.then(terminal::size),
            time_limit: self.timeout,
        }
    }
}

fn parse_seconds(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .filter(|limit| !limit.is_zero())
        .ok_or_else(|| anyhow!("give a number of seconds above 0"))
}

fn parse_memory(text: &str) -> Result<u32> {
    let mib = text.parse().ok().filter(|mib| (MIN_MEMORY_MIB..=MAX_MEMORY_MIB).contains(mib));
    mib.ok_or_else(|| {
        anyhow!("a guest needs from {MIN_MEMORY_MIB} to {MAX_MEMORY_MIB} MiB of memory")
    })
}

fn parse_variable(text: &OsStr) -> Result<Variable> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    match (parts.next().unwrap_or_default(), parts.next()) {
        ([], _) => Err(anyhow!("the variable has no name")),
        (name, Some(value)) => Ok((name.to_vec(), value.to_vec())),
        (name, None) => env::var_os(text)
            .map(|value| (name.to_vec(), value.into_vec()))
            .ok_or_else(|| anyhow!("it has no value, and is not set here; write NAME=VALUE")),
    }
}
