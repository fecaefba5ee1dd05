//! Carries out a Dockerfile's steps in a guest.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use bellglass_protocol::{Exec, Exit, Stream};

use super::dockerfile::{Action, Step};
use crate::execution::{Execution, Progress};
use crate::guest::Guest;
use crate::text::printable;

/// A line that has not ended by this length is shown all the same.
const LONGEST_LINE: usize = 4096;

pub async fn run(guest: &Guest, steps: Vec<Step>, limit: Duration) -> Result<()> {
    let count = steps.len();
    for (number, Step { place, text, action }) in (1..).zip(steps) {
        eprintln!("Step {number} of {count}: {}", printable(&text));
        let done = async {
            match action {
                Action::Run { exec, secrets } => {
                    command(guest, Exec { time_limit: Some(limit), ..exec }, &secrets).await
                }
                Action::Folder { path, owner } => {
                    guest.provide_folder(path.as_bytes(), owner).await
                }
                Action::Copy(imports) => {
                    for import in imports {
                        guest.copy_in(import).await?;
                    }
                    Ok(())
                }
            }
        };
        // As text, so that a step's missing program does not give the build a command's status.
        done.await.map_err(|error| anyhow::anyhow!("{error:#}")).context(place)?;
    }
    Ok(())
}

async fn command(guest: &Guest, exec: Exec, secrets: &[String]) -> Result<()> {
    let Execution { stdin, mut events, .. } = guest.exec_with(exec, secrets).await?;
    stdin.close().await;
    let show =
        |line: &[u8]| eprintln!("  {}", printable(&String::from_utf8_lossy(line)).trim_end());
    let mut lines = [Vec::new(), Vec::new()];
    let exit = loop {
        let (line, bytes) = match events.next().await? {
            Progress::Output(stream, bytes) => {
                (&mut lines[usize::from(stream == Stream::Stderr)], bytes)
            }
            Progress::Exited(exit) => break exit,
        };
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            line.extend(part);
            if line.ends_with(b"\n") || line.len() > LONGEST_LINE {
                show(&std::mem::take(line));
            }
        }
    };
    lines.iter().filter(|line| !line.is_empty()).for_each(|line| show(line));
    match (exit, events.limits_reached().first()) {
        // As in a container, nothing that a step started outlasts it.
        (Exit::Code(0), _) => guest.kill(&events).await,
        (_, Some(limit)) => bail!("the step reached its {limit} limit"),
        (_, None) => bail!("the step ended with {}", exit.status()),
    }
}
