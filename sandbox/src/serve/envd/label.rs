//! What a command is known by. The guest keeps a copy, so that the command can be found again after a
//! pause, in a fork, or by the next daemon.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bellglass_protocol::{Exec, TerminalSize};
use serde::{Deserialize, Serialize};

use super::processes::{MAX_RUNNING, adopt};
use crate::serve::live::Live;

#[derive(Serialize, Deserialize)]
pub struct Label {
    pub tag: Option<String>,
    pub config: Config,
    pub user: Option<String>,
    pub is_on_terminal: bool,
    pub time_limit: Option<Duration>,
}

/// As its client gave it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    pub cmd: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub envs: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

impl Label {
    /// Without its variables' values or its time limit, which is ours to enforce.
    fn to_exec(&self) -> Exec {
        let Config { cmd, args, envs, cwd } = self.config.clone();
        Exec {
            env: envs.into_keys().map(|name| (name.into(), Vec::new())).collect(),
            dir: cwd.map(Into::into),
            user: self.user.clone(),
            terminal: self.is_on_terminal.then_some(TerminalSize { rows: 0, columns: 0 }),
            ..Exec::new([cmd].into_iter().chain(args))
        }
    }
}

/// Returns once the sandbox's table has the commands that its guest was already running.
pub async fn inherit(live: &Arc<Live>) {
    // A guest that garbles its labels loses only its own commands.
    live.processes.inherited.get_or_init(async || drop(reclaim_all(live).await)).await;
}

async fn reclaim_all(live: &Arc<Live>) -> Result<()> {
    let mut after = 0;
    for _ in 0..MAX_RUNNING {
        let (denials, read) =
            (live.oversight().denials(), |label: &str| serde_json::from_str::<Label>(label));
        let next = live.guest.reclaim(after, |label| Ok(read(label)?.to_exec())).await?;
        let (Some((found, execution)), Ok(place)) = (next, live.processes.reserve()) else { break };
        let mut label = read(&found.label)?;
        label.time_limit =
            label.time_limit.map(|limit| limit.saturating_sub(found.age).min(LONGEST_LIMIT));
        if let Ok(attachment) = adopt(live, execution, label, denials, place)
            && !found.takes_input
        {
            attachment.process().stdin.lock().await.take();
        }
        after = found.id;
    }
    Ok(())
}

/// What a client can ask for.
const LONGEST_LIMIT: Duration = Duration::from_millis(u32::MAX as u64);
