//! Makes copies of a running sandbox, through a snapshot that lasts only until they have started.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use bellglass_agent_client::refresh::Identity;
use bellglass_audit::{Event, SandboxId};
use bellglass_core::SaveMode;
use bellglass_storage::snapshot::TransientSnapshot;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::{LaunchContext, Sandbox};
use crate::context::InheritedState;
use crate::origin::Origin;

impl Sandbox {
    /// Makes `count` copies of the sandbox as it is at one instant, each with its own identity and
    /// log, and with this one's policy. It is refused if the guest has held a secret's real value.
    ///
    /// This one runs on with its connections, also after a failure, which leaves no child.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>> {
        self.copy(count, false).await
    }

    /// Forks the sandbox even if it has held a secret's real value, which each child may then hold
    /// too.
    pub async fn fork_with_secrets(&self, count: usize) -> Result<Vec<Self>> {
        self.copy(count, true).await
    }

    async fn copy(&self, count: usize, allow_secrets: bool) -> Result<Vec<Self>> {
        let parent = self.context();
        let fork = async {
            ensure!(
                allow_secrets || !parent.has_held_value(),
                "it has held a secret's real value, which its memory may still hold; \
                 use a placeholder, or insist"
            );
            let ids = (0..count).map(|_| SandboxId::random()).collect::<Result<Vec<_>, _>>()?;
            let (inherited, guard) =
                parent.prepare_snapshot(Event::Forked { children: ids.clone() }).await?;
            ensure!(
                allow_secrets || !inherited.has_held_value(),
                "it has just been given a secret's real value"
            );
            let home = self.launch.installation.home.clone();
            let (sender, taken) = oneshot::channel();
            self.run_snapshot_job(move |snapshotter| {
                let _ = sender.send(TransientSnapshot::take(&home, snapshotter)?);
                Ok(())
            })
            .await?;
            let saved = Arc::new(taken.await?);
            drop(guard);

            let mut starting = JoinSet::new();
            let children = self.start_children(&ids, &inherited, saved, &mut starting).await;
            starting.shutdown().await;
            children
        };
        fork.await.map_err(|error| parent.explain(error).context("cannot fork the sandbox"))
    }

    /// Starts a child for each id, from `saved`. A failure leaves some `starting`.
    async fn start_children(
        &self,
        ids: &[SandboxId],
        inherited: &InheritedState,
        saved: Arc<TransientSnapshot>,
        starting: &mut JoinSet<Result<Self>>,
    ) -> Result<Vec<Self>> {
        // Many more would starve one another past their time limits.
        let at_once = 2 * thread::available_parallelism().map_or(1, NonZero::get);
        let (parent, mut pending, mut children) = (self.context(), ids.iter(), Vec::new());
        loop {
            for &id in pending.by_ref().take(at_once - starting.len()) {
                let (launch, saved) = (self.launch.clone(), saved.clone());
                let origin = Origin::Fork { id, parent: Some(parent), inherited };
                let supervisor = launch.supervisor(parent.policy(), origin)?;
                let (mounts, user) = (parent.mounts.list(), parent.mounts.user());
                starting.spawn(async move {
                    let LaunchContext { installation, spec, backend } = &launch;
                    let snapshot = saved.snapshot(spec.clone());
                    let vm = backend
                        .restore(installation, &snapshot, SaveMode::Full, Identity::Regenerate)
                        .await;
                    let child = Self::attach(supervisor, vm, launch).await?;
                    child.set_mounts(&mounts, user.as_deref()).await.map(|()| child)
                });
            }
            let Some(child) = starting.join_next().await else { break };
            children.push(child??);
        }
        children.sort_by_cached_key(|child| ids.iter().position(|id| *id == child.id()));
        Ok(children)
    }
}
