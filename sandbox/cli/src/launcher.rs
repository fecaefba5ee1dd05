//! Starts sandboxes on the chosen host, and looks into it when one does not start.

use std::cell::Cell;

use anyhow::{Error, Result, anyhow};
use bellglass_machine::{SandboxConfig, jail};
use bellglass_sandbox::Sandbox;
use bellglass_setup::{Artifact, Installation, is_intact};

use crate::grants::show_denials;
use crate::host::{Host, HostChoice};
use crate::stdio;

/// Starts sandboxes for the commands that need no daemon.
pub struct Launcher<'a> {
    installation: &'a Installation,
    emulated: bool,
    /// Why the host is emulated, until that has been said.
    reason: Cell<Option<String>>,
}

impl<'a> Launcher<'a> {
    /// Builds what has never been built, as long as that needs nothing installed.
    pub async fn prepare(installation: &'a Installation, choice: HostChoice) -> Result<Self> {
        let reason = match choice.resolve(installation).await? {
            Host::Native => None,
            Host::Emulated { because } => Some(because),
        };
        let emulated = reason.is_some();
        bellglass_setup::build_missing(&installation.cache, needed(emulated), emulated)?;
        Ok(Self { installation, emulated, reason: Cell::new(reason) })
    }

    /// Starts a sandbox. The config is consumed, so that the template's generation is let go once
    /// the sandbox runs.
    pub async fn start(&self, config: SandboxConfig) -> Result<Sandbox> {
        if let Some(reason) = self.reason.take() {
            stdio::report(format_args!(
                "using an emulated host, slow and no security boundary ({reason})"
            ));
        }
        let config = SandboxConfig { emulated: self.emulated, ..config };
        let started = Sandbox::start(self.installation, &config).await;
        let sandbox = started.map_err(|error| self.diagnose(&config, error))?;
        tokio::spawn(show_denials(sandbox.context().denials()));
        Ok(sandbox)
    }

    /// Looks for a cause that the user can mend. It is too slow to do beforehand.
    fn diagnose(&self, config: &SandboxConfig, error: Error) -> Error {
        let cache = &self.installation.cache;
        let is_damaged = |built: &Artifact| !is_intact(cache, *built);
        if let Some(artifact) =
            needed(self.emulated).into_iter().chain(config.template.artifact()).find(is_damaged)
        {
            let path = cache.path(artifact);
            return error
                .context(format!("{} is damaged (`bellglass setup` mends it)", path.display()));
        }
        let program = if self.emulated { "the emulator" } else { "the VMM" };
        match config.jailed.then(|| jail::check(self.installation)) {
            Some(Err(refusal)) => anyhow!(
                "this host does not let {program} be jailed: {refusal:#}\n\
                 Mend that, or pass --no-jail to run with one layer of defence fewer."
            ),
            _ => error,
        }
    }
}

/// Returns the artifacts that must be built. The quick ones come first, so that their failures do
/// too.
pub fn needed(emulated: bool) -> Vec<Artifact> {
    emulated.then_some(Artifact::StockKernel).into_iter().chain(Artifact::SANDBOX).collect()
}
