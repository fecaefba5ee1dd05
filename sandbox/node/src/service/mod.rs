//! The one interface that every front calls.
//!
//! This module starts and drains the service, and authenticates callers. Its submodules add the
//! calls for sandboxes, tokens, templates, secrets and logs.

pub mod create;
pub mod logs;
mod sandboxes;
pub mod secrets;
mod templates;
mod tokens;
pub mod volumes;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use anyhow::Result;
use bellglass_core::{KeyedLocks, report};
use bellglass_sandbox::secret_store;
use bellglass_setup::Installation;
use bellglass_telemetry::metrics::METRICS;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::database::{Database, Project};
use crate::error::{ServiceError, ServiceResult};
use crate::home_lock::HomeLock;
use crate::node::Node;
use crate::options::Options;
use crate::pool::PoolSummary;
use crate::registry::Registry;
use crate::templates::Templates;
use crate::{recovery, upkeep, usage};

/// How often a drain tries to pause a sandbox before it leaves that one for adoption.
const DRAIN_ATTEMPTS: u32 = 3;
const DRAIN_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The sandboxes, templates and secrets of all projects on this host.
pub struct SandboxService {
    node: Arc<Node>,
    registry: Arc<Registry>,
    templates: Arc<Templates>,
    /// A second connection, for slow queries that must hold up no request.
    slow_database: Database,
    /// The turn of each creation under way, by its project and its idempotency key.
    attempts: KeyedLocks<(String, String)>,
    /// The number of the last revocation of a key that every sandbox has been checked against.
    last_revocation: AtomicU32,
}

/// A client that has shown a valid API key.
#[derive(Clone)]
pub struct Caller {
    /// The project that the key opens, as it was then.
    pub project: Project,
    key: String,
}

impl SandboxService {
    /// Takes over all that the last daemon left, and starts to fill the pools. It blocks, and must
    /// be called within a runtime.
    pub fn start(
        lock: HomeLock,
        mut installation: Installation,
        options: Options,
    ) -> Result<Arc<Self>> {
        let slow_database = Database::open(&installation.home)?;
        installation.home = installation.home.detached();
        let node = Node::new(lock, installation, options)?;
        let registry = Arc::default();
        volumes::recover(&node)?;
        recovery::recover(&node, &registry)?;
        let templates = Templates::recover(&node);
        tokio::spawn(secret_store::keep_revoking(node.installation.home.clone()));
        tokio::spawn(node.pools.clone().keep_filled(node.clone()));
        Ok(Arc::new(Self {
            node,
            registry,
            templates,
            slow_database,
            attempts: KeyedLocks::new(),
            last_revocation: AtomicU32::new(0),
        }))
    }

    /// Does the work that no request asks for, for as long as the daemon runs.
    pub async fn keep_up(&self) -> Infallible {
        let follow_changes = async || {
            self.try_to_apply_revocations().await?;
            upkeep::review_policies(&self.node, &self.registry).await?;
            self.node.database.sync().await
        };
        let follow_grants = async || upkeep::review_mounts(&self.node, &self.registry).await;
        let measure = async || upkeep::measure_and_prune(&self.node, &self.slow_database).await;
        tokio::select! {
            never = upkeep::monitor_disk(&self.node, &self.registry) => never,
            never = usage::keep_sampling(&self.registry) => never,
            never = upkeep::repeat(upkeep::QUICK_PERIOD, follow_changes) => never,
            never = upkeep::repeat(upkeep::QUICK_PERIOD, follow_grants) => never,
            never = upkeep::repeat(upkeep::SLOW_PERIOD, measure) => never,
        }
    }

    /// Starts no more guests, and suspends those that run. It returns how many could not be
    /// suspended, and are left frozen for the next daemon to adopt. Dropping the runtime would
    /// destroy those, so the caller must then exit at once.
    ///
    /// Where guests end with this process, their pauses are tried again until they
    /// work, or until `give_up` is ready.
    pub async fn drain(&self, give_up: impl Future<Output = ()>) -> usize {
        self.node.begin_drain();
        self.node.pools.close().await;
        // The starts under way may be slow, and must not keep the rest from being saved.
        self.suspend_all().await;
        self.node.wait_for_starts().await;
        let mut left = self.suspend_all().await;

        let can_adopt = self.node.options.backend.profile().can_adopt;
        tokio::pin!(give_up);
        let mut attempts = 2;
        while left > 0 && (attempts < DRAIN_ATTEMPTS || !can_adopt) {
            if attempts == DRAIN_ATTEMPTS {
                let error = "sandboxes on an emulated host cannot be paused, and would be lost. \
                             Free some disk space, or signal the daemon again to lose them";
                tracing::error!(event = "drain_blocked", sandboxes = left, error);
            }
            tokio::select! {
                () = &mut give_up => break,
                () = sleep(DRAIN_RETRY_DELAY) => {}
            }
            left = self.suspend_all().await;
            attempts = attempts.saturating_add(1);
        }

        for live in self.registry.all().iter().filter_map(|sandbox| sandbox.owner.live()) {
            let log = &live.context().log;
            log.detach();
            let _ = log.sync().await.map_err(anyhow::Error::from).inspect_err(report::error);
        }
        let _ = crate::mounts::store_usage(&self.node).await.inspect_err(report::error);
        let _ = self.node.database.sync().await.inspect_err(report::error);
        self.node.otlp.flush().await;
        left
    }

    /// Tries once to suspend each running sandbox, and returns how many still run.
    async fn suspend_all(&self) -> usize {
        let mut pauses = JoinSet::new();
        for sandbox in self.registry.all_owned() {
            pauses.spawn(async move { sandbox.owner.suspend().await });
        }
        pauses.join_all().await.into_iter().filter(|still_runs| *still_runs).count()
    }

    /// Says whether the daemon has begun to stop.
    pub fn is_draining(&self) -> bool {
        self.node.is_draining()
    }

    /// Finds the project that an API key opens.
    pub async fn authenticate(&self, key: &str) -> ServiceResult<Caller> {
        let key = key.to_owned();
        let find = move |node: &Arc<Node>| {
            let project = node.database.project_of(&key)?.ok_or_else(invalid_key)?;
            Ok(Caller { project, key })
        };
        self.node.blocking(find).await
    }

    /// Counts a request against its project's rate, or refuses it.
    pub fn count_request(&self, caller: &Caller) -> ServiceResult<()> {
        self.node.admission.count_request(&caller.project)
    }

    /// Returns the operator's pools, and those that the caller's project has drawn on.
    pub fn pools(&self, caller: &Caller) -> Vec<PoolSummary> {
        self.node.pools.seen_by(&caller.project.name)
    }

    /// Returns the metrics, in the OpenMetrics text format.
    pub fn metrics(&self) -> String {
        let all = self.registry.all();
        let running = all.iter().filter(|sandbox| sandbox.is_running()).count();
        METRICS.render(running, all.len() - running, self.node.pools.spares())
    }

    /// Runs `work` on the store thread, and holds its result back until all that it may tell of
    /// would outlast a power cut.
    async fn durably<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Node>) -> ServiceResult<T> + Send + 'static,
    ) -> ServiceResult<T> {
        let result = self.node.blocking(work).await?;
        self.node.database.sync().await?;
        Ok(result)
    }
}

/// Runs a change as a task of its own, so that a caller who leaves cannot stop it halfway.
async fn run_to_end<T: Send + 'static>(
    change: impl Future<Output = ServiceResult<T>> + Send + 'static,
) -> ServiceResult<T> {
    tokio::spawn(change).await.map_err(anyhow::Error::from)?
}

fn invalid_key() -> ServiceError {
    ServiceError::Unauthenticated("Invalid API key: the key is not valid here".to_owned())
}
