//! Destroying a sandbox, which only a kill, a timeout that asked for it or the guest's own end does.

use std::mem;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bellglass_core::report;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Node, announce, not_running};
use crate::error::ApiResult;
use crate::handle::{SandboxHandle, SandboxState};
use crate::{lock, quarantine};

/// How long a kill waits for a pause, a fork or a snapshot before it ends the VM under them.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

impl Node {
    pub async fn kill(&self, entry: &SandboxHandle) -> ApiResult<()> {
        let Ok(mut life) = timeout(KILL_PATIENCE, entry.life.lock()).await else {
            if let Some(live) = entry.live() {
                live.killer.kill();
            }
            return match &mut *entry.life.lock().await {
                SandboxState::Gone => Ok(()),
                life => self.remove(entry, life, "request").await,
            };
        };
        if matches!(*life, SandboxState::Gone) {
            return Err(not_running(&life));
        }
        self.remove(entry, &mut life, "request").await
    }

    /// Removes a sandbox whose VMM has ended. If the guest did not end it, its disk is set aside.
    pub async fn remove_ended(
        &self,
        entry: &SandboxHandle,
        life: &mut SandboxState,
    ) -> ApiResult<()> {
        if let SandboxState::Running { sandbox, .. } = &*life
            && let Some(disk) = sandbox.disk_of_killed_vmm()
        {
            let why = anyhow!("it is the disk of {}, whose VMM was killed", entry.id);
            quarantine::set_aside_as(&self.installation.home, &disk, &entry.id, &why);
        }
        self.remove(entry, life, "guest ended").await
    }

    /// Fails only if the sandbox's files cannot be deleted, and the sandbox then stays.
    pub async fn remove(
        &self,
        entry: &SandboxHandle,
        life: &mut SandboxState,
        cause: &str,
    ) -> ApiResult<()> {
        match &*life {
            // A folder that is left is set aside by the next daemon.
            SandboxState::Running { .. } => match self.discard_folder(&entry.id) {
                Ok(deletion) => deletion.await,
                Err(error) => report::error(&error),
            },
            SandboxState::Orphaned { orphan, .. } => {
                let (jail, log) = (orphan.jail.clone(), orphan.log());
                spawn_blocking(move || jail.destroy()).await.map_err(anyhow::Error::from)??;
                self.close_left_log(log).await;
            }
            _ => {
                self.discard_folder(&entry.id)?.await;
                let _ = self.end_paused_log(entry).await.inspect_err(report::error);
            }
        }
        lock(&self.entries).remove(&entry.id);
        let live = lock(&entry.live).take();
        if let Some(live) = &live {
            live.has_older_folder.store(false, Ordering::Relaxed);
            live.end();
        }
        if let SandboxState::Running { sandbox, shares: _shares } =
            mem::replace(life, SandboxState::Gone)
        {
            sandbox.stop().await;
        }
        entry.changed.notify_one();
        if let Some(live) = live {
            self.disk.count_ended_log(&entry.project, live.context().log.len());
        }
        // A record with neither a folder nor a jail is cleared away by the next daemon.
        let _ = self.database.remove_sandbox(&entry.id).inspect_err(report::error);
        announce("ended", entry, cause);
        Ok(())
    }

    /// Writes the last record of a paused sandbox's log. Retention is counted from that record, so a
    /// log without one would never be deleted.
    async fn end_paused_log(&self, entry: &SandboxHandle) -> Result<()> {
        let store = self.installation.home.audit_logs()?;
        let log = self.database.newest_log(&entry.id)?;
        self.disk.count_ended_log(&entry.project, store.size_on_disk(log));
        spawn_blocking(move || store.end_if_paused(log)).await??;
        self.otlp.follow(log);
        Ok(())
    }
}
