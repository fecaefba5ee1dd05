//! A supervised microVM: all that it does is on record, and it reaches only what it is granted.

pub(crate) mod adoption;
pub(crate) mod config;
mod fork;
pub(crate) mod restore;
pub(crate) mod saved;
pub(crate) mod warm;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use anyhow::Result;
use bellglass_agent_client::Execution;
use bellglass_agent_client::guest_events::Feed;
use bellglass_audit::{EndReason, SandboxId};
use bellglass_core::limits::Limit;
use bellglass_core::{VmSpec, in_place};
use bellglass_egress::Bindings;
use bellglass_machine::{Freezer, Killer, MicroVm, SandboxSpec, VmBackend};
use bellglass_mounts::Mount;
use bellglass_policy::Policy;
use bellglass_protocol::{Exec, Ready};
use bellglass_setup::Installation;
use bellglass_storage::snapshot::Snapshotter;

use self::config::SandboxConfig;
use crate::context::SandboxContext;
use crate::guest::Guest;
use crate::origin::Origin;
use crate::service::{self, ServiceSnapshot};
use crate::supervisor::{Network, Supervisor, SupervisorConfig};

/// One guest, with its audit log, its egress and its secrets.
///
/// Dropping it ends the guest, deletes its disk and closes its log. [`Sandbox::stop`] also waits
/// for that, and for the guest's last records.
pub struct Sandbox {
    vm: Box<dyn MicroVm>,
    guest: Guest,
    supervisor: Supervisor,
    freezer: Freezer,
    launch: LaunchContext,
    /// The addresses that the guest had for names when it started. Its log has the later ones.
    first_bindings: Bindings,
    service_log: Option<SandboxId>,
}

/// What a copy of a sandbox is started with, beside its snapshot.
#[derive(Clone)]
struct LaunchContext {
    installation: Installation,
    spec: VmSpec,
    backend: Arc<dyn VmBackend>,
}

impl LaunchContext {
    /// Returns the context of a sandbox that is about to start from `spec`.
    fn new(installation: &Installation, backend: &Arc<dyn VmBackend>, spec: &SandboxSpec) -> Self {
        let spec = in_place(|| backend.describe(installation, spec));
        Self { installation: installation.clone(), spec, backend: backend.clone() }
    }

    fn supervisor(&self, policy: Arc<Policy>, origin: Origin) -> Result<Supervisor> {
        let jailed = self.backend.profile().is_jailed;
        let config = SupervisorConfig { spec: &self.spec, policy, jailed };
        in_place(|| Supervisor::open(&self.installation.home, config, origin))
    }
}

impl Sandbox {
    /// Starts a guest, and returns once it takes commands.
    ///
    /// Unless it is to start cold, the guest is a clone of the template's snapshot. If that is
    /// missing, outdated or does not restore, it is made first.
    pub async fn start(installation: &Installation, config: &SandboxConfig) -> Result<Self> {
        Self::start_on(installation, &config.backend(), &config.spec()).await
    }

    /// Does what [`Sandbox::start`] does, for a caller that has chosen its host once for all.
    pub async fn start_on(
        installation: &Installation,
        backend: &Arc<dyn VmBackend>,
        spec: &SandboxSpec,
    ) -> Result<Self> {
        let sandbox = Self::start_guest(installation, backend, spec).await?;
        if spec.cold
            && let Some(service) = &spec.template.settings.service
            && let Err(error) = Box::pin(service::start(service, &sandbox.guest)).await
        {
            let _ = sandbox.end(EndReason::Failed).await;
            return Err(error);
        }
        Ok(sandbox)
    }

    /// Does what [`Sandbox::start_on`] does, but starts no service in a guest that boots.
    pub(crate) async fn start_guest(
        installation: &Installation,
        backend: &Arc<dyn VmBackend>,
        spec: &SandboxSpec,
    ) -> Result<Self> {
        let launch = LaunchContext::new(installation, backend, spec);
        let origin = Origin::Template { cold: spec.cold, copy: spec.audit_copy.as_deref() };
        let supervisor = launch.supervisor(spec.policy.clone(), origin)?;
        let runner = ServiceSnapshot::new(installation, backend, spec);
        let vm = backend.start(installation, spec, &runner).await;
        Ok(Self { service_log: runner.log(), ..Self::attach(supervisor, vm, launch).await? })
    }

    /// Returns the audit log in which its template's service ran, if its start had to make the
    /// template's snapshot.
    pub fn service_log(&self) -> Option<SandboxId> {
        self.service_log
    }

    /// Takes the `/etc/passwd` that its guest started with, if that is known without asking the guest.
    pub fn take_passwd(&mut self) -> Option<String> {
        self.vm.take_passwd()
    }

    /// Returns the id of its audit log.
    pub fn id(&self) -> SandboxId {
        self.context().log.id()
    }

    /// Returns its size and its limits, which a reboot may have changed.
    pub fn spec(&self) -> &VmSpec {
        &self.launch.spec
    }

    /// Returns the way to its commands and its files.
    pub fn guest(&self) -> &Guest {
        &self.guest
    }

    /// Returns its log, its egress and its secrets.
    pub fn context(&self) -> &SandboxContext {
        self.supervisor.context()
    }

    /// Returns the handle that stops and restarts its vCPUs.
    pub fn freezer(&self) -> &Freezer {
        &self.freezer
    }

    /// Returns a handle that ends the VM at once, whoever is using the sandbox.
    pub fn killer(&self) -> Killer {
        self.vm.killer()
    }

    /// Returns the sparse file that grows as the guest writes to its disk, while the sandbox
    /// exists.
    pub fn disk(&self) -> Weak<File> {
        self.vm.disk()
    }

    /// Returns the path of the guest's disk, if something else on this machine has killed its VMM.
    pub fn disk_of_killed_vmm(&self) -> Option<PathBuf> {
        self.vm.disk_of_killed_vmm()
    }

    /// Starts a command in the guest, once it is in the log.
    pub async fn exec(&self, exec: Exec) -> Result<Execution> {
        self.guest().exec(exec).await
    }

    /// Makes `mounts` the sandbox's only mounts, whose files appear to belong to `user`, or to root.
    /// Its forks get the same ones.
    pub async fn set_mounts(&self, mounts: &[Mount], user: Option<&str>) -> Result<()> {
        self.guest.set_mounts(&self.launch.installation, mounts, user).await
    }

    /// Lists the limits that have slowed it down so far. Those that end a command are in its
    /// [`Events`](crate::Events).
    pub async fn limits_reached(&self) -> Result<Vec<Limit>> {
        self.context().note_limits(self.vm.limits_reached().await)
    }

    /// Returns what the agent said when it greeted the host.
    pub fn ready(&self) -> Ready {
        self.vm.ready()
    }

    /// Returns the VMM's process id. A VMM on an emulated host has none on this machine.
    pub fn vmm_pid(&self) -> Option<u32> {
        self.vm.vmm_pid()
    }

    /// Ends the guest and its log, and waits until its VM has gone.
    pub async fn stop(self) {
        // The log itself says what went wrong with it, or else lacks its end.
        let _ = self.supervisor.end(EndReason::Stopped, self.vm.limits_reached()).await;
        self.vm.stop().await;
    }

    /// Ends the guest, and fails if its log did. Unlike [`Sandbox::stop`], it does not wait for the
    /// kernel to free a native VM, which takes longer than a short command.
    pub async fn end(self, reason: EndReason) -> Result<()> {
        let ended = self.supervisor.end(reason, self.vm.limits_reached()).await;
        self.vm.stop_quickly().await;
        ended
    }

    /// Takes charge of a guest that has just started.
    async fn attach(
        supervisor: Supervisor,
        vm: Result<Box<dyn MicroVm>>,
        launch: LaunchContext,
    ) -> Result<Self> {
        Self::attach_over(supervisor, vm, launch, None).await
    }

    /// Does what [`Sandbox::attach`] does, over the guest's links if they are open already.
    async fn attach_over(
        mut supervisor: Supervisor,
        vm: Result<Box<dyn MicroVm>>,
        launch: LaunchContext,
        links: Option<(Network, Feed)>,
    ) -> Result<Self> {
        let mut vm = vm.map_err(|error| supervisor.fail(error))?;
        let freezer = vm.new_freezer();
        let from_template = vm.take_bindings();
        if !from_template.is_empty() {
            supervisor.context().egress.set_bindings(from_template);
        }
        let first_bindings = supervisor.context().egress.bindings();
        let begin = async {
            let (network, feed) = match links {
                Some((network, feed)) => (network, Some(feed)),
                None => (Network::connect(&launch.installation, vm.nic_connector()).await?, None),
            };
            supervisor.begin(network, vm.killer(), freezer.clone(), vm.agent(), feed).await
        };
        match begin.await {
            Ok(guest) => {
                // An adoption that fails before this point leaves the VM for the next attempt.
                vm.take_ownership();
                Ok(Self {
                    vm,
                    guest,
                    supervisor,
                    freezer,
                    launch,
                    first_bindings,
                    service_log: None,
                })
            }
            Err(error) => {
                vm.stop().await;
                Err(supervisor.fail(error.context("the sandbox did not start")))
            }
        }
    }

    /// Runs a job that takes a snapshot. A guest that was frozen is frozen afterwards too.
    pub(crate) async fn run_snapshot_job(
        &self,
        job: impl FnOnce(&dyn Snapshotter) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let freezer = self.freezer.clone();
        let job = move |snapshotter: &dyn Snapshotter| {
            let outcome = job(snapshotter);
            // The snapshot is good even if the VMM has ended since.
            let _ = freezer.refreeze(snapshotter);
            outcome
        };
        self.vm.run_snapshot_job(Box::new(job)).await
    }
}

/// Compiles only while a sandbox can be shared between tasks, and all that it does spawned.
const _: fn(Installation, SandboxConfig, Exec) = |ours, config, exec| {
    tokio::spawn(async move {
        let (sandbox, folder) = (Sandbox::start(&ours, &config).await?, Path::new(""));
        sandbox.exec(exec).await?;
        sandbox.limits_reached().await?;
        sandbox.fork(1).await?;
        sandbox.fork_with_secrets(1).await?;
        sandbox.pause(folder).await?;
        Sandbox::resume(&ours, folder, true).await?.stop().await;
        let resumed = Sandbox::resume_under(&ours, folder, true, config.policy).await?;
        resumed.end(EndReason::Stopped).await
    });
};
