//! Streams audit logs to an OTLP endpoint.

use anyhow::Result;
use bellglass_audit::SandboxId;

use crate::Home;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {}

pub struct Otlp;

impl Otlp {
    pub fn new(_options: &Options, _home: &Home) -> Result<Self> {
        Ok(Self)
    }

    /// A sandbox has started, or was resumed or adopted, with this log.
    pub fn follow(&self, _log: SandboxId) {}

    /// The daemon is about to exit.
    pub async fn flush(&self) {}
}
