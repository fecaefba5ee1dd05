//! A process that runs a guest, our VMM or the emulator, and what it said before it ended.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bellglass_agent_client::ExitWatch;
use bellglass_core::Tail;
use bellglass_core::child::{DetachedProcess, die_with_parent};
use bellglass_core::text::{last_lines, quote};
use rustix::process::Signal;
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use tokio::time::timeout;

/// A kernel panic's reason comes before its stack trace and registers.
const CONSOLE_LINES: usize = 40;

/// A running VMM or emulator. Dropping it kills the process.
pub struct VmmProcess {
    pid: Option<u32>,
    kill: mpsc::Sender<()>,
    console: Tail,
    exit_watch: ExitWatch,
    /// Whether dropping this kills the process. It is false only until an adoption is complete.
    is_owned: Arc<AtomicBool>,
    /// How the process ended by itself. This is set before the end is announced.
    end: Arc<OnceLock<End>>,
}

/// The ways in which a process can end without our killing it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    /// It exited with 0, as it does when its guest powers off or resets.
    Clean,
    Failed,
    /// Something else on this machine may have killed it.
    Killed,
}

impl End {
    fn of(status: &io::Result<ExitStatus>) -> Self {
        match status {
            Ok(status) if status.success() => Self::Clean,
            Ok(status) if status.signal().is_some() => Self::Killed,
            _ => Self::Failed,
        }
    }
}

impl VmmProcess {
    /// Runs `command`, whose standard output is the guest's console. `name` is for messages.
    pub fn spawn(name: &'static str, mut command: Command) -> Result<Self> {
        die_with_parent(command.stdin(Stdio::null()));
        Self::spawn_detached(name, command)
    }

    /// Runs `command` so that it carries on if this process is killed. The caller sets its input.
    pub fn spawn_detached(name: &'static str, mut command: Command) -> Result<Self> {
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let program = command.get_program().to_owned();
        let mut child = tokio::process::Command::from(command)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot run {}", program.display()))?;

        let (kill, mut killed) = mpsc::channel(1);
        let (announce, exit_watch) = ExitWatch::channel();
        let console = Tail::default();
        let is_owned = Arc::new(true.into());
        let end = Arc::new(OnceLock::new());
        let machine = Self {
            pid: child.id(),
            kill,
            console: console.clone(),
            exit_watch,
            is_owned,
            end: end.clone(),
        };
        tokio::spawn(async move {
            let errors = Tail::default();
            let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
            let wait = async {
                tokio::select! {
                    status = child.wait() => {
                        let _ = end.set(End::of(&status));
                        status
                    }
                    _ = killed.recv() => child.kill().await.and(child.wait().await),
                }
            };
            let (status, ..) = tokio::join!(wait, console.fill(stdout), errors.fill(stderr));
            announce.send_replace(Some(describe(name, status, &errors, &console)));
        });
        Ok(machine)
    }

    /// Watches a process whose console and status went with its parent. Dropping the result leaves
    /// the process running, until [`VmmProcess::take_ownership`].
    pub fn adopt(name: &'static str, process: DetachedProcess) -> Result<Self> {
        // It is no pipe, but it is only ever waited on.
        let pidfd = pipe::Receiver::from_owned_fd_unchecked(process.handle.try_clone()?)?;
        let ((kill, mut killed), (announce, exit_watch)) = (mpsc::channel(1), ExitWatch::channel());
        let is_owned = Arc::new(AtomicBool::new(false));
        let (pid, console) = (Some(process.pid), Tail::default());
        let end = Arc::new(OnceLock::new());
        let machine =
            Self { pid, kill, console, exit_watch, is_owned: is_owned.clone(), end: end.clone() };
        tokio::spawn(async move {
            tokio::select! {
                // The exit status went to another parent, so a kill cannot be ruled out.
                _ = pidfd.readable() => {
                    let _ = end.set(End::Killed);
                }
                _ = killed.recv() => {
                    if !is_owned.load(Ordering::Relaxed) {
                        return;
                    }
                    process.signal(Signal::KILL);
                }
            }
            let _ = pidfd.readable().await;
            announce.send_replace(Some(format!("{name} has ended")));
        });
        Ok(machine)
    }

    /// Completes an adoption, after which dropping this kills the process.
    pub fn take_ownership(&self) {
        self.is_owned.store(true, Ordering::Relaxed);
    }

    /// Says whether something else on this machine, such as the OOM killer, may have ended the
    /// process.
    pub fn was_killed(&self) -> bool {
        self.end.get() == Some(&End::Killed)
    }

    /// Says whether the process has exited with 0.
    pub fn has_exited_cleanly(&self) -> bool {
        self.end.get() == Some(&End::Clean)
    }

    /// Returns the id of the process.
    pub fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// Returns a handle that tells of the end of the process.
    pub fn exit_watch(&self) -> ExitWatch {
        self.exit_watch.clone()
    }

    /// Returns a handle that kills the process.
    pub fn killer(&self) -> Killer {
        Killer::new(&self.kill)
    }

    /// Returns the last of the console's output, as the guest wrote it.
    pub fn console(&self) -> Vec<u8> {
        self.console.bytes()
    }

    /// Waits for `step`, which the guest must complete within `limit` and before it ends.
    pub async fn with_timeout<T>(
        &self,
        what: &str,
        limit: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            outcome = timeout(limit, step) => match outcome {
                Ok(Ok(value)) => Ok(value),
                Ok(Err(error)) => Err(self.exit_watch.explain(error).await),
                Err(_) => {
                    let console = quote_console(&self.console);
                    Err(anyhow!("{what} took more than {} s{console}", limit.as_secs()))
                }
            },
            reason = self.exit_watch.wait() => Err(reason),
        }
    }

    /// Kills the process, and waits until it has gone.
    pub async fn stop(self) {
        drop(self.kill);
        self.exit_watch.wait().await;
    }
}

/// A handle with which others than its owner can kill a VMM or an emulator.
#[derive(Clone)]
pub struct Killer(mpsc::WeakSender<()>);

impl Killer {
    /// Makes a handle that kills by sending a message to whoever has the receiver.
    pub fn new(sender: &mpsc::Sender<()>) -> Self {
        Self(sender.downgrade())
    }

    /// Kills the process, without waiting for its end.
    pub fn kill(&self) {
        let _ = self.0.upgrade().map(|kill| kill.try_send(()));
    }
}

fn describe(name: &str, status: io::Result<ExitStatus>, errors: &Tail, console: &Tail) -> String {
    let errors = last_lines(&errors.bytes(), 5).join("; ");
    let summary = match status {
        Ok(status) if status.success() => "the guest powered off or rebooted".to_owned(),
        Ok(status) if status.code().is_some() && !errors.is_empty() => errors,
        Ok(status) => format!("{name} ended ({status}) {errors}").trim_end().to_owned(),
        Err(error) => format!("cannot wait for {name}: {error}"),
    };
    summary + &quote_console(console)
}

fn quote_console(console: &Tail) -> String {
    quote("The console's last lines", &last_lines(&console.bytes(), CONSOLE_LINES))
}

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::path::Path;

    use super::*;

    fn shell(script: &str) -> VmmProcess {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        VmmProcess::spawn("the shell", command).unwrap()
    }

    #[tokio::test]
    async fn an_early_end_is_explained_with_a_clean_bounded_console() {
        let machine = shell(r"seq 100000; printf '\033[2Jlast\n'; echo broken >&2; exit 1");
        let step = pending::<Result<()>>();
        let error =
            machine.with_timeout("boot", Duration::MAX, step).await.unwrap_err().to_string();
        assert!(error.starts_with("broken\nThe console's last lines:\n"), "{error}");
        assert!(error.ends_with("\n  100000\n  last"), "{error}");
        assert_eq!(machine.console().len(), Tail::KEPT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stuck_machine_is_given_up_on_and_can_be_stopped() {
        let machine = shell("exec sleep 600");
        let step = pending::<Result<()>>();
        let error = machine.with_timeout("boot", Duration::from_secs(9), step).await.unwrap_err();
        assert_eq!(error.to_string(), "boot took more than 9 s");

        let process = format!("/proc/{}", machine.pid().unwrap());
        machine.stop().await;
        assert!(!Path::new(&process).exists());
    }
}
