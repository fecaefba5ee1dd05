//! Where sandboxes run: on this machine's KVM, or on an emulated machine's.

mod emulated;
mod probe;
pub(crate) mod remote;
mod tsc;
mod tunnel;

use anyhow::Result;
use bellglass_audit::EndReason;

pub use self::emulated::{Drive, EmulatedHost, Emulator, INSIDE};
pub use self::probe::{Kvm, probe};
pub use self::remote::RemoteSandbox;
use crate::Sandbox;
use crate::guest::Guest;
use crate::limits::Limit;
use crate::oversight::Oversight;

/// A [`Sandbox`], here or on an emulated host of its own.
pub enum Hosted {
    Native(Box<Sandbox>),
    Emulated(Box<RemoteSandbox>),
}

impl Hosted {
    pub fn guest(&self) -> &Guest {
        match self {
            Self::Native(sandbox) => sandbox.guest(),
            Self::Emulated(sandbox) => sandbox.guest(),
        }
    }

    /// As [`Sandbox::limits_reached`].
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        match self {
            Self::Native(sandbox) => sandbox.limits_reached().await,
            Self::Emulated(sandbox) => sandbox.limits_reached().await,
        }
    }

    pub async fn stop(self) {
        match self {
            Self::Native(sandbox) => sandbox.stop().await,
            Self::Emulated(sandbox) => drop(sandbox.end(EndReason::Stopped).await),
        }
    }

    /// As [`Sandbox::end`].
    pub(crate) async fn end(self, reason: EndReason) -> Result<()> {
        match self {
            Self::Native(sandbox) => sandbox.end(reason).await,
            Self::Emulated(sandbox) => sandbox.end(reason).await,
        }
    }

    pub(crate) fn oversight(&self) -> &Oversight {
        match self {
            Self::Native(sandbox) => sandbox.overseer.oversight(),
            Self::Emulated(sandbox) => sandbox.overseer.oversight(),
        }
    }
}
