//! Writes sandboxes to folders: one that is paused, and a snapshot that new ones start from.
//! `restore` starts guests from them.

use std::path::Path;
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Error, Result, ensure};
use bellglass_agent_client::connection::Connection;
use bellglass_audit::Event;
use bellglass_core::SaveMode;
use bellglass_protocol::Request;
use bellglass_storage::snapshot::BaseStore;
use bellglass_storage::snapshot::paused::{self, AfterSave};
use tokio::time::timeout;

use super::Sandbox;
use crate::context::{InheritedState, SnapshotGuard};

/// How long a guest may take to write out and freeze its file system. E2B's SDKs wait for 60 s.
const FREEZE_LIMIT: Duration = Duration::from_secs(45);

/// The error of a guest that did not freeze its file system, so that its disk alone is not whole.
/// Any guest can cause it, and an agent from an earlier release always does.
#[derive(Clone, Copy, Debug)]
pub struct DiskNotFrozen;

impl fmt::Display for DiskNotFrozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the guest did not flush its file system, so that cannot be saved alone")
    }
}

/// Why a sandbox could not be paused, and the sandbox, which is still running.
pub struct NotPaused {
    /// The sandbox, which has lost nothing.
    pub sandbox: Box<Sandbox>,
    /// Why the pause failed.
    pub cause: Error,
}

impl fmt::Display for NotPaused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot pause the sandbox: {:#}", self.cause)
    }
}

impl fmt::Debug for NotPaused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl error::Error for NotPaused {}

impl Sandbox {
    /// Moves the sandbox into `folder`, which must not exist, and ends its VMM.
    ///
    /// The guest need not answer. Commands that are running lose their connections and their
    /// secrets, and run on after [`Sandbox::resume`].
    pub async fn pause(self, folder: &Path) -> Result<(), NotPaused> {
        match self.begin_pause(folder, BaseStore::OwnFolder, SaveMode::Full).await {
            Ok(_guard) => {
                self.supervisor.pause().await;
                self.vm.stop().await;
                Ok(())
            }
            Err(cause) => Err(NotPaused { sandbox: Box::new(self), cause }),
        }
    }

    /// Does the half of [`Sandbox::pause`] that can fail: it writes `folder`, and leaves the guest
    /// stopped. It only borrows the sandbox, so a caller that runs it as a task cannot lose that.
    pub async fn begin_pause(
        &self,
        folder: &Path,
        store: BaseStore,
        mode: SaveMode,
    ) -> Result<SnapshotGuard> {
        let _frozen = self.freeze_disk(mode).await?;
        let context = self.context();
        let written = async {
            self.limits_reached().await?;
            let (inherited, guard) = context.prepare_snapshot(Event::Pausing).await?;
            self.write((folder, store), inherited, mode, AfterSave::StayPaused).await?;
            Ok(guard)
        };
        written.await.map_err(|error| context.explain(error))
    }

    /// Ends the VMM after [`Sandbox::begin_pause`], and leaves the log for whoever resumes it. It
    /// does not wait for the kernel to free a native VM.
    pub async fn finish_pause(self, _guard: SnapshotGuard) {
        self.supervisor.pause().await;
        self.vm.stop_quickly().await;
    }

    /// Writes a snapshot to `folder`, which must not exist, and runs on. `name` is for its log. As
    /// a fork is, it is refused if the guest has held a secret's real value.
    pub async fn save(
        &self,
        folder: &Path,
        store: BaseStore,
        name: &str,
        mode: SaveMode,
    ) -> Result<()> {
        let _frozen = self.freeze_disk(mode).await?;
        let save = async {
            let saved = Event::Saved { snapshot: name.to_owned() };
            let (inherited, _guard) = self.context().prepare_snapshot(saved).await?;
            ensure!(!inherited.has_held_value(), "it has held a secret's real value");
            self.write((folder, store), inherited, mode, AfterSave::Resume).await
        };
        save.await.map_err(|error| self.context().explain(error).context("cannot save the sandbox"))
    }

    /// Has the guest write out and freeze its file system, if only that is to be saved. It stays
    /// frozen until the connection is dropped.
    async fn freeze_disk(&self, mode: SaveMode) -> Result<Option<Connection>> {
        if mode == SaveMode::Full {
            return Ok(None);
        }
        let freeze = async {
            ensure!(self.freezer.reason().is_none(), "its vCPUs are stopped");
            let mut connection = self.vm.agent().connect().await?;
            connection.ask(&Request::FreezeDisk).await?;
            Ok(Some(connection))
        };
        let frozen = timeout(FREEZE_LIMIT, freeze).await.map_err(Error::from).flatten();
        frozen.map_err(|error| self.context().explain(error)).context(DiskNotFrozen)
    }

    async fn write(
        &self,
        (folder, store): (&Path, BaseStore),
        inherited: InheritedState,
        mode: SaveMode,
        then: AfterSave,
    ) -> Result<()> {
        let (home, folder) = (self.launch.installation.home.clone(), folder.to_owned());
        let (spec, freezer) = (self.launch.spec.clone(), self.freezer.clone());
        self.run_snapshot_job(move |snapshotter| {
            paused::write(&home, snapshotter, (&folder, store), (spec, inherited), mode, then)?;
            if then == AfterSave::StayPaused {
                freezer.note_saved();
            }
            Ok(())
        })
        .await
    }
}
