//! What a template has running before its snapshot is taken, and so in every clone.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellglass_protocol::{Exec, Exit};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{Mask, Process};
use crate::execution::{Execution, Progress};
use crate::guest::Guest;
use crate::machine::Tail;
use crate::text::{last_lines, quote};

const BETWEEN_CHECKS: Duration = Duration::from_millis(250);

/// Where E2B's SDKs look for the service that runs cells.
pub const INTERPRETER_PORT: u16 = 49999;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    /// It may run for ever, or leave a daemon behind and succeed.
    pub start: Vec<String>,
    /// Is run again and again until it succeeds.
    pub ready: Vec<String>,
    pub limit: Duration,
    /// These may be secrets. The store keeps them encrypted, apart from the other settings.
    #[serde(default, skip_serializing_if = "ServiceVariables::is_empty")]
    pub variables: ServiceVariables,
}

/// The variables that a build gave to the service's two commands, and that no other command gets.
/// They are kept because the service is started again whenever the template's snapshot is remade.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceVariables {
    pub start: Vec<(String, String)>,
    pub ready: Vec<(String, String)>,
}

impl ServiceVariables {
    pub fn is_empty(&self) -> bool {
        self.start.is_empty() && self.ready.is_empty()
    }
}

/// A JSON array of strings is the program and its arguments. Anything else is for the shell.
pub fn parse_command(text: &str) -> Vec<String> {
    serde_json::from_str(text).unwrap_or_else(|_| ["/bin/sh", "-c", text].map(str::to_owned).into())
}

impl Service {
    /// The one in `rootfs/code-interpreter`. It listens only once its kernel is warm.
    pub(super) fn interpreter() -> Self {
        let (port, module) = (INTERPRETER_PORT.to_string(), "bellglass_interpreter");
        let connect = format!(": </dev/tcp/127.0.0.1/{port}");
        Self {
            start: ["/usr/bin/python3", "-Pm", module, &port].map(str::to_owned).into(),
            ready: ["/bin/bash", "-c", &connect].map(str::to_owned).into(),
            // Seconds on hardware, but minutes on a busy emulated host.
            limit: Duration::from_secs(1200),
            variables: ServiceVariables::default(),
        }
    }

    /// Returns once the service is ready. From then on its output is dropped.
    pub(crate) async fn start(&self, guest: &Guest) -> Result<()> {
        let (output, check_output) = (Tail::default(), Tail::default());
        let start = guest.exec(command(&self.start, &self.variables.start)).await;
        let start =
            start.map_err(|error| anyhow::anyhow!("{error:#}")).context("the start command")?;
        let watch = async {
            match record(start, &output).await? {
                Exit::Code(0) => pending().await,
                exit => bail!("the start command ended with {}", exit.status()),
            }
        };
        let check = async {
            loop {
                let began = Instant::now();
                let check = guest.exec(command(&self.ready, &self.variables.ready)).await;
                let check = check
                    .map_err(|error| anyhow::anyhow!("{error:#}"))
                    .context("the ready check")?;
                if record(check, &check_output).await? == Exit::Code(0) {
                    return Ok(());
                }
                // A slow check must leave the service at least half of the CPU.
                sleep(BETWEEN_CHECKS.max(began.elapsed())).await;
            }
        };
        let ready = timeout(self.limit, async {
            tokio::select! { failed = watch => failed, ready = check => ready }
        });
        let error = match ready.await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => format!(
                "the ready check did not pass in {} s (--ready-timeout)",
                self.limit.as_secs_f64()
            ),
        };
        let mut mask = Mask::default();
        mask.add(&self.variables.start);
        mask.add(&self.variables.ready);
        let last_lines = |tail: &Tail, count| {
            last_lines(mask.apply(&String::from_utf8_lossy(&tail.bytes())).as_bytes(), count)
        };
        bail!(
            "{error}{}{}",
            quote("The start command's last lines", &last_lines(&output, 15)),
            quote("The ready check's last lines", &last_lines(&check_output, 3))
        )
    }
}

fn command(argv: &[String], variables: &[(String, String)]) -> Exec {
    Process::default().exec(argv.to_vec(), variables.to_vec())
}

async fn record(Execution { stdin, mut events, .. }: Execution, tail: &Tail) -> Result<Exit> {
    stdin.close().await;
    loop {
        match events.next().await? {
            Progress::Output(_, bytes) => tail.push(&bytes),
            Progress::Exited(exit) => return Ok(exit),
        }
    }
}
