//! `bellglass setup`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::{Host, HostChoice};
use crate::Installation;
use crate::setup::{self, Artifact, Packages, Sources, Tool};

#[derive(clap::Args)]
pub struct Arguments {
    /// Install missing system packages without asking
    #[arg(short, long)]
    yes: bool,
    /// Build the guest kernel from this Linux 6.12 tarball, not from Debian's source package
    #[arg(long, value_name = "TARBALL")]
    kernel_source: Option<PathBuf>,
    /// Take the emulated host's kernel from these Debian packages, and download none: its
    /// linux-image, its two linux-headers and its linux-kbuild
    #[arg(long, value_name = "DEB", num_args = 1..)]
    host_kernel_packages: Vec<PathBuf>,
    /// Also build this built-in template now, and not at its first use
    #[arg(long, value_name = "NAME", value_parser = ["minimal", "base"])]
    template: Option<String>,
}

pub async fn setup(
    installation: &Installation,
    choice: HostChoice,
    arguments: Arguments,
) -> Result<u8> {
    let Arguments { yes, kernel_source, host_kernel_packages, template } = arguments;
    let sources = Sources { kernel: kernel_source, host_kernel: host_kernel_packages }.checked()?;
    let host = choice.resolve(installation).await?;
    let emulated = matches!(host, Host::Emulated { .. }) || !sources.host_kernel.is_empty();

    let cache = &installation.cache;
    let mut stale = needed(emulated);
    if template.as_deref() == Some(Artifact::BaseTemplate.name())
        || cache.has(Artifact::BaseTemplate)
    {
        stale.push(Artifact::BaseTemplate);
    }
    stale.retain(|artifact| !setup::is_current(cache, *artifact, &sources));
    let packages = lacking(&stale, &sources, emulated);
    if !packages.is_empty() {
        ensure!(Packages::can_install(), packages.advice());
        if !yes {
            confirm(&packages)?;
        }
        packages.install()?;
    }
    for artifact in stale {
        setup::build(cache, artifact, &sources)?;
    }
    eprintln!("Ready. Try: bellglass run -- uname -a");
    Ok(0)
}

/// The quick ones come first, so that their failures do too.
pub fn needed(emulated: bool) -> Vec<Artifact> {
    emulated.then_some(Artifact::StockKernel).into_iter().chain(Artifact::SANDBOX).collect()
}

fn lacking(artifacts: &[Artifact], sources: &Sources, emulated: bool) -> Packages {
    let tools = artifacts.iter().flat_map(|artifact| artifact.tools(sources));
    Packages::lacking(tools.chain(emulated.then_some(Tool::QEMU)))
}

fn confirm(packages: &Packages) -> Result<()> {
    let line = packages.command_line();
    ensure!(
        io::stdin().is_terminal(),
        "system packages are missing, and there is no terminal to ask on: \
         pass --yes, or first run `{line}`"
    );
    eprint!("System packages are missing. This installs them:\n  {line}\nRun it? [y/N] ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "nothing was installed");
    Ok(())
}
