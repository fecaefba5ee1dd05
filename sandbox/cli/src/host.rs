//! Defines the `--host` option, and decides whether guests run on this machine's KVM or on an
//! emulated host.

use anyhow::{Result, bail};
use bellglass_machine::host::{Kvm, probe};
use bellglass_setup::Installation;
use clap::ValueEnum;

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum HostChoice {
    /// This machine's, or an emulated one's if this machine has none that can boot Linux
    #[default]
    Auto,
    /// This machine's
    Native,
    /// An emulated machine's: slow, and no security boundary
    Emulated,
}

/// The kind of host that runs the guests, once the user's choice is resolved.
pub enum Host {
    Native,
    Emulated { because: String },
}

impl HostChoice {
    /// Decides which kind of host runs the guests.
    pub async fn resolve(self, installation: &Installation) -> Result<Host> {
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
