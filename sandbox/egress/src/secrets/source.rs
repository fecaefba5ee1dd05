//! Gets a secret's value from where the policy says, and has a minted one revoked.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, ensure};
use bellglass_policy::{Delivery, Secret, Source};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::redact::forms::SHORTEST;

const LONGEST: usize = 16 << 10;
const COMMAND_LIMIT: Duration = Duration::from_secs(30);

/// It cannot be printed by accident.
#[derive(Clone)]
pub struct Value(Arc<Zeroizing<Vec<u8>>>);

impl Value {
    pub(crate) fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(Zeroizing::new(bytes.into())))
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Whether it has a clone, as it does while it is granted.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Value(..)")
    }
}

pub async fn fetch(secret: &Secret) -> Result<Value> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(LONGEST + 1));
    match &secret.source {
        Source::Variable(name) => {
            let value = env::var_os(name)
                .with_context(|| format!("the host's variable {name} is not set"))?;
            bytes.extend(value.into_vec());
        }
        Source::File(path) => {
            let read = File::open(path)
                .and_then(|file| file.take(LONGEST as u64 + 1).read_to_end(&mut bytes));
            read.with_context(|| format!("cannot read {}", path.display()))?;
        }
        Source::Command { mint, dir, .. } => {
            run(mint, dir, b"", Some(&mut bytes)).await.context("its command")?
        }
    }
    ensure!(bytes.len() <= LONGEST, "its value is over the limit of {LONGEST} bytes");
    let value = tidy(&bytes, secret.delivery);
    ensure!(
        value.len() >= SHORTEST,
        "its value is under {SHORTEST} bytes, too short to be redacted"
    );
    match secret.delivery {
        Delivery::Placeholder => ensure!(
            !value.iter().any(u8::is_ascii_control),
            "its value has a line break or a control character, which no header can hold; \
             use deliver = \"file\""
        ),
        Delivery::Variable => {
            ensure!(!value.contains(&0), "its value has a NUL, which no variable can hold")
        }
        Delivery::File => {}
    }
    Ok(Value::new(value))
}

/// One line of text loses what an editor or `echo` put around it. A key file stays as it is.
fn tidy(bytes: &[u8], delivery: Delivery) -> &[u8] {
    let line = str::from_utf8(bytes)
        .map(|text| text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']));
    match line {
        Ok(line) if delivery == Delivery::Placeholder => line.trim().as_bytes(),
        Ok(line) if !line.contains('\n') => line.as_bytes(),
        _ => bytes,
    }
}

/// `None` if the policy has no command for it.
pub async fn revoke(secret: &Secret, value: &Value) -> Option<Result<()>> {
    let Source::Command { revoke: Some(command), dir, .. } = &secret.source else { return None };
    Some(run(command, dir, value.expose(), None).await)
}

/// Its standard error is ours, since it is the operator's own program. No error quotes its output.
async fn run(
    argv: &[String],
    dir: &Path,
    input: &[u8],
    output: Option<&mut Vec<u8>>,
) -> Result<()> {
    let mut command = Command::new(&argv[0]);
    command.args(&argv[1..]).current_dir(dir).stdin(Stdio::piped());
    command.stdout(if output.is_some() { Stdio::piped() } else { Stdio::null() });
    // A Ctrl-C that is meant for the guest must not stop a revocation.
    let child = command.process_group(0).spawn();
    let Group(child) = &mut Group(child.with_context(|| format!("cannot run {:?}", argv[0]))?);
    let finished = async {
        // It fits in the pipe, and need not be read.
        let _ = child.stdin.take().context("it has no input")?.write_all(input).await;
        if let Some((stdout, output)) = child.stdout.take().zip(output) {
            stdout.take(LONGEST as u64 + 1).read_to_end(output).await?;
            ensure!(output.len() <= LONGEST, "its output is over the limit of {LONGEST} bytes");
        }
        Ok(child.wait().await?)
    };
    let status = timeout(COMMAND_LIMIT, finished).await;
    let status =
        status.ok().with_context(|| format!("it took over {} s", COMMAND_LIMIT.as_secs()))??;
    ensure!(status.success(), "it failed ({status})");
    Ok(())
}

/// A command that is given up on is ended with all that it started.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // It has an id only until it is reaped, and so long no other group can have that.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}
