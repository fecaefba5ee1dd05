//! What a command is known by. The guest keeps a copy, so that the command can be found again after a
//! pause, in a fork, or by the next daemon.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_agent_client::ReclaimedCommand;
use bellglass_core::report;
use bellglass_protocol::{Exec, Receipt, TerminalSize};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::processes::{Arrival, Handover, MAX_RUNNING, admit};
use crate::error::ApiResult;
use crate::running::RunningSandbox;

/// The version of a label. One that names none has the first.
const VERSION: u32 = 1;

/// More than a sandbox can have, counting the commands that ended unheard.
const MAX_INHERITED: usize = 2 * MAX_RUNNING;

/// The longest time limit that a client can ask for.
const LONGEST_LIMIT: Duration = Duration::from_millis(u32::MAX as u64);

#[derive(Default, Serialize, Deserialize)]
pub struct Label {
    pub tag: Option<String>,
    pub config: Config,
    pub user: Option<String>,
    pub is_on_terminal: bool,
    pub time_limit: Option<Duration>,
}

/// A command as its client gave it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Config {
    pub cmd: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub envs: BTreeMap<String, String>,
    pub cwd: Option<String>,
}

#[derive(Deserialize)]
struct Version {
    version: Option<u32>,
}

impl Label {
    pub fn encode(&self) -> String {
        let mut json = json!(self);
        json["version"] = VERSION.into();
        json.to_string()
    }

    pub fn decode(text: &str) -> Result<Self> {
        // The parser's error could quote a variable's value.
        let damaged = "its label is damaged";
        let Version { version } = serde_json::from_str(text).ok().context(damaged)?;
        let version = version.unwrap_or(1);
        ensure!(
            version == VERSION,
            "its label has version {version}, but this build reads {VERSION}"
        );
        serde_json::from_str(text).ok().context(damaged)
    }

    /// Stands in for a label that cannot be read, so that its command can still be found by its pid.
    fn unknown() -> Self {
        Self { config: Config { cmd: "(unknown)".into(), ..Config::default() }, ..Self::default() }
    }

    /// Returns what goes on record. That lacks the variables' values, and the time limit, which is
    /// ours to enforce.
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

/// Returns once the sandbox's table has the commands that its guest was already running. After a
/// failure, the next call carries on where this one stopped.
pub async fn inherit(live: &Arc<RunningSandbox>) -> ApiResult<()> {
    let reclaim = async || {
        let reclaimed = reclaim_all(live).await;
        reclaimed.map_err(|error| live.problem(error.context("cannot find the sandbox's commands")))
    };
    live.processes.inherited.get_or_try_init(reclaim).await.copied()
}

async fn reclaim_all(live: &Arc<RunningSandbox>) -> Result<()> {
    let last = &live.processes.last_inherited;
    for _ in 0..=MAX_INHERITED {
        let Some(reclaim) = live.guest.reclaim(last.load(Ordering::Relaxed)).await? else {
            return Ok(());
        };
        let id = reclaim.found.id;
        take_over(live, reclaim).await?;
        last.store(id, Ordering::Relaxed);
    }
    let error = format!("its guest claims over {MAX_INHERITED} commands; the rest are not listed");
    report::event("error", json!({ "log": live.context().log.id(), "error": error }));
    Ok(())
}

async fn take_over(live: &Arc<RunningSandbox>, reclaim: ReclaimedCommand) -> Result<()> {
    let (found, log) = (&reclaim.found, live.context().log.id());
    let mut notices = Vec::new();
    let mut label = Label::decode(&found.label).unwrap_or_else(|error| {
        let error = format!("the command with pid {} is listed as unknown: {error}", found.pid);
        report::event("error", json!({ "log": log, "error": error }));
        notices.push(error);
        Label::unknown()
    });
    label.time_limit =
        label.time_limit.map(|limit| limit.saturating_sub(found.age).min(LONGEST_LIMIT));

    let mut receipt = Receipt { has_client: true, ..Receipt::default() };
    match reclaim.replay {
        Some(replay) => receipt = replay.receipt,
        None => notices.push(
            "this sandbox was started by an older bellglass, so output that was on its way when it \
             was paused or its daemon stopped may be missing"
                .into(),
        ),
    }
    for (delivered, sent) in receipt.delivered.iter_mut().zip(Handover::take(log, found.id)) {
        *delivered = sent.max(*delivered);
    }
    let arrival = Arrival {
        has_exited: reclaim.replay.is_some_and(|replay| replay.has_exited),
        takes_input: found.takes_input,
        denials: live.context().denials(),
        execution: live.guest.reattach(reclaim, label.to_exec(), receipt).await?,
        // Commands that have ended may hold the last places for a moment.
        place: live.processes.reserve().ok(),
        label,
        receipt,
    };
    admit(live, arrival, |process| notices.iter().for_each(|notice| process.announce(notice)));
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FIRST: &str = r#"{"tag":"t","config":{"cmd":"sh"},"is_on_terminal":false}"#;

    #[test]
    fn a_label_without_a_version_is_the_first_and_a_later_one_is_named() {
        assert_eq!(Label::decode(FIRST).unwrap().config.cmd, "sh");
        let refusal = |text: &str| Label::decode(text).err().unwrap().to_string();
        assert!(refusal(r#"{"version":2}"#).contains("has version 2"));
        assert_eq!(refusal(&FIRST.replace("false", "\"hush\"")), "its label is damaged");
    }

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn a_label_comes_back_whole_or_not_at_all(cmd: String, args: Vec<String>, cut in 1..200usize) {
            let config = Config { cmd, args, ..Config::default() };
            let text = Label { config, ..Label::default() }.encode();
            prop_assert_eq!(&Label::decode(&text).unwrap().encode(), &text);
            let start = &text[..text.floor_char_boundary(text.len().saturating_sub(cut))];
            prop_assert_eq!(Label::decode(start).err().unwrap().to_string(), "its label is damaged");
        }
    }
}
