//! Tells a front which audit logs are a project's, and where they are.

use std::path::PathBuf;

use anyhow::Result;
use bellglass_audit::SandboxId;
use bellglass_core::Home;

use super::{Caller, SandboxService};
use crate::database::Database;
use crate::error::ServiceResult;

/// One project's audit logs. Its lists block, and may take long.
#[derive(Clone)]
pub struct LogCatalog {
    home: Home,
    database: Database,
    project: String,
}

impl SandboxService {
    /// Returns the logs of the caller's project.
    pub fn logs(&self, caller: &Caller) -> LogCatalog {
        LogCatalog {
            home: self.node.installation.home.clone(),
            database: self.node.database.clone(),
            project: caller.project.name.clone(),
        }
    }

    /// Returns the path of a log, if it is the caller's.
    pub async fn find_log(
        &self,
        caller: &Caller,
        log: SandboxId,
    ) -> ServiceResult<Option<PathBuf>> {
        let project = caller.project.name.clone();
        let is_own = self.node.blocking(move |node| Ok(node.database.owns_log(&project, log)?));
        Ok(is_own.await?.then(|| self.node.installation.home.audit_log(log)))
    }
}

impl LogCatalog {
    /// Lists the id of each sandbox that runs or is paused, with that of its newest log.
    pub fn current(&self) -> Result<Vec<(String, String)>> {
        self.database.current_logs(&self.project)
    }

    /// Lists the sandbox and the id of at most so many other logs, from the last that was begun.
    pub fn past(&self, most: u32) -> Result<Vec<(String, String)>> {
        self.database.past_logs(&self.project, most)
    }

    /// Returns the path of a log that one of the lists has named.
    pub fn path(&self, log: SandboxId) -> PathBuf {
        self.home.audit_log(log)
    }
}
