//! Defines the steps of a build, and runs them in a guest. Steps are planned from a Dockerfile, or
//! by a build's planner.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Error, Result, anyhow, bail};
use bellglass_agent_client::{Execution, Import, Progress};
use bellglass_core::Home;
use bellglass_core::run_dir::descriptor_path;
use bellglass_image::{Bundle, TooLarge};
use bellglass_policy::Size;
use bellglass_protocol::{Exec, Exit, Failure, Stream};
use bellglass_sandbox::Guest;
use tokio::task::spawn_blocking;

use crate::progress::BuildLog;

/// One step of a build.
pub struct Step {
    /// The place that asked for the step, such as a file and a line. Errors start with it.
    pub place: String,
    /// The step as the build's log shows it.
    pub text: String,
    pub action: Action,
}

/// The work that a step does.
pub enum Action {
    /// Runs a command, which is given the named secrets of the policy.
    Run { exec: Exec, secrets: Vec<String> },
    /// Copies files and folders from the host.
    Copy(Vec<Import>),
    /// Copies entries of an archive.
    Unpack(Unpack),
    /// Makes a folder, if it is missing.
    Folder { path: String, owner: Option<String> },
}

/// A step like `COPY`, whose source is a tar archive that may be hostile.
pub struct Unpack {
    pub archive: Arc<dyn AsRef<File> + Send + Sync>,
    pub max_size: Size,
    /// The number of levels below the archive's root at which the entries to copy lie.
    pub depth: usize,
    pub target: String,
    pub owner: Option<String>,
    pub mode: Option<u16>,
}

/// An error that is caused by a build's input. Its message reveals nothing about the host.
#[derive(Debug)]
pub struct Fault(pub String);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for Fault {}

impl Fault {
    /// Turns an error from reading an image or an archive into a [`Fault`]. An I/O error of the
    /// host's is returned unchanged, and so is [`TooLarge`].
    pub fn of_input(error: Error) -> Error {
        use ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let is_hosts =
            causes.any(|cause| !matches!(cause.kind(), InvalidData | InvalidInput | UnexpectedEof));
        if is_hosts || error.is::<TooLarge>() { error } else { Self(format!("{error:#}")).into() }
    }
}

/// Runs the steps in the guest, in order.
pub async fn run(
    home: &Home,
    guest: &Guest,
    steps: Vec<Step>,
    limit: Duration,
    log: &BuildLog,
) -> Result<()> {
    let count = steps.len();
    for (number, Step { place, text, action }) in (1..).zip(steps) {
        (log.show)(format!("Step {number} of {count}: {}", log.clean(&text)));
        let done = async {
            match action {
                Action::Run { exec, secrets } => {
                    run_command(guest, Exec { time_limit: Some(limit), ..exec }, &secrets, log)
                        .await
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
                Action::Unpack(step) => unpack(home, guest, step).await,
            }
        };
        // The error becomes text, so that a step's missing program does not give the build a
        // command's status.
        let as_text = |error: Error| {
            if error.is::<Failure>() {
                anyhow!(Fault(log.mask.apply(&format!("{error:#}"))))
            } else {
                error
            }
        };
        done.await.map_err(as_text).context(place)?;
    }
    Ok(())
}

/// Reads a step's archive, and copies its entries into the guest.
async fn unpack(home: &Home, guest: &Guest, step: Unpack) -> Result<()> {
    let Unpack { archive, max_size, depth, mut target, owner, mode } = step;
    // The archive is opened again to get an offset of its own, since another build may be reading
    // it too.
    let file = File::open(descriptor_path((*archive).as_ref()))?;
    let home = home.clone();
    let read = move || {
        let bundle = Bundle::read(&home, file, max_size)?;
        let sources = bundle.entries_at(depth)?;
        Ok((Arc::new(bundle), sources))
    };
    let (bundle, sources) = spawn_blocking(read).await?.map_err(Fault::of_input)?;
    if sources.len() > 1 && !target.ends_with('/') {
        target.push('/');
    }
    for source in sources {
        let bundle = bundle.clone();
        guest
            .send_tree(None, target.as_bytes(), owner.clone(), mode, move |send| {
                bundle.pack(&source, send)
            })
            .await?;
    }
    Ok(())
}

/// Runs one command with its output in the log, and fails unless it exits with 0.
async fn run_command(guest: &Guest, exec: Exec, secrets: &[String], log: &BuildLog) -> Result<()> {
    let Execution { stdin, mut events, .. } = guest.exec_with(exec, secrets).await?;
    stdin.close().await;
    let mut stdout = log.stream();
    let mut stderr = log.stream();
    let exit = loop {
        match events.next().await? {
            Progress::Output(Stream::Stdout, bytes) => stdout.push(&bytes),
            Progress::Output(Stream::Stderr, bytes) => stderr.push(&bytes),
            Progress::Exited(exit) => break exit,
        }
    };
    match (exit, events.limits_reached().first()) {
        // As in a container, nothing that a step started outlasts it.
        (Exit::Code(0), _) => guest.kill(&events).await,
        (_, Some(limit)) => bail!(Fault(format!("the step reached its {limit} limit"))),
        (_, None) => bail!(Fault(format!("the step ended with {}", exit.status()))),
    }
}
