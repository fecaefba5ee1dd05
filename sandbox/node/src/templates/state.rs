//! What the daemon keeps of templates only in its memory: running builds, and uploaded archives.

use std::sync::Arc;

use anyhow::Result;
use bellglass_core::report;

use super::catalog;
use super::runner::{RunningBuilds, STOPPED};
use super::uploads::Uploads;
use crate::database::templates::BuildStatus;
use crate::node::Node;

/// The builds and the uploads of all projects.
#[derive(Default)]
pub struct Templates {
    pub running: Arc<RunningBuilds>,
    pub uploads: Arc<Uploads>,
}

impl Templates {
    /// Clears up after the last daemon, and starts with no build and no upload. It blocks.
    pub fn recover(node: &Node) -> Arc<Self> {
        let _ = clear_up(node).inspect_err(report::error);
        let templates = Arc::new(Self::default());
        tokio::spawn(templates.uploads.clone().expire());
        templates
    }
}

fn clear_up(node: &Node) -> Result<()> {
    for build in node.database.unfinished_builds()? {
        let status = BuildStatus::Failed { message: STOPPED.to_owned(), step: None };
        node.database.advance_build(&build, status, &[])?;
    }
    catalog::sweep(&node.installation, &node.database)
}
