//! Copies of a running sandbox.

use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, ensure};
use bellglass_audit::{Event, SandboxId};
use tokio::task::JoinSet;

use super::{Makeup, Sandbox};
use crate::host::AnyVm;
use crate::oversight::{Heritage, Origin};
use crate::refresh::Persona;
use crate::run_dir::RunDir;
use crate::snapshot::Snapshot;

impl Sandbox {
    /// Makes `count` copies of the sandbox as it is at one instant, each with its own identity and
    /// log, and with this one's policy. It is refused if the guest has held a secret's real value.
    ///
    /// This one runs on with its connections, also after a failure, which leaves no child.
    pub async fn fork(&self, count: usize) -> Result<Vec<Self>> {
        self.copy(count, false).await
    }

    /// As [`Sandbox::fork`], for a caller who accepts that each child may hold those values too.
    pub async fn fork_with_secrets(&self, count: usize) -> Result<Vec<Self>> {
        self.copy(count, true).await
    }

    async fn copy(&self, count: usize, insists: bool) -> Result<Vec<Self>> {
        let parent = self.oversight();
        let fork = async {
            ensure!(
                insists || !parent.has_held_value(),
                "it has held a secret's real value, which its memory may still hold; \
                 use a placeholder, or insist"
            );
            let ids = (0..count).map(|_| SandboxId::random()).collect::<Result<Vec<_>, _>>()?;
            let folder = RunDir::create(&self.makeup.installation.home)?;
            let (heritage, held) = parent.bequeath(Event::Forked { children: ids.clone() }).await?;
            ensure!(
                insists || !heritage.has_held_value(),
                "it has just been given a secret's real value"
            );
            let folder = self.record(|recorder| {
                recorder.copy_and_run_on(folder.path())?;
                recorder.add_image(folder.path())?;
                Ok(folder)
            });
            let folder = folder.await?;
            drop(held);

            let mut starting = JoinSet::new();
            let children = self.raise(&ids, &heritage, Arc::new(folder), &mut starting).await;
            starting.shutdown().await;
            children
        };
        fork.await.map_err(|error| parent.explain(error).context("cannot fork the sandbox"))
    }

    /// Starts a child for each id, from the snapshot in `folder`. A failure leaves some `starting`.
    async fn raise(
        &self,
        ids: &[SandboxId],
        heritage: &Heritage,
        folder: Arc<RunDir>,
        starting: &mut JoinSet<Result<Self>>,
    ) -> Result<Vec<Self>> {
        // Many more would starve one another past their time limits.
        let at_once = 2 * thread::available_parallelism().map_or(1, NonZero::get);
        let (parent, mut unborn, mut children) = (self.oversight(), ids.iter(), Vec::new());
        loop {
            for &id in unborn.by_ref().take(at_once - starting.len()) {
                let (makeup, folder) = (self.makeup.clone(), folder.clone());
                let origin = Origin::Fork { id, parent: Some(parent), heritage };
                let overseer = makeup.overseer(parent.policy(), origin)?;
                starting.spawn(async move {
                    let Makeup { installation, traits, jailed } = &makeup;
                    let snapshot = Snapshot::with_own_image(folder.path(), traits.clone());
                    let vm = AnyVm::restore(installation, &snapshot, *jailed, Persona::New).await;
                    Self::oversee(overseer, vm, makeup).await
                });
            }
            let Some(child) = starting.join_next().await else { break };
            children.push(child??);
        }
        children.sort_by_cached_key(|child| ids.iter().position(|id| *id == child.id()));
        Ok(children)
    }
}
