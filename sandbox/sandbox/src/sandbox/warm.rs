//! A guest that was started ahead of need. It has no owner, policy or log yet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellglass_agent_client::guest_events::Feed;
use bellglass_machine::{MicroVm, SandboxSpec, VmBackend};
use bellglass_policy::{Audit, Policy};
use bellglass_setup::Installation;

use super::{LaunchContext, Sandbox};
use crate::origin::Origin;
use crate::service::ServiceSnapshot;
use crate::supervisor::Network;

/// A guest that has waited for longer than this has its clock set again, since the host's may have been
/// corrected meanwhile.
const CLOCK_LIFE: Duration = Duration::from_secs(60);

/// A guest that waits in a pool, with every connection open that its first command needs. Dropping it
/// ends the guest.
pub struct WarmVm {
    vm: Box<dyn MicroVm>,
    launch: LaunchContext,
    links: (Network, Feed),
    /// When its clock was set, unless its vCPUs are stopped.
    running_since: Option<Instant>,
}

impl WarmVm {
    /// Starts a guest. Its vCPUs are stopped if it has a service, or an image whose shell could have
    /// left a process behind, since nothing may run off the record. Any other has only its agent.
    pub async fn start(
        installation: &Installation,
        backend: &Arc<dyn VmBackend>,
        spec: &SandboxSpec,
    ) -> Result<Self> {
        let launch = LaunchContext::new(installation, backend, spec);
        let runner = ServiceSnapshot::new(installation, backend, spec);
        let vm = backend.start(installation, spec, &runner).await?;
        let feed = Feed::open(vm.agent(), &Audit::default(), None).await?;
        vm.agent().connect_ahead().await?;
        let links = (Network::connect(installation, vm.nic_connector()).await?, feed);
        let mut running_since = Some(Instant::now());
        if spec.template.settings.service.is_some() || spec.template.artifact().is_none() {
            vm.pause_vcpus().await?;
            running_since = None;
        }
        Ok(Self { vm, launch, links, running_since })
    }

    /// Says whether its VMM has ended.
    pub fn has_exited(&self) -> bool {
        self.vm.agent().exit_watch.has_exited()
    }

    /// Makes the guest a sandbox under `policy`. It goes on record before it runs anything.
    pub async fn claim(self, policy: Arc<Policy>) -> Result<Sandbox> {
        let Self { vm, launch, links, running_since } = self;
        let supervisor = launch.supervisor(policy, Origin::Template { cold: false, copy: None })?;
        let is_ready = running_since.is_some_and(|since| since.elapsed() < CLOCK_LIFE);
        let woken = if is_ready { Ok(()) } else { vm.wake().await };
        Sandbox::attach_over(supervisor, woken.map(|()| vm), launch, Some(links)).await
    }

    /// Ends the guest, and waits until it has gone.
    pub async fn stop(self) {
        self.vm.stop().await;
    }
}
