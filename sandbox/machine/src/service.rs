//! Starts a template's service in a guest that has just booted, and waits until it is ready.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellglass_agent_client::{AgentClient, Execution, Progress};
use bellglass_core::text::{last_lines, quote};
use bellglass_core::{Mask, ProcessDefaults, Tail};
use bellglass_protocol::{Exec, Exit};
use bellglass_storage::template::Service;
use tokio::time::{Instant, sleep, timeout};

const BETWEEN_CHECKS: Duration = Duration::from_millis(250);

/// Returns once the service is ready. From then on its output is dropped.
pub async fn start(service: &Service, agent: &AgentClient) -> Result<()> {
    let (output, check_output) = (Tail::default(), Tail::default());
    let start = agent.exec(command(&service.start, &service.variables.start)).await;
    let start = start.map_err(|error| anyhow::anyhow!("{error:#}")).context("the start command")?;
    let watch = async {
        match collect_output(start, &output).await? {
            Exit::Code(0) => pending().await,
            exit => bail!("the start command ended with {}", exit.status()),
        }
    };
    let check = async {
        loop {
            let began = Instant::now();
            let check = agent.exec(command(&service.ready, &service.variables.ready)).await;
            let check =
                check.map_err(|error| anyhow::anyhow!("{error:#}")).context("the ready check")?;
            if collect_output(check, &check_output).await? == Exit::Code(0) {
                return Ok(());
            }
            // A slow check must leave the service at least half of the CPU.
            sleep(BETWEEN_CHECKS.max(began.elapsed())).await;
        }
    };
    let ready = timeout(service.limit, async {
        tokio::select! { failed = watch => failed, ready = check => ready }
    });
    let error = match ready.await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => format!(
            "the ready check did not pass in {} s (--ready-timeout)",
            service.limit.as_secs_f64()
        ),
    };
    let mut mask = Mask::default();
    mask.add(&service.variables.start);
    mask.add(&service.variables.ready);
    let last_lines = |tail: &Tail, count| {
        last_lines(mask.apply(&String::from_utf8_lossy(&tail.bytes())).as_bytes(), count)
    };
    bail!(
        "{error}{}{}",
        quote("The start command's last lines", &last_lines(&output, 15)),
        quote("The ready check's last lines", &last_lines(&check_output, 3))
    )
}

fn command(argv: &[String], variables: &[(String, String)]) -> Exec {
    ProcessDefaults::default().exec(argv.to_vec(), variables.to_vec())
}

async fn collect_output(
    Execution { stdin, mut events, .. }: Execution,
    tail: &Tail,
) -> Result<Exit> {
    stdin.close().await;
    loop {
        match events.next().await? {
            Progress::Output(_, bytes) => tail.push(&bytes),
            Progress::Exited(exit) => return Ok(exit),
        }
    }
}
