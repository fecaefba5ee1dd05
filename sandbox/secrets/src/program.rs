//! Runs one of the operator's commands, to mint or to revoke a value, within limits of time and size.

use std::path::PathBuf;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::value::LONGEST;

pub const TIME_LIMIT: Duration = Duration::from_secs(30);

/// How much of each stream is read. It is more than a value may have, so that a value that is
/// refused for its length can still be revoked.
const MAX_CAPTURED: usize = 64 << 10;

/// How long stderr is read after the exit. A background child may keep it open for ever.
const LAST_READ: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub argv: Vec<String>,
    pub dir: PathBuf,
}

/// What a command wrote, even if it then failed. The error never quotes any of it.
pub struct Run {
    pub stdout: Zeroizing<Vec<u8>>,
    pub stderr: Vec<u8>,
    pub result: Result<()>,
}

impl Program {
    /// A revoke command has `input`, and its stdout is discarded.
    pub async fn run(&self, input: Option<&[u8]>) -> Run {
        let (mut stdout, mut stderr) = (Zeroizing::new(Vec::with_capacity(LONGEST)), Vec::new());
        let result = self.capture(input, &mut stdout, &mut stderr).await;
        Run { stdout, stderr, result }
    }

    async fn capture(
        &self,
        input: Option<&[u8]>,
        stdout: &mut Vec<u8>,
        stderr: &mut Vec<u8>,
    ) -> Result<()> {
        let (program, arguments) = self.argv.split_first().context("it names no program")?;
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.dir).stdin(Stdio::piped()).stderr(Stdio::piped());
        command.stdout(if input.is_some() { Stdio::null() } else { Stdio::piped() });
        // A Ctrl-C that is meant for the guest must not stop a revocation.
        let child = command.process_group(0).spawn();
        let mut group = Group(child.with_context(|| format!("cannot run {program:?}"))?);
        let mut errors = group.0.stderr.take().context("it has no stderr")?;
        let mut finishing =
            pin!(timeout(TIME_LIMIT, group.finish(input.unwrap_or_default(), stdout)));
        let finished = tokio::select! {
            finished = &mut finishing => finished,
            () = read_errors(&mut errors, stderr) => finishing.await,
        };
        let _ = timeout(LAST_READ, read_errors(&mut errors, stderr)).await;
        finished.ok().with_context(|| format!("it took over {} s", TIME_LIMIT.as_secs()))?
    }
}

/// Reads to the end, so that the command is never blocked, but keeps only the start.
async fn read_errors(pipe: &mut ChildStderr, kept: &mut Vec<u8>) {
    let mut buffer = vec![0; 4096];
    while let Ok(len @ 1..) = pipe.read(&mut buffer).await {
        kept.extend(&buffer[..len.min(MAX_CAPTURED - kept.len())]);
    }
}

/// A command that is given up on is ended with all that it started.
struct Group(Child);

impl Group {
    async fn finish(&mut self, input: &[u8], stdout: &mut Vec<u8>) -> Result<()> {
        // A command need not read its input.
        let _ = self.0.stdin.take().context("it has no input")?.write_all(input).await;
        if let Some(mut pipe) = self.0.stdout.take() {
            while pipe.read_buf(stdout).await? > 0 {
                if stdout.len() > MAX_CAPTURED {
                    // The start of so much output is no value that could be revoked.
                    stdout.clear();
                    bail!("its output is over the limit of {LONGEST} bytes");
                }
            }
        }
        let status = self.0.wait().await?;
        ensure!(status.success(), "it failed ({status})");
        Ok(())
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // The child has an id only until it is reaped, and so long no other group can have that id.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
