//! Runs one of the operator's commands, to mint or to revoke a value, within limits of time and
//! size. `source` and `revoke` are its callers.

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

use crate::value::MAX_VALUE_LEN;

/// A command is killed after this long.
pub const TIME_LIMIT: Duration = Duration::from_secs(30);

/// The most bytes that are kept of each stream. This is more than a value may have, so that a value
/// that is refused for its length can still be revoked.
const MAX_CAPTURED: usize = 64 << 10;

/// Stderr is read for this long after the exit, since a background child may keep it open for ever.
const STDERR_DRAIN_TIME: Duration = Duration::from_millis(20);

/// A mint or revoke command, with the folder that it runs in.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub argv: Vec<String>,
    pub dir: PathBuf,
}

/// The output and the result of a command. The output is kept even if the command failed, and the
/// error never quotes any of it.
pub struct Output {
    pub stdout: Zeroizing<Vec<u8>>,
    pub stderr: Vec<u8>,
    pub result: Result<()>,
}

impl Program {
    /// Runs the command to its end. A revoke command gets the value as `input`, and its stdout is
    /// discarded.
    pub async fn run(&self, input: Option<&[u8]>) -> Output {
        let mut stdout = Zeroizing::new(Vec::with_capacity(MAX_VALUE_LEN));
        let mut stderr = Vec::new();
        let result = self.capture(input, &mut stdout, &mut stderr).await;
        Output { stdout, stderr, result }
    }

    async fn capture(
        &self,
        input: Option<&[u8]>,
        stdout: &mut Vec<u8>,
        stderr: &mut Vec<u8>,
    ) -> Result<()> {
        let (program, arguments) =
            self.argv.split_first().context("the command names no program")?;
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&self.dir).stdin(Stdio::piped()).stderr(Stdio::piped());
        command.stdout(if input.is_some() { Stdio::null() } else { Stdio::piped() });
        // A Ctrl-C that is meant for the guest must not stop a revocation.
        let child = command.process_group(0).spawn();
        let mut group = ProcessGroup(child.with_context(|| format!("cannot run {program:?}"))?);
        let mut stderr_pipe = group.0.stderr.take().context("the command has no stderr")?;
        let mut finishing =
            pin!(timeout(TIME_LIMIT, group.finish(input.unwrap_or_default(), stdout)));
        let finished = tokio::select! {
            finished = &mut finishing => finished,
            () = read_stderr(&mut stderr_pipe, stderr) => finishing.await,
        };
        let _ = timeout(STDERR_DRAIN_TIME, read_stderr(&mut stderr_pipe, stderr)).await;
        finished.ok().with_context(|| format!("it took over {} s", TIME_LIMIT.as_secs()))?
    }
}

/// Reads stderr to its end, so that the command is never blocked, but keeps only the start.
async fn read_stderr(pipe: &mut ChildStderr, kept: &mut Vec<u8>) {
    let mut buffer = vec![0; 4096];
    while let Ok(len @ 1..) = pipe.read(&mut buffer).await {
        kept.extend(&buffer[..len.min(MAX_CAPTURED - kept.len())]);
    }
}

/// A command's process group. Dropping it before the command has exited kills the command and all
/// that it started.
struct ProcessGroup(Child);

impl ProcessGroup {
    /// Writes `input` to the command, reads its output, and waits for it to exit.
    async fn finish(&mut self, input: &[u8], stdout: &mut Vec<u8>) -> Result<()> {
        // A command need not read its input.
        let mut stdin = self.0.stdin.take().context("the command has no stdin")?;
        let _ = stdin.write_all(input).await;
        drop(stdin);
        if let Some(mut pipe) = self.0.stdout.take() {
            while pipe.read_buf(stdout).await? > 0 {
                if stdout.len() > MAX_CAPTURED {
                    // The start of so much output is no value that could be revoked.
                    stdout.clear();
                    bail!("its output is over the limit of {MAX_VALUE_LEN} bytes");
                }
            }
        }
        let status = self.0.wait().await?;
        ensure!(status.success(), "it failed ({status})");
        Ok(())
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // The child has an id only until it is reaped, and until then no other group can have that id.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
